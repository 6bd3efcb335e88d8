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
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from splitserve.frontend.engine import Engine
from splitserve.runtime.stop import Stop, unless
from splitserve.server.admission import Admission
from splitserve.server.app import build_app
from splitserve.server.connections import Connections
from splitserve.server.halves import kv_collected
from splitserve.server.listener import BACKLOG, url_of
from splitserve.server.monitoring.monitor import Monitor
from splitserve.server.settings import HttpSettings, Tls

_log = logging.getLogger("splitserve")

# For clients to take their last bytes, once there is no more time to drain.
_FAREWELL_S = 1


async def serve(
    engine: Engine, listener: socket.socket, settings: HttpSettings, stop: Stop
) -> None:
    """Starts the engine, and closes it however this ends."""
    began = time.monotonic()
    model_name, url = settings.model_name, url_of(listener, "https" if settings.tls else "http")
    monitor, admission, connections = Monitor(engine, model_name), Admission(), Connections()
    http = _HttpServer(build_app(engine, settings, monitor, admission), connections, settings.tls)
    serving = asyncio.create_task(http.serve([listener]))
    chores = [asyncio.create_task(monitor.run()), asyncio.create_task(connections.watch())]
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


async def _drained(engine: Engine, admission: Admission, connections: Connections) -> None:
    await admission.emptied()
    await connections.flushed()
    await kv_collected(engine)


class _HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, connections: Connections, tls: Tls | None) -> None:
        self._connections = connections
        config = uvicorn.Config(
            app,
            http=cast(Any, connections.protocol),  # typed as a class, but only ever called
            ws="none",
            lifespan="off",
            backlog=BACKLOG,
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

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Whoever is still here has had their time."""
        for server in self.servers:
            server.close()
        self._connections.abort()
