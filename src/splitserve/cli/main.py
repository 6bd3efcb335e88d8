"""Picks the subcommand, and turns its outcome into an exit status."""

import argparse
import signal
from collections.abc import Sequence

import splitserve
from splitserve.cli import logs, signals
from splitserve.cli.arguments import flags
from splitserve.cli.commands import (
    bench,
    doctor,
    generate,
    instance,
    plan,
    profile,
    router,
    serve,
    simulate,
)
from splitserve.errors import SplitserveError

# Each module has `add_arguments(parser)` and `run(arguments)`, and its docstring is its help.
COMMANDS = {
    "serve": serve,
    "generate": generate,
    "router": router,
    "instance": instance,
    "bench": bench,
    "profile": profile,
    "simulate": simulate,
    "plan": plan,
    "doctor": doctor,
}


def build_parser() -> argparse.ArgumentParser:
    parser = flags.Parser(prog="splitserve", description="Disaggregated LLM serving.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {splitserve.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(run=command.run)
        command.add_arguments(subparser)
        if command in (serve, router, instance):
            logs.add_arguments(subparser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    signals.exit_at_once()
    arguments = build_parser().parse_args(argv)
    logs.set_up(arguments)
    try:
        arguments.run(arguments)
    except SplitserveError as error:
        logs.report_failure(error)
        signals.leave(1)
    except signals.Interrupted as interruption:
        signals.leave(128 + interruption.signal_number)
    except BrokenPipeError:
        signals.leave(128 + signal.SIGPIPE)
    return 0
