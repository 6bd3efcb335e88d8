"""Serve a model over HTTP, with OpenAI's routes."""

import argparse
import contextlib
import json
import os
import resource
from functools import partial
from typing import TYPE_CHECKING

from splitserve.cli import flags, halves, signals
from splitserve.server.listener import listen
from splitserve.server.settings import Cors, HttpSettings, Tls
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
    http.add_argument(
        "--enable-auto-tool-choice", action="store_true", help="always on; vLLM needs it"
    )
    add_drain_timeout(http, "end with an error")
    _add_cors_arguments(parser.add_argument_group("CORS"))
    _add_tls_arguments(parser.add_argument_group("TLS"))
    halves.add_arguments(parser)
    flags.add_engine_arguments(parser)


def add_drain_timeout(group: "argparse._ArgumentGroup", and_then: str) -> None:
    group.add_argument(
        "--drain-timeout",
        type=flags.seconds,
        default=30.0,
        metavar="X",
        help=f"seconds that requests may run on after SIGTERM, before they {and_then} "
        "(default: %(default)s)",
    )


def _add_cors_arguments(group: "argparse._ArgumentGroup") -> None:
    for name, default, help in (
        ("origins", "", "origins whose pages may call the API, in JSON or with commas, or *"),
        ("methods", "*", "methods that those pages may use"),
        ("headers", "*", "headers that they may send"),
    ):
        group.add_argument(
            f"--allowed-{name}",
            type=_names,
            default=default,
            metavar="LIST",
            help=f"{help} (default: {default or 'none'})",
        )
    group.add_argument("--allow-credentials", action="store_true", help="let them send cookies")


def _add_tls_arguments(group: "argparse._ArgumentGroup") -> None:
    for name, help in (
        ("certfile", "serve HTTPS with this PEM certificate chain"),
        ("keyfile", "its private key, unless that is in the same file"),
        ("ca-certs", "authorities that clients' certificates are checked against"),
    ):
        group.add_argument(f"--ssl-{name}", type=os.path.expanduser, metavar="FILE", help=help)
    group.add_argument(
        "--ssl-cert-reqs",
        type=int,
        choices=(0, 1, 2),
        default=0,
        metavar="N",
        help="a client's certificate is 0: not asked for, 1: optional, 2: required (default: 0)",
    )


def run(arguments: argparse.Namespace, make_router: "MakeRouter | None" = None) -> None:
    signals.exit_at_once(0)  # being told to stop is how a server ends
    config = flags.engine_config(arguments)
    if make_router is None:
        config, make_router = halves.choose_half(arguments, config)
    settings = HttpSettings(
        model_name=arguments.served_model_name or config.model,
        api_key=_api_key(arguments.api_key),
        cors=_cors(arguments),
        tls=_tls(arguments),
    )
    listener = listen(arguments.host, arguments.port)
    _allow_many_connections()

    from splitserve.cli.stopping import run_until_stopped
    from splitserve.frontend.engine import Engine
    from splitserve.runtime.deployment import Deployment
    from splitserve.server.run import serve

    engine = Engine(config, hide_torch=True, make_router=make_router or Deployment)
    run_until_stopped(partial(serve, engine, listener, settings), arguments.drain_timeout)


def _names(text: str) -> tuple[str, ...]:
    if not text.lstrip().startswith("["):
        return tuple(text.replace(",", " ").split())
    with contextlib.suppress(ValueError, RecursionError):
        if all(isinstance(name, str) for name in json.loads(text)):
            return tuple(json.loads(text))
    raise argparse.ArgumentTypeError(f'takes a,b or a JSON list such as ["a"], not {text!r}')


def _cors(arguments: argparse.Namespace) -> Cors | None:
    if not arguments.allowed_origins:
        return None
    return Cors(
        origins=tuple(origin.rstrip("/").lower() for origin in arguments.allowed_origins),
        methods=tuple(method.upper() for method in arguments.allowed_methods),
        headers=arguments.allowed_headers,
        credentials=arguments.allow_credentials,
    )


def _tls(arguments: argparse.Namespace) -> Tls | None:
    if arguments.ssl_certfile is None:
        if arguments.ssl_keyfile or arguments.ssl_ca_certs or arguments.ssl_cert_reqs:
            raise ConfigError("the other --ssl flags need --ssl-certfile")
        return None
    return Tls(
        certfile=arguments.ssl_certfile,
        keyfile=arguments.ssl_keyfile,
        ca_certs=arguments.ssl_ca_certs,
        cert_reqs=arguments.ssl_cert_reqs,
    )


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
