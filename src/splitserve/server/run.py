"""A server's life. HTTP is up first and down last, so that `/live` answers throughout.

starting -> serving -> draining -> closing
"""

import asyncio
import contextlib
import gc
import logging
import socket
import time
from collections.abc import Generator

import uvicorn
from starlette.types import ASGIApp

from splitserve.errors import WorkerError
from splitserve.frontend.engine import Engine
from splitserve.runtime.shutdown import Shutdown, unless
from splitserve.server.app import build_app
from splitserve.server.http.access import AccessPolicy
from splitserve.server.http.admission import Admission
from splitserve.server.http.connections import Connection, Connections
from splitserve.server.http.listener import url_of
from splitserve.server.monitoring.monitor import Monitor
from splitserve.server.openai.kv_transfer_params import kv_collected
from splitserve.server.settings import HttpSettings, Tls

_log = logging.getLogger("splitserve")

# For clients to take their last bytes, once there is no more time to drain.
_FAREWELL_S = 1
_RECOUNT_S = 1.0
_ACCEPT_PAUSE_S = 0.1


async def serve(
    engine: Engine, listener: socket.socket, settings: HttpSettings, stop: Shutdown
) -> None:
    """Starts the engine, and closes it however this ends."""
    began = time.monotonic()
    model_name = settings.model_names[0]
    url = url_of(listener, "https" if settings.tls else "http")
    monitor, admission, connections = Monitor(engine, model_name), Admission(), Connections()
    access = AccessPolicy.of(listener, settings.allowed, has_key=bool(settings.api_keys))
    app = build_app(engine, settings, access, monitor, admission)
    http = _HttpServer(app, connections, settings.tls)
    jobs = (_reserve_files(engine, connections), monitor.run(), connections.watch())
    chores = [asyncio.create_task(job) for job in jobs]
    serving = asyncio.create_task(http.serve([listener]))
    _log.info("listening on %s", url)
    try:
        if not await unless(stop.asked, engine.start()):
            return
        # A full collection would otherwise walk every imported module, between two tokens.
        gc.freeze()
        _log.info("ready in %.1f s: serving %s at %s", time.monotonic() - began, model_name, url)
        _log.info("the dashboard is at %s/", url)
        await unless(stop.asked, asyncio.shield(serving))
        admission.close()
        _log.info("stopping: draining %d requests", admission.open_requests)
        await unless(stop.hurried, _drained(engine, admission, connections))
        if admission.open_requests:
            _log.warning("stopping: ending %d requests with an error", admission.open_requests)
    finally:
        admission.close()
        connections.refuse_unread_requests()
        # Closing ends each open request with an error that its client is still there to read.
        await engine.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FAREWELL_S):
                await admission.emptied()
                await connections.flushed()
        for chore in chores:
            chore.cancel()
        http.should_exit = True
        await serving


async def _reserve_files(engine: Engine, connections: Connections) -> None:
    """Until it is cancelled, since instances join a router at any time."""
    config = engine.config
    ranks = sum(config.layout(role).size for role in config.instance_roles().values())
    while True:
        with contextlib.suppress(WorkerError):  # there is no deployment yet
            ranks = max(ranks, len(engine.status().instances))
        connections.reserve_files(ranks)
        await asyncio.sleep(_RECOUNT_S)


async def _drained(engine: Engine, admission: Admission, connections: Connections) -> None:
    await admission.emptied()
    await connections.flushed()
    await kv_collected(engine)


class _HttpServer(uvicorn.Server):
    """Accepts by itself: the loop's server tells of a connection only after its TLS handshake."""

    def __init__(self, app: ASGIApp, connections: Connections, tls: Tls | None) -> None:
        self._connections = connections
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
            log_level="warning",
            ssl_certfile=tls.certfile if tls else None,
            ssl_keyfile=tls.keyfile if tls else None,
            ssl_ca_certs=tls.ca_certs if tls else None,
            ssl_cert_reqs=tls.cert_reqs if tls else 0,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """Signals are the command's to handle: they must stop a start-up too."""
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        for listener in sockets or ():
            listener.setblocking(False)
            self._watch(listener)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Whoever is still here has had their time."""
        for listener in sockets or ():
            asyncio.get_running_loop().remove_reader(listener.fileno())
            listener.close()
        self._connections.abort()

    def _watch(self, listener: socket.socket) -> None:
        if not self.should_exit:
            asyncio.get_running_loop().add_reader(listener.fileno(), self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        """One for each turn of the loop, so that those that gave way are closed in between."""
        try:
            accepted, _ = listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:  # out of files or memory, and clients can wait in the backlog
            loop = asyncio.get_running_loop()
            loop.remove_reader(listener.fileno())
            loop.call_later(_ACCEPT_PAUSE_S, self._watch, listener)
            return
        accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = Connection(
            self._connections, config=self.config, server_state=self.server_state, app_state={}
        )
        connection.take(accepted, self.config.ssl)
