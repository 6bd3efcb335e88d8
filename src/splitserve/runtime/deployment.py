"""A whole deployment as the front end sees it: token ids go in, and tokens or an error come out.

It lives on one event loop, and no method is safe to call from another thread.
"""

import asyncio
import logging
import os
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from splitserve.core.commands import Deliver, Link, Send
from splitserve.core.dispatcher import Dispatcher, Route
from splitserve.core.settings import Timeouts
from splitserve.runtime.channel import AnyMessage
from splitserve.runtime.launchers.base import Launcher
from splitserve.runtime.launchers.local import LocalLauncher
from splitserve.runtime.launchers.ray_launcher import RayLauncher
from splitserve.runtime.pairing import check_pair
from splitserve.runtime.settings import settle
from splitserve.runtime.status import instance_status, status_line
from splitserve.runtime.supervisor import Supervised, Supervisor
from splitserve.runtime.switchboard import Switchboard
from splitserve.spec.config import EngineConfig
from splitserve.spec.errors import (
    InvalidRequestError,
    OverloadedError,
    SplitserveError,
    WorkerError,
)
from splitserve.spec.messages import Message
from splitserve.spec.model import ModelSource
from splitserve.spec.network import TOKEN_VARIABLE, Network, parse_port_range
from splitserve.spec.request import Request, Timeline, Token
from splitserve.spec.status import HandoffStatus, Status

logger = logging.getLogger("splitserve")

# Gets each token once and in order, until one has a finish reason or an error ends the request.
# It is called on the loop, and must not block or raise.
Listener = Callable[[Token | SplitserveError], None]

_TICK_S = 0.25
_STATUS_LINE_S = 5.0


@dataclass(frozen=True, slots=True)
class Handle:
    timeline: Timeline
    abort: Callable[[], None]  # no call to the listener follows it


def _make_launcher(config: EngineConfig) -> Launcher:
    if config.launcher == "ray":
        return RayLauncher(config.ray_address, config.ray_timeout, config.threads)
    return LocalLauncher(config.threads)


