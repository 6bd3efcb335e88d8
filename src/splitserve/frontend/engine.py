"""A deployment with its tokenizer, on one event loop. Every front end is a layer over this."""

import asyncio
import concurrent.futures
import logging
import random
import secrets
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from splitserve.config.engine import EngineConfig
from splitserve.errors import InvalidRequestError, WorkerError
from splitserve.frontend.generation import Generation, Listener, Place
from splitserve.frontend.generation_config import Defaults, read_defaults
from splitserve.frontend.sampling_params import SamplingParams, checked_priority, salt_digest
from splitserve.frontend.structured.compiler import AT_ONCE, GrammarCompiler, pack_lexicon
from splitserve.frontend.tokenization.loading import load_tokenizer
from splitserve.frontend.tokenization.prompts import PLAIN_CHAT, ChatOptions, Message, Prompt
from splitserve.frontend.tokenization.tokenizer import Tokenizer
from splitserve.models.loader.source import find_configured_model
from splitserve.models.spec import ModelSource
from splitserve.protocol.request import Grammar, Request, TokenizerInfo, tenant_salt
from splitserve.protocol.status import Status
from splitserve.runtime.deployment import Deployment
from splitserve.runtime.router.router import Router
from splitserve.runtime.tasks import cancel_and_wait

_log = logging.getLogger("splitserve")
_T = TypeVar("_T")

MakeRouter = Callable[[EngineConfig, ModelSource], Router]

# Up to here, tokenising takes about as long as a trip to another thread.
_INLINE_CHARS = 1024
# What one more prompt or message costs, in characters' worth of tokenising.
_ITEM_CHARS = 64
_STARTING = "the deployment is still starting"


class Order(NamedTuple):
    prompt: Prompt
    params: SamplingParams
    grammar: Grammar | None = None  # what `Engine.compile` made of `params`
    priority: int = 0  # lower goes first. This and the next are checked by `prepare`
    cache_salt: str | None = None
    tenant: bytes = b""  # a digest of the caller's API key, if it has one


