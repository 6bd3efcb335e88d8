"""Serving until cancelled: HTTP first, so that `/live` answers while the model loads."""

import asyncio
import contextlib
import gc
import logging
import socket
import time
from collections.abc import Generator

import uvicorn

from splitserve.frontend.engine import Engine
from splitserve.server.app import build_app
from splitserve.server.listener import BACKLOG, url_of
from splitserve.server.monitoring.monitor import Monitor
from splitserve.server.settings import HttpSettings

_log = logging.getLogger("splitserve")

# Longer than clients and load balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_S = 75
# For clients to take their last bytes at shutdown.
_FAREWELL_S = 1


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """Signals are the command's to handle: they must stop a start-up too."""
        yield


async def serve(engine: Engine, listener: socket.socket, settings: HttpSettings) -> None:
    """Starts the engine, and closes it however this ends."""
    began = time.monotonic()
    model_name, tls = settings.model_name, settings.tls
    url = url_of(listener, "https" if tls else "http")
    monitor = Monitor(engine, model_name)
    http = _HttpServer(
        uvicorn.Config(
            build_app(engine, settings, monitor),
            http="httptools",
            ws="none",
            lifespan="off",
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_FAREWELL_S,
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
    )
    serving = asyncio.create_task(http.serve([listener]))
    monitoring = asyncio.create_task(monitor.run())
    _log.info("listening on %s", url)
    try:
        await engine.start()
        # A full collection would otherwise walk every imported module, between two tokens.
        gc.freeze()
        _log.info("ready in %.1f s: serving %s at %s", time.monotonic() - began, model_name, url)
        _log.info("the dashboard is at %s/", url)
        await asyncio.shield(serving)
    finally:
        monitoring.cancel()
        # Closing ends each open request with an error that its client is still there to read.
        await engine.close()
        http.should_exit = True
        await serving
