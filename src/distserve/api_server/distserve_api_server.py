"""Serve a model over HTTP: `splitserve serve`, started with DistServe's flags."""

import json
import sys

from distserve.config import engine_config
from distserve.engine import add_engine_cli_args, configs_from_args
from splitserve.cli import signals
from splitserve.cli.arguments import access_flags, flags
from splitserve.cli.main import main as splitserve_main
from splitserve.errors import ConfigError


def main() -> int:
    signals.exit_at_once(0)
    parser = flags.Parser(
        prog="python -m distserve.api_server.distserve_api_server", description=__doc__
    )
    parser.add_argument("--host", default="localhost", help="where to listen (default: localhost)")
    parser.add_argument(
        "--port", type=int, default=8000, help="0 takes any free port (default: 8000)"
    )
    access_flags.add_api_key(flags.FlagGroup(parser))
    access_flags.add_allowed(flags.FlagGroup(parser))
    add_engine_cli_args(parser)
    args = parser.parse_args()
    try:
        config = engine_config(*configs_from_args(args))
    except ConfigError as error:
        parser.error(str(error))
    http = [
        *(["--api-key", *args.api_key] if args.api_key else []),
        f"--host={args.host}",
        f"--port={args.port}",
        f"--allowed-hosts={json.dumps(args.allowed_hosts)}",
        f"--allowed-origins={json.dumps(args.allowed_origins)}",
    ]
    return splitserve_main(["serve", *http, *config.flags(), "--", config.model])


if __name__ == "__main__":
    sys.exit(main())
