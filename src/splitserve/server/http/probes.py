"""`/health` and `/live` for an instance, which has no other HTTP."""

import logging
import socket
from collections.abc import Callable

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from splitserve.errors import ConfigError, WorkerError
from splitserve.server.config import Allowed
from splitserve.server.http.access import AccessPolicy
from splitserve.server.http.connections import HttpServer
from splitserve.server.http.errors import RefusalError, error_response
from splitserve.server.http.listener import listen, url_of

_log = logging.getLogger("splitserve")

# Few, since this process needs files to start ranks again.
MAX_CONNECTIONS = 16


def listen_for_probes(host: str, port: int) -> socket.socket:
    try:
        return listen(host, port)
    except ConfigError:
        raise ConfigError(
            f"can't listen for probes on {host!r}, port {port}; check --node-ip, and that "
            "--probe-port is a free port"
        ) from None


async def answer_probes(
    listener: socket.socket, unhealthy: Callable[[], str | None], allowed: Allowed
) -> HttpServer:
    """Replies come from the running loop, so they stop if it does."""
    access = AccessPolicy.of(listener, allowed, has_key=False)

    def answer(method: str, path: str) -> Response:
        if method not in ("GET", "HEAD") or path not in ("/health", "/live"):
            message = "an instance answers only GET /health and GET /live"
            return error_response(RefusalError(404, message))
        if path == "/health" and (reason := unhealthy()):
            return error_response(WorkerError(reason))
        return JSONResponse({"status": "ok"})

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if refusal := access.refusal(scope["headers"]):
            response = error_response(refusal)
        else:
            response = answer(scope["method"], scope["path"])
            response.headers["access-control-allow-origin"] = "*"  # foreign ones were refused
        response.headers["connection"] = "close"
        await response(scope, receive, send)

    server = HttpServer(app, listener)
    server.max_connections = MAX_CONNECTIONS
    _log.info("answering probes on %s", url_of(listener))
    return server
