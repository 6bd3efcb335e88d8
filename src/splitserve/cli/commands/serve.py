"""Serve a model over HTTP, with OpenAI's routes."""

import argparse
import os
import resource
from functools import partial
from typing import TYPE_CHECKING

from splitserve.cli import signals
from splitserve.cli.arguments import access_flags, api_keys, flags, kv_role_flags
from splitserve.errors import ConfigError
from splitserve.server.http.listener import listen
from splitserve.server.settings import Cors, HttpSettings, Tls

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
    access_flags.add_api_key(http)
    http.add_argument(
        "--served-model-name",
        nargs="+",
        metavar="NAME",
        help="the model's names in the API; replies and metrics have the first; by default MODEL",
    )
    http.add_argument(
        "--enable-auto-tool-choice", action="store_true", help="always on; vLLM needs it"
    )
    add_drain_timeout(http, "end with an error")
    _add_cors_arguments(parser.add_argument_group("host names and CORS"))
    _add_tls_arguments(parser.add_argument_group("TLS"))
    kv_role_flags.add_arguments(parser)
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
    access_flags.add_allowed(group)
    for name, help in (
        ("methods", "methods that those pages may use"),
        ("headers", "headers that they may send"),
    ):
        group.add_argument(
            f"--allowed-{name}",
            type=access_flags.names,
            default="*",
            metavar="LIST",
            help=f"{help} (default: *)",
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
        config, make_router = kv_role_flags.apply_kv_role(arguments, config)
    names = dict.fromkeys(filter(None, arguments.served_model_name or ()))
    settings = HttpSettings(
        model_names=tuple(names) or (config.model,),
        api_keys=api_keys.take_server_keys(arguments.api_key),
        allowed=access_flags.allowed(arguments, arguments.host),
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


def _cors(arguments: argparse.Namespace) -> Cors:
    return Cors(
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


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 files is less than the requests that may wait."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
