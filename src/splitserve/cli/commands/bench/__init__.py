"""Measure a server under load, or a KV transport."""

import argparse

from splitserve.cli.commands.bench import serve, transfer

COMMANDS = {"serve": serve, "transfer": transfer}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s PART [flags]"
    commands = parser.add_subparsers(metavar="PART", required=True, prog=parser.prog)
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(measure=command.run)
        command.add_arguments(subparser)


def run(arguments: argparse.Namespace) -> None:
    arguments.measure(arguments)