class Engine:
    """Only `tokenizer`, `defaults`, `max_model_len`, `compile` and `encode*` work off the loop."""

    tokenizer: Tokenizer
    vocab_size: int  # the model's, which may be padded past the tokenizer's

    def __init__(
        self,
        config: EngineConfig,
        *,
        hide_torch: bool = False,
        make_router: MakeRouter = Deployment,
    ) -> None:
        self._make_router = make_router
        self.config = config
        self.defaults = Defaults()
        self._hide_torch = hide_torch
        self._deployment: Router | None = None
        self._not_serving: str | None = _STARTING
        self._eos_token_ids: frozenset[int] = frozenset()
        self._seeds = random.Random(config.seed)
        self._tokenising = concurrent.futures.ThreadPoolExecutor(2, "splitserve-tokenise")
        self._vocab_size = 0
        self._grammars = GrammarCompiler(self._lexicon)
        self._compiling = concurrent.futures.ThreadPoolExecutor(AT_ONCE, "splitserve-grammar")

    @property
    def router(self) -> Router:
        if self._deployment is None:
            raise WorkerError(_STARTING)
        return self._deployment

    @property
    def max_model_len(self) -> int:
        return self.router.max_model_len

    async def start(self) -> None:
        """Whether this returns, fails or is cancelled, `close` must follow."""
        config = self.config
        _log.info("looking for %s", config.model)
        source = await _in_own_thread(lambda: find_configured_model(config))
        self.vocab_size = source.spec.vocab_size
        if config.generation_config == "auto":
            self.defaults = read_defaults(source.folder)
        self._deployment = deployment = self._make_router(config, source)

        # In this order, so that the workers are starting while transformers is imported.
        parts = [
            asyncio.create_task(deployment.start()),
            asyncio.create_task(self._load_tokenizer(source)),
        ]
        try:
            await asyncio.gather(*parts)
        finally:
            await cancel_and_wait(*parts)
        self._not_serving = None

    async def _load_tokenizer(self, source: ModelSource) -> None:
        self.tokenizer = await _in_own_thread(
            lambda: load_tokenizer(self.config, source.folder, hide_torch=self._hide_torch)
        )
        self._vocab_size = source.spec.vocab_size
        # Some chat models name their end-of-turn token only in the tokenizer's config.
        ends = {*source.eos_token_ids, self.tokenizer.eos_token_id}
        self._eos_token_ids = frozenset(
            end for end in ends if end is not None and end < source.spec.vocab_size
        )
        _log.info("loaded the tokenizer")

    async def close(self) -> None:
        """Open requests end with `WorkerError`."""
        self._not_serving = "the deployment has been closed"
        if self._deployment is not None:
            await self._deployment.close()
        self._tokenising.shutdown(wait=False)
        self._compiling.shutdown(wait=False)
        self._grammars.close()

    def unhealthy(self) -> str | None:
        """Why no request can be served now."""
        return self._not_serving or self._serving().unhealthy()

    def status(self) -> Status:
        return self.router.status()

    def check_started(self) -> None:
        self._serving()

    def check_capacity(self, count: int, tenant: bytes = b"") -> None:
        self._serving().check_capacity(count, tenant)

    async def encode(
        self,
        prompts: Sequence[str | list[int]],
        *,
        add_special_tokens: bool = True,
        limit: int | None = None,
    ) -> list[Prompt]:
        """A text far over `limit` tokens, by default the length limit, is refused unread."""

        def encode(prompt: str | list[int]) -> Prompt:
            most = limit or self.max_model_len
            return self.tokenizer.encode(prompt, most, add_special_tokens=add_special_tokens)

        chars = sum(len(prompt) + _ITEM_CHARS for prompt in prompts if isinstance(prompt, str))
        return await self.tokenise(chars, lambda: list(map(encode, prompts)))

    async def encode_chat(
        self,
        messages: list[Message],
        options: ChatOptions = PLAIN_CHAT,
        *,
        limit: int | None = None,
    ) -> Prompt:
        # A template may print a message's other keys, or tools, whose size is not known here.
        chars = sum(
            len(message["content"]) + (_ITEM_CHARS if len(message) == 2 else _INLINE_CHARS)
            for message in messages
        )
        if options.tools or options.documents or options.chat_template_kwargs:
            chars += _INLINE_CHARS
        return await self.tokenise(
            chars,
            lambda: self.tokenizer.encode_chat(messages, limit or self.max_model_len, options),
        )

    async def tokenise(self, chars: int, work: Callable[[], _T]) -> _T:
        """Runs `work` with the tokenizer: off the loop, unless it has few `chars` to read."""
        self.check_started()
        if chars <= _INLINE_CHARS:
            return work()
        try:
            outcome = self._tokenising.submit(work)
        except RuntimeError:  # pools refuse work once the main thread has ended
            return work()
        return await asyncio.wrap_future(outcome)

    async def compile(self, params: SamplingParams) -> Grammar | None:
        """The grammar for an `Order`, if `params` asks for one. Raises `InvalidRequestError`."""
        if params.structured_outputs is None:
            return None
        self.check_started()
        if grammar := self._grammars.recall(params.structured_outputs):
            return grammar
        try:
            outcome = self._compiling.submit(self.compile_blocking, params)
        except RuntimeError:  # pools refuse work once the main thread has ended
            return self.compile_blocking(params)
        return await asyncio.wrap_future(outcome)

    def compile_blocking(self, params: SamplingParams) -> Grammar | None:
        if params.structured_outputs is None:
            return None
        self.check_started()
        return self._grammars.compile(params.structured_outputs)

    def _lexicon(self) -> TokenizerInfo:
        text, size = self.tokenizer.vocabulary.as_json()
        return pack_lexicon(text, max(size, self._vocab_size), tuple(sorted(self._eos_token_ids)))

    def prepare(self, orders: Sequence[Order], listener: Listener) -> list[Generation]:
        """`n` generations for each order. None starts, so one bad prompt refuses them all."""
        generations: list[Generation] = []
        call = secrets.randbits(63)
        for index, order in enumerate(orders):
            prompt, params = order.prompt, order.params
            try:
                requests = self._checked_requests(order, call)
            except InvalidRequestError as error:
                which = f"prompt {index}: " if len(orders) > 1 else ""
                field = prompt.field if error.param == "prompt" else error.param
                raise InvalidRequestError(f"{which}{error}", field) from None
            vocabulary, opens = self.tokenizer.vocabulary, prompt.opens_reply
            for choice, request in enumerate(requests):
                place = Place(len(generations), index, choice)
                generations.append(
                    Generation(place, request, params, vocabulary, listener, opens_reply=opens)
                )
        return generations

    def submit(self, generation: Generation) -> None:
        generation.start(self._serving())

    def _checked_requests(self, order: Order, call: int) -> list[Request]:
        deployment, params = self._serving(), order.params
        assert (order.grammar is None) == (params.structured_outputs is None)
        stop_ids = set(params.stop_token_ids or ())
        if not params.ignore_eos or order.grammar:  # a finished grammar allows nothing else
            stop_ids |= self._eos_token_ids
        max_tokens = params.max_tokens
        if max_tokens is None:
            room = self.max_model_len - len(order.prompt.token_ids)
            max_tokens = min(room, max(self.defaults.max_tokens or room, params.min_tokens))
        seed = self._seeds.getrandbits(64)
        first = Request(
            prompt=order.prompt.token_ids,
            max_tokens=max(1, max_tokens),
            sampling=params.sampling(seed),
            stop_token_ids=tuple(sorted(stop_ids)),
            min_tokens=params.min_tokens,
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
            grammar=order.grammar,
            priority=checked_priority(order.priority),
            cache_salt=tenant_salt(order.tenant, salt_digest(order.cache_salt)),
            tenant=order.tenant,
            call=call,
            parent_id=secrets.randbits(63) if params.n > 1 else None,
        )
        deployment.check(first)
        others = (
            replace(first, sampling=params.sampling(seed, choice), prompt_logprobs=None)
            for choice in range(1, params.n)
        )
        return [first, *others]

    def _serving(self) -> Router:
        if self._not_serving or self._deployment is None:
            raise WorkerError(self._not_serving)
        return self._deployment


async def _in_own_thread(work: Callable[[], _T]) -> _T:
    """Unlike a pool's thread, this one does not hold up exit in the middle of a download."""
    outcome: concurrent.futures.Future[_T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="splitserve-load", daemon=True).start()
    return await asyncio.wrap_future(outcome)
