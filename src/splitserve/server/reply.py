"""One HTTP request's generations, from submission to the last byte.

checked -> submitted -> every choice finished | a worker failed | the client left

However it ends, all of its generations are freed. Nothing is sent before they have been accepted,
so a refusal always has its own status.
"""

import asyncio
from collections.abc import Sequence

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from splitserve.frontend.engine import Engine
from splitserve.frontend.generation import Event, Generation
from splitserve.frontend.outputs import Delta
from splitserve.frontend.prompts import Prompt
from splitserve.server.calls import Call, in_callers_words
from splitserve.server.errors import error_response
from splitserve.server.halves import direct_kv, with_kv_params
from splitserve.server.wire import Writer, error_events
from splitserve.spec.errors import InvalidRequestError, SplitserveError

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold tokens back
)
_DIRECT_SEND = "splitserve.direct_send"


def with_direct_send(app: ASGIApp) -> ASGIApp:
    """Lets tokens skip the framework's wrappers of `send`, which only care how a reply begins."""

    async def remember(scope: Scope, receive: Receive, send: Send) -> None:
        scope[_DIRECT_SEND] = send
        await app(scope, receive, send)

    return remember


class Reply(Response):
    def __init__(self, engine: Engine, call: Call, prompts: Sequence[Prompt]) -> None:
        super().__init__()
        self._engine = engine
        self._streaming = call.stream
        self._writer = Writer(call)
        orders = [(prompt, call.params) for prompt in prompts]
        try:
            self._generations = engine.prepare(orders, self._listen)
        except InvalidRequestError as error:
            raise in_callers_words(error, call.length_field) from None
        self._kv_params = call.kv_params
        direct_kv(engine, call.kv_params, self._generations)
        self._outputs: list[list[Delta]] = [[] for _ in prompts]
        self._sent = [0] * len(prompts)
        self._unsent: list[Generation] = []  # one entry a token, in order of arrival
        self._unfinished = len(prompts)
        self._error: SplitserveError | None = None
        self._client_left = False
        self._news = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch_client(receive))
        try:
            self._submit()
            if self._streaming and self._error is None:
                await self._stream(send, scope.get(_DIRECT_SEND, send))
            elif (response := await self._whole()) is not None:
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._abort()
            self._generations.clear()  # they point back here, and a cycle would outlive the reply

    def _submit(self) -> None:
        try:
            self._engine.check_capacity(len(self._generations))
            for generation in self._generations:
                self._engine.submit(generation)
        except SplitserveError as error:
            self._error = error

    def _listen(self, generation: Generation, event: Event) -> None:
        if isinstance(event, Delta):
            self._outputs[generation.index].append(event)
            if event.finish_reason is not None:
                self._unfinished -= 1
            if self._streaming:
                self._unsent.append(generation)
            elif self._unfinished:
                return
        else:
            self._error = event
            self._abort()
        self._news.set()

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._client_left = True
        self._abort()
        self._news.set()

    def _abort(self) -> None:
        for generation in self._generations:
            generation.abort()

    async def _whole(self) -> Response | None:
        if self._error is None:
            await self._news.wait()
        if self._error is not None:
            return error_response(self._error)
        if self._client_left:
            return None
        body = self._writer.whole(self._generations, self._outputs)
        body = with_kv_params(body, self._engine, self._kv_params, self._generations)
        return Response(body, media_type="application/json")

    async def _stream(self, send: Send, direct_send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        more = True
        while more:
            await self._news.wait()
            self._news.clear()
            if self._client_left:
                return
            # Whatever came while a slow client held up the last write leaves in one.
            body = b"".join(map(self._next_event, self._unsent))
            self._unsent.clear()
            if self._error is not None:
                body, more = body + error_events(self._error), False
            elif not self._unfinished:
                body += self._writer.last_events(self._generations, sum(self._sent))
                more = False
            message = {"type": "http.response.body", "body": body, "more_body": more}
            await (direct_send if more else send)(message)

    def _next_event(self, generation: Generation) -> bytes:
        position = self._sent[generation.index]
        self._sent[generation.index] += 1
        delta = self._outputs[generation.index][position]
        return self._writer.event(generation, delta, first=position == 0)
