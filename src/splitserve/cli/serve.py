"""Serve a model over HTTP, with OpenAI's routes."""

import argparse
import contextlib
import os
import resource
from typing import TYPE_CHECKING

from splitserve.cli import flags, halves, signals
from splitserve.server.listener import listen
from splitserve.spec.errors import ConfigError

if TYPE_CHECKING:
    from splitserve.frontend.engine import MakeRouter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [flags]"
    http = parser.add_argument_group("HTTP")
    http.add_argument(
        "--host", metavar="HOST", default="127.0.0.1", help="where to listen (default: %(default)s)"
    )
    http.add_argument(
        "--port",
        type=int,
        default=8000,
        metavar="N",
        help="0 takes any free port (default: %(default)s)",
    )
    http.add_argument(
        "--api-key",
        metavar="KEY",
        help="bearer token that clients must send; by default SPLITSERVE_API_KEY, or none",
    )
    http.add_argument(
        "--served-model-name", metavar="NAME", help="the model's name in the API; by default MODEL"
    )
    halves.add_arguments(parser)
    flags.add_engine_arguments(parser)


def run(arguments: argparse.Namespace, make_router: "MakeRouter | None" = None) -> None:
    signals.exit_at_once(0)  # being told to stop is how a server ends
    config = flags.engine_config(arguments)
    if make_router is None:
        config, make_router = halves.choose_half(arguments, config)
    api_key = _api_key(arguments.api_key)
    listener = listen(arguments.host, arguments.port)
    _allow_many_connections()

    import asyncio

    import uvloop

    from splitserve.frontend.engine import Engine
    from splitserve.runtime.deployment import Deployment
    from splitserve.server.run import serve

    async def serve_until_signalled() -> None:
        engine = Engine(config, hide_torch=True, make_router=make_router or Deployment)
        name = arguments.served_model_name or config.model
        task = asyncio.create_task(serve(engine, listener, model_name=name, api_key=api_key))
        signals.on_first_signal(lambda _: task.get_loop().call_soon_threadsafe(task.cancel))
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await task
        finally:
            signals.exit_at_once()

    uvloop.run(serve_until_signalled())
    signals.leave(0)


def _api_key(flag: str | None) -> str | None:
    key = os.environ.get("SPLITSERVE_API_KEY") if flag is None else flag
    if key is None:
        return None
    if not key.strip():
        # Most likely an unset variable in a script, whose author wanted a key.
        source = "SPLITSERVE_API_KEY" if flag is None else "--api-key"
        raise ConfigError(f"{source} is empty; give a key, or leave it out to serve without one")
    return key.strip()


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 files is less than the requests that may wait."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