class Deployment:
    def __init__(self, config: EngineConfig, model: ModelSource) -> None:
        self._config = config
        self._model = model
        self._settings = settle(config, model)
        self.max_model_len = min(each.max_model_len for each in self._settings)
        self._launcher = _make_launcher(config)
        self._supervisor = Supervisor(self._settings, self._launcher, self._on_failure)
        self._dispatcher = Dispatcher([], Timeouts())
        self._listeners: dict[int, Listener] = {}
        # Far from any other front end's, since instances tell requests apart by number alone.
        self._last_request = secrets.randbits(62)
        self._transport = "none"
        self._route: Route | None = None
        self._switchboard: Switchboard | None = None
        self._ticker: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._flushing = False

    async def start(self) -> None:
        try:
            await self._start()
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        if self._closing is None:
            self._closing = asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    def unhealthy(self) -> str | None:
        """Why no request can be served now."""
        if self._closing:
            return "the deployment is closed"
        for instance in self._supervisor.instances.values():
            if instance.error:
                return instance.error
        return None if self._route else "the deployment is still starting"

    def check(self, request: Request) -> None:
        prompt, limit, vocab = request.prompt, self.max_model_len, self._model.spec.vocab_size
        if not prompt:
            raise InvalidRequestError("the prompt is empty; give at least one token", "prompt")
        if len(prompt) >= limit:
            raise InvalidRequestError(
                f"the prompt has {len(prompt)} tokens, and a request's maximum context length is "
                f"{limit} tokens, output included; shorten the prompt",
                "prompt",
            )
        if not 1 <= request.max_tokens <= limit - len(prompt):
            raise InvalidRequestError(
                f"max_tokens is {request.max_tokens}, but the prompt has {len(prompt)} tokens and "
                f"the maximum context length is {limit}; ask for 1 to {limit - len(prompt)}",
                "max_tokens",
            )
        for param, ids in (("prompt", prompt), ("stop_token_ids", request.stop_token_ids)):
            if ids and (min(ids) < 0 or max(ids) >= vocab):
                wrong = min(ids) if min(ids) < 0 else max(ids)
                raise InvalidRequestError(f"token id {wrong} is not from 0 to {vocab - 1}", param)

    def check_capacity(self, count: int) -> None:
        if cause := self.unhealthy():
            raise WorkerError(cause)
        limit = self._config.max_waiting_requests
        if self._dispatcher.waiting + count > limit:
            raise OverloadedError(
                f"{self._dispatcher.waiting} requests are waiting, and {count} more would pass "
                f"--max-waiting-requests {limit}; try again later"
            )

    def submit(self, request: Request, listener: Listener) -> Handle:
        self.check(request)
        self.check_capacity(1)
        assert self._route is not None
        self._last_request += 1
        request_id = self._last_request
        self._listeners[request_id] = listener
        timeline = self._dispatcher.submit(request_id, request, self._route, time.monotonic())
        self._flush()
        return Handle(timeline, lambda: self._abort(request_id))

    def status(self) -> Status:
        instances = [
            instance_status(instance, self._dispatcher.loads.get(name))
            for name, instance in self._supervisor.instances.items()
        ]
        return Status(
            model=self._model.name,
            mode=self._config.mode,
            dtype=self._settings[0].dtype,
            max_model_len=self.max_model_len,
            requests_in_flight=self._dispatcher.in_flight,
            handoffs=HandoffStatus(
                transport=self._transport,
                completed=sum(each.handoffs_completed for each in instances),
                failed=sum(each.handoffs_failed for each in instances),
                bytes=sum(each.handoff_bytes for each in instances),
            ),
            instances=instances,
        )

    async def _start(self) -> None:
        config = self._config
        names = " and ".join(each.id for each in self._settings)
        logger.info("starting %s for %s, in %s", names, self._model.name, self._settings[0].dtype)
        host = await self._launcher.connect()
        network = Network(
            token=os.environ.get(TOKEN_VARIABLE) or secrets.token_hex(32),
            host=config.node_ip or os.environ.get("VLLM_HOST_IP") or host,
            ports=parse_port_range(config.port_range),
        )
        await self._supervisor.start(network, config.startup_timeout)
        infos = [each.info for each in self._supervisor.instances.values() if each.info]
        route = Route(infos[0], infos[-1])
        if route.prefill is not route.decode:
            self._transport = check_pair(route.prefill, route.decode, self._settings[-1])
            logger.info("KV moves over %s", self._transport)
        self._dispatcher = Dispatcher(infos, Timeouts())
        self._switchboard = Switchboard(network, self._on_message, self._on_lost)
        self._route = route
        self._ticker = asyncio.create_task(self._tick())

    async def _close(self) -> None:
        if self._ticker:
            self._ticker.cancel()
        for instance in self._supervisor.instances.values():
            self._give_up(instance, "the deployment was closed")
        await self._supervisor.close()
        if self._switchboard:
            await self._switchboard.close()

    async def _tick(self) -> None:
        logged_at, logged = time.monotonic(), self.status().instances
        while True:
            now = time.monotonic()
            self._dispatcher.tick(now)
            self._flush()
            if not self._dispatcher.in_flight or now - logged_at >= _STATUS_LINE_S:
                instances = self.status().instances
                if self._dispatcher.in_flight:
                    logger.info("%s", status_line(instances, logged, now - logged_at))
                logged_at, logged = now, instances
            await asyncio.sleep(_TICK_S)

    def _abort(self, request_id: int) -> None:
        if self._listeners.pop(request_id, None) is not None:
            self._dispatcher.abort(request_id, time.monotonic())
            self._flush()

    def _on_message(self, link: Link, message: AnyMessage) -> None:
        if isinstance(message, Message):
            self._dispatcher.receive(link, message, time.monotonic())
            self._flush()

    def _on_lost(self, link: Link, cause: str) -> None:
        for name, instance in self._supervisor.instances.items():
            if instance.info and instance.info.address == link:
                self._supervisor.suspect(name, f"{name} is out of reach at {link}: {cause}")

    def _on_failure(self, instance: Supervised) -> None:
        assert instance.error is not None
        if self._route:
            logger.error("%s", instance.error)
            self._give_up(instance, instance.error)

    def _give_up(self, instance: Supervised, cause: str) -> None:
        if instance.info:
            self._dispatcher.instance_lost(instance.info, WorkerError(cause), time.monotonic())
            self._flush()

    def _flush(self) -> None:
        # A listener may abort or submit. Its commands wait their turn, which keeps tokens in order.
        if self._flushing or self._switchboard is None:
            return
        self._flushing = True
        try:
            while commands := self._dispatcher.commands():
                for command in commands:
                    if isinstance(command, Send):
                        self._switchboard.send(command.link, command.message)
                    else:
                        self._deliver(command)
        finally:
            self._flushing = False

    def _deliver(self, delivery: Deliver) -> None:
        listener, event = self._listeners.get(delivery.request), delivery.event
        if listener is None:
            return
        if not isinstance(event, Token) or event.finish_reason:
            del self._listeners[delivery.request]
        try:
            listener(event)
        except Exception:
            # The other requests' tokens are in the same batch, and must still be delivered.
            logger.exception("dropping a request whose listener failed")
            self._abort(delivery.request)
