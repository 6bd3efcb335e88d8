"""`LLM`: the engine behind blocking calls."""

import contextlib
import os
import queue
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from splitserve.frontend.background import BackgroundEngine
from splitserve.frontend.engine import Engine
from splitserve.frontend.generation import Event, Generation
from splitserve.frontend.outputs import Delta, RequestOutput, Transcript
from splitserve.frontend.params import SamplingParams
from splitserve.frontend.prompts import Message, Prompt, PromptInput, read_messages, read_prompts
from splitserve.spec.config import EngineConfig
from splitserve.spec.errors import InvalidRequestError, SplitserveError
from splitserve.spec.status import Status

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Starts a deployment and returns once it can serve. `options` are the engine flags.

    Calls may come from many threads at once, and share batches. The workers stop at `close`, at
    the end of a `with` block, when this object is collected, or when the program ends.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._start(Engine(EngineConfig.from_options(model, options)))  # type: ignore[arg-type]

    @classmethod
    def from_engine(cls, engine: Engine) -> Self:
        """Start and own an engine that has not been started."""
        llm = cls.__new__(cls)
        llm._start(engine)
        return llm

    def _start(self, engine: Engine) -> None:
        self._engine = engine
        self._background = BackgroundEngine(engine)
        weakref.finalize(self, self._background.close)
        try:
            self._background.started.result()
        except BaseException:
            self.close()
            raise

    @property
    def max_model_len(self) -> int:
        return self._engine.max_model_len

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """Continue each prompt. `sampling_params` is one for all, or one for each."""
        encode, limit = self._engine.tokenizer.encode, self.max_model_len
        encoded = [encode(prompt, limit) for prompt in read_prompts(prompts)]
        return self._run(encoded, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        several = isinstance(messages, list | tuple) and any(
            isinstance(item, list | tuple) for item in messages
        )
        encode, limit = self._engine.tokenizer.encode_chat, self.max_model_len
        encoded = [encode(read_messages(c), limit) for c in (messages if several else [messages])]
        return self._run(encoded, sampling_params, use_tqdm)

    def status(self) -> Status:
        return self._background.call(self._engine.status).result()

    def close(self) -> None:
        """Stop the workers. Calls in progress on other threads raise `WorkerError`."""
        self._background.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, prompts: list[Prompt], params: Params, show: bool) -> list[RequestOutput]:
        orders = list(zip(prompts, _one_each(params, len(prompts)), strict=True))
        transcripts = [Transcript(uuid.uuid4().hex, prompt) for prompt in prompts]
        endings: queue.SimpleQueue[SplitserveError | None] = queue.SimpleQueue()

        def listen(generation: Generation, event: Event) -> None:
            if isinstance(event, Delta):
                transcripts[generation.index].add(event)
                if event.finish_reason is not None:
                    endings.put(None)
            else:
                endings.put(event)

        batch: list[Generation] = []
        try:
            self._background.submit(orders, listen, batch).result()
            with _progress_bar(len(orders), show) as advance:
                for _ in orders:
                    if (error := endings.get()) is not None:
                        raise error
                    advance()
        except BaseException:
            self._background.abort(batch)
            raise
        return [
            transcript.output(generation.cached_tokens, generation.timeline)
            for transcript, generation in zip(transcripts, batch, strict=True)
        ]


def _one_each(params: Params, count: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if (
        not isinstance(params, list | tuple)
        or len(params) != count
        or not all(isinstance(item, SamplingParams) for item in params)
    ):
        raise InvalidRequestError(
            f"sampling_params must be one SamplingParams, or {count} of them: one a prompt",
            "sampling_params",
        )
    return params


@contextlib.contextmanager
def _progress_bar(total: int, show: bool) -> Iterator[Callable[[], None]]:
    if not show:
        yield lambda: None
        return
    from rich import console, progress

    with progress.Progress(
        "generating",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda: bar.advance(task)
