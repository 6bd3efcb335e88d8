"""One HTTP request's generations, from submission to the last byte.

checked -> submitted -> every choice finished | a worker failed | the client left

However it ends, all of its generations are freed. Nothing is sent before they have been accepted,
so a refusal always has its own status.
"""

import asyncio
import itertools

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from splitserve.errors import SplitserveError
from splitserve.frontend.engine import Engine
from splitserve.frontend.generation import Event, Generation
from splitserve.frontend.outputs import Delta
from splitserve.server.http.errors import error_response
from splitserve.server.http.middleware import direct_send
from splitserve.server.monitoring.exchange import Exchange
from splitserve.server.openai.calls import Call, in_callers_words
from splitserve.server.openai.kv_transfer_params import direct_kv, with_kv_params
from splitserve.server.openai.writer import Writer, error_events

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold tokens back
)


class Reply(Response):
    def __init__(self, engine: Engine, call: Call, model: str) -> None:
        super().__init__()
        self._engine = engine
        self._streaming = call.fields.stream
        with in_callers_words(call.names):
            self._generations = engine.prepare(call.orders, self._listen)
        self._kv_params = call.fields.kv_transfer_params or {}
        direct_kv(engine, self._kv_params, self._generations)
        self._writer = Writer(call, engine.tokenizer, self._generations, model)
        params = call.orders[0].params
        self._scores_prompts = params.prompt_logprobs is not None
        self._is_heavy = self._scores_prompts or params.logprobs is not None or bool(call.markup)
        self._choices = params.n
        self._outputs: list[list[Delta]] = [[] for _ in self._generations]
        self._unsent: list[tuple[Generation, Delta]] = []  # in order of arrival
        self._unfinished = len(self._generations)
        self._error: SplitserveError | None = None
        self._client_left = False
        self._news = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        Exchange.of(scope).follow(self._generations, self._outputs)
        watcher = asyncio.create_task(self._watch_client(receive))
        try:
            self._submit()
            if self._streaming and self._error is None:
                await self._stream(send, direct_send(scope))
            elif (response := await self._whole()) is not None:
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            Exchange.of(scope).error = self._error
            self._abort()
            # These point back here, and a cycle would outlive the reply.
            del self._writer
            self._generations.clear()
            self._unsent.clear()

    def _submit(self) -> None:
        try:
            self._engine.check_capacity(len(self._generations), self._generations[0].request.tenant)
            for generation in self._generations:
                self._engine.submit(generation)
        except SplitserveError as error:
            self._error = error

    def _listen(self, generation: Generation, event: Event) -> None:
        if isinstance(event, Delta):
            self._outputs[generation.index].append(event)
            if event.finish_reason is not None:
                self._unfinished -= 1
            if not self._streaming:
                if self._unfinished:
                    return
            elif self._scores_prompts:
                self._queue(generation, event)
            else:
                self._unsent.append((generation, event))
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
        if self._is_heavy:  # other streams go on meanwhile
            body = await asyncio.to_thread(self._writer.whole, self._outputs)
        else:
            body = self._writer.whole(self._outputs)
        body = with_kv_params(body, self._engine, self._kv_params, self._generations)
        return Response(body, media_type="application/json")

    async def _stream(self, send: Send, send_tokens: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        more = True
        while more:
            await self._news.wait()
            self._news.clear()
            if self._client_left:
                return
            # Whatever came while a slow client held up the last write leaves in one.
            body = b"".join(itertools.starmap(self._writer.event, self._unsent))
            self._unsent.clear()
            if self._error is not None:
                body, more = body + error_events(self._error), False
            elif not self._unfinished:
                body += self._writer.last_events()
                more = False
            message = {"type": "http.response.body", "body": body, "more_body": more}
            await (send_tokens if more else send)(message)

    def _queue(self, generation: Generation, delta: Delta) -> None:
        """A prompt's scores come with choice 0, and the others may have to begin with them."""
        first = generation.index - generation.choice
        if not self._outputs[first]:
            return
        self._unsent.append((generation, delta))
        if generation.choice == 0 and len(self._outputs[first]) == 1:
            for other in self._generations[first + 1 : first + self._choices]:
                self._unsent += [(other, early) for early in self._outputs[other.index]]
