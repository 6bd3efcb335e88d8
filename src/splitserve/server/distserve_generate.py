"""The reply to DistServe's `POST /generate`.

checked -> submitted -> finished | a worker failed | the client left
"""

import asyncio
import time

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from splitserve.errors import SplitserveError
from splitserve.frontend.engine import Engine
from splitserve.frontend.generation import Event, Generation
from splitserve.frontend.lifetime import lifetime_events
from splitserve.frontend.outputs import Delta
from splitserve.server.http.errors import error_json, error_response
from splitserve.server.monitoring.exchange import Exchange
from splitserve.server.openai.calls import Call, in_callers_words
from splitserve.server.openai.response_types import Generated, LifetimeEvent

_STREAM_HEADERS = (
    (b"content-type", b"text/plain; charset=utf-8"),  # objects in a row are not JSON
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


class GenerateReply(Response):
    def __init__(self, engine: Engine, call: Call) -> None:
        super().__init__()
        self._engine = engine
        self._prompt = call.orders[0].prompt
        self._streaming = call.fields.stream
        with in_callers_words(call.names):
            self._generations = engine.prepare(call.orders, self._listen)
        self._deltas: list[Delta] = []
        self._texts: list[str] = []
        self._timestamps: list[float] = []
        self._error: SplitserveError | None = None
        self._ended = False
        self._client_left = False
        self._news = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._generations.pop()  # it points back here, and a cycle would linger
        try:
            self._engine.submit(generation)
        except SplitserveError as error:
            await error_response(error)(scope, receive, send)
            return
        Exchange.of(scope).follow([generation], [self._deltas])
        watcher = asyncio.create_task(self._watch_client(receive, generation))
        try:
            if self._streaming:
                await self._stream(send)
            elif await self._next_news():
                await self._whole(generation)(scope, receive, send)
        finally:
            watcher.cancel()
            Exchange.of(scope).error = self._error
            generation.abort()

    def _listen(self, generation: Generation, event: Event) -> None:
        if isinstance(event, Delta):
            self._deltas.append(event)
            self._texts.append(event.text)
            self._timestamps.append(time.monotonic())
            self._ended = event.finish_reason is not None
        else:
            self._error, self._ended = event, True
        if self._streaming or self._ended:
            self._news.set()

    async def _watch_client(self, receive: Receive, generation: Generation) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        generation.abort()
        self._client_left = True
        self._news.set()

    async def _next_news(self) -> bool:
        """False if nobody is left to tell."""
        await self._news.wait()
        self._news.clear()
        return not self._client_left

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        more = True
        while more and await self._next_news():
            # Tokens that came together share a chunk: DistServe's client parses each read alone.
            text = msgspec.json.encode(Generated("".join(self._texts)))
            body, more = error_json(self._error) if self._error else text, not self._ended
            await send({"type": "http.response.body", "body": body, "more_body": more})

    def _whole(self, generation: Generation) -> Response:
        if self._error is not None:
            return error_response(self._error)
        assert generation.timeline is not None
        prompt = self._prompt.text
        if prompt is None:
            prompt = self._engine.tokenizer.decode(self._prompt.token_ids)
        events = lifetime_events(generation.timeline)
        reply = Generated(
            prompt + "".join(self._texts),
            self._timestamps,
            [LifetimeEvent(timestamp, name) for name, timestamp in events.items()],
        )
        return Response(msgspec.json.encode(reply), media_type="application/json")
