"""Picks the subcommand, and turns its outcome into an exit status."""

import argparse
import signal
from collections.abc import Sequence
from types import ModuleType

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
from splitserve.cli.commands.bench import serve as bench_serve
from splitserve.cli.commands.bench import transfer as bench_transfer
from splitserve.errors import SplitserveError

# Each module but `bench` has `add_arguments(parser)` and `run(arguments)`, and its docstring is its
# help.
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
BENCH_COMMANDS = {"serve": bench_serve, "transfer": bench_transfer}


def build_parser() -> argparse.ArgumentParser:
    parser = flags.Parser(prog="splitserve", description="Disaggregated LLM serving.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {splitserve.__version__}")
    _add_commands(parser, "COMMAND", COMMANDS)
    return parser


def _add_commands(parser: flags.Parser, metavar: str, commands: dict[str, ModuleType]) -> None:
    subparsers = parser.add_subparsers(metavar=metavar, required=True, prog=parser.prog)
    for name, command in commands.items():
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        if command is bench:
            subparser.usage = "%(prog)s PART [flags]"
            _add_commands(subparser, "PART", BENCH_COMMANDS)
            continue
        subparser.set_defaults(run=command.run)
        command.add_arguments(subparser)
        if command in (serve, router, instance):
            logs.add_arguments(subparser)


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
