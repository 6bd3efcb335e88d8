"""`OfflineLLM` and `AsyncLLM`: splitserve's `LLM` and `AsyncLLM`, giving step outputs."""

import argparse
import asyncio
import contextlib
import itertools
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Self

import splitserve
from distserve import config
from distserve.engine import configs_from_args
from distserve.lifetime import LifetimeEvent, LifetimeEventType
from distserve.request import Request, RequestId, SamplingParams
from distserve.single_stage_engine import StepOutput
from splitserve import InvalidRequestError, RequestOutput
from splitserve.frontend.engine import Engine
from splitserve.frontend.lifetime import lifetime_events
from splitserve.protocol.request import Timeline
from splitserve.protocol.status import Status

# Few callers ever collect a request's lifetime events, so only the latest are kept.
_KEPT_TIMELINES = 65536


class _BaseLLM(ABC):
    """Returns once it can serve. The workers stop at `close`, or when the program ends."""

    def __init__(
        self,
        model_config: config.ModelConfig,
        disagg_parallel_config: config.DisaggParallelConfig,
        cache_config: config.CacheConfig,
        context_sched_config: config.ContextStageSchedConfig,
        decoding_sched_config: config.DecodingStageSchedConfig,
    ) -> None:
        stages = (context_sched_config, decoding_sched_config)
        joined = config.engine_config(model_config, disagg_parallel_config, cache_config, *stages)
        self._engine = Engine(joined)
        self._start()

    @abstractmethod
    def _start(self) -> None: ...

    def _request(
        self, request_id: RequestId, text: str | None, params: SamplingParams, output: RequestOutput
    ) -> Request:
        if text is None:
            text = self._engine.tokenizer.decode(output.prompt_token_ids)
        return Request(request_id, text, output.prompt_token_ids, params)


class OfflineLLM(_BaseLLM):
    def _start(self) -> None:
        self._llm = splitserve.LLM.from_engine(self._engine)
        self._request_ids = itertools.count()

    def generate(
        self,
        prompts: str | Sequence[str] | None = None,
        prompt_token_ids: Sequence[Sequence[int]] | None = None,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
    ) -> list[list[StepOutput]]:
        """Given both kinds of prompt, the model reads the token ids."""
        texts = [prompts] if isinstance(prompts, str) else prompts
        inputs = texts if prompt_token_ids is None else prompt_token_ids
        if inputs is None:
            raise InvalidRequestError("give prompts or prompt_token_ids", "prompts")
        if texts is not None and len(texts) != len(inputs):
            raise InvalidRequestError("prompts and prompt_token_ids differ in length", "prompts")
        if not isinstance(sampling_params, list | tuple):
            sampling_params = [_checked(sampling_params)] * len(inputs)
        params = [_checked(each) for each in sampling_params]
        outputs = self._llm.generate(
            [{"prompt": each} for each in inputs],
            [each.translated() for each in params],
            use_tqdm=use_tqdm,
        )
        steps = []
        for index, output in enumerate(outputs):
            text = None if texts is None else texts[index]
            request = self._request(next(self._request_ids), text, params[index], output)
            steps.append(list(_new_steps(request, output)))
        return steps

    def status(self) -> Status:
        return self._llm.status()

    def close(self) -> None:
        self._llm.close()


class AsyncLLM(_BaseLLM):
    def _start(self) -> None:
        self._llm = splitserve.AsyncLLM.from_engine(self._engine)
        self._timelines: OrderedDict[RequestId, Timeline] = OrderedDict()

    @classmethod
    def from_engine_args(cls, args: argparse.Namespace) -> Self:
        return cls(*configs_from_args(args))

    async def start_event_loop(self) -> None:
        """Runs until it is cancelled, as scripts expect. The engine does not depend on it."""
        await asyncio.Event().wait()

    async def generate(
        self,
        request_id: RequestId,
        prompt: str | None = None,
        prompt_token_ids: Sequence[int] | None = None,
        sampling_params: SamplingParams | None = None,
    ) -> AsyncGenerator[StepOutput, None]:
        """Yields once a token. Cancelling or closing it frees the request."""
        given = prompt if prompt_token_ids is None else prompt_token_ids
        if given is None:
            raise InvalidRequestError("give prompt or prompt_token_ids", "prompt")
        params = _checked(sampling_params)
        outputs = self._llm.generate(given, params.translated(), str(request_id))
        request = None
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                request = request or self._request(request_id, prompt, params, output)
                if output.finished and output.timeline:
                    self._keep(request_id, output.timeline)
                for step in _new_steps(request, output):
                    yield step

    async def abort(self, request_id: RequestId) -> None:
        """End a request's stream. An id that is not in use is ignored."""
        await self._llm.abort(str(request_id))

    def get_and_pop_request_lifetime_events(self, request_id: RequestId) -> list[LifetimeEvent]:
        """Of a request that has ended."""
        events = lifetime_events(self._timelines.pop(request_id))
        return [LifetimeEvent(LifetimeEventType(name), time) for name, time in events.items()]

    async def status(self) -> Status:
        return await self._llm.status()

    def close(self) -> None:
        self._llm.close()

    def _keep(self, request_id: RequestId, timeline: Timeline) -> None:
        self._timelines[request_id] = timeline
        self._timelines.move_to_end(request_id)
        if len(self._timelines) > _KEPT_TIMELINES:
            self._timelines.popitem(last=False)


def _checked(params: object) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        message = f"sampling_params takes distserve.SamplingParams, not {type(params)}"
        raise InvalidRequestError(message, "sampling_params")
    return params or SamplingParams()


def _new_steps(request: Request, output: RequestOutput) -> Iterator[StepOutput]:
    """Brings `request` up to date with `output`, a token at a time."""
    [completion] = output.outputs
    for index in range(request.get_output_len(), len(completion.token_ids)):
        request.generated_tokens.append(completion.token_texts[index])
        request.generated_token_ids.append(completion.token_ids[index])
        request.is_finished = output.finished and index + 1 == len(completion.token_ids)
        yield StepOutput(
            request=request,
            request_id=request.request_id,
            prompt=request.prompt,
            new_token=completion.token_texts[index],
            new_token_id=completion.token_ids[index],
            is_finished=request.is_finished,
        )
