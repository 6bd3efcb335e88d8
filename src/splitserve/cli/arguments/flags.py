"""The engine's flags, derived from `config.engine.OPTIONS`, and a parser with short errors."""

import argparse
import difflib
import itertools
import re
import sys
from collections.abc import Callable, Container, Iterable
from typing import Any, NoReturn

from splitserve.cli.arguments.model_argument import choose_model
from splitserve.config.engine import EXECUTOR_LAUNCHERS, OPTIONS, VALUE_ALIASES, EngineConfig
from splitserve.config.options import Option
from splitserve.errors import ConfigError

_Lists = dict[str, list[str]]

_FLAG_NAME = re.compile(r"^--[\w-]+(?==|$)")
_SHORT_FLAGS = {
    "tensor_parallel_size": ("-tp",),
    "pipeline_parallel_size": ("-pp",),
    "quantization": ("-q",),
}


class Parser(argparse.ArgumentParser):
    """Reads `--max_model_len` as `--max-model-len`, and reports errors in one line."""

    def __init__(self, **keywords: Any) -> None:
        # An abbreviation would stop working as soon as a similar flag was added.
        super().__init__(**keywords, allow_abbrev=False)

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        end = words.index("--") if "--" in words else len(words)
        words[:end] = [_FLAG_NAME.sub(lambda m: m[0].replace("_", "-"), w) for w in words[:end]]
        from_file, lists = self._from_config_file(words[:end])
        namespace = namespace or argparse.Namespace()
        vars(namespace).update(lists)
        parsed, unknown = super().parse_known_args(from_file + words, namespace)
        if unknown:
            name = unknown[0].partition("=")[0]
            flags = [flag for action in self._actions for flag in action.option_strings]
            close = difflib.get_close_matches(name, flags, n=1, cutoff=0.75)
            self.error(
                f"unknown argument {name!r}" + (f"; did you mean {close[0]}?" if close else "")
            )
        if any(action.dest == "model_flag" for action in self._actions):
            parsed.model = self._model(parsed, from_file, lists)
        return parsed, unknown

    def _model(self, parsed: argparse.Namespace, from_file: list[str], lists: _Lists) -> str:
        typed = list(parsed.model_flag or ())
        in_file = typed.pop(0) if any(word.startswith("--model=") for word in from_file) else None
        typed_lists = {
            action.option_strings[0]: values
            for action in self._actions
            if action.nargs == "+"
            and (values := getattr(parsed, action.dest))
            and values is not lists.get(action.dest)
        }
        try:
            return choose_model(typed + [parsed.model] * bool(parsed.model), in_file, typed_lists)
        except ConfigError as error:
            self.error(str(error))

    def _from_config_file(self, words: list[str]) -> tuple[list[str], _Lists]:
        """The flags in `--config` files. They go first, so that those typed win."""
        if "--config" not in self._option_string_actions:
            return [], {}
        paths = [after for word, after in itertools.pairwise(words) if word == "--config"]
        paths += [word.partition("=")[2] for word in words if word.startswith("--config=")]
        if not paths:
            return [], {}
        if len(paths) > 1:
            self.error("--config may be given once")
        from splitserve.cli.arguments.config_file import read_config_file

        try:
            return read_config_file(paths[0], self._option_string_actions)
        except ConfigError as error:
            self.error(str(error))

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def add_engine_arguments(parser: argparse.ArgumentParser, *, model_flag: bool = True) -> None:
    """With other positional arguments, MODEL can't be optional, and so there is no `--model`."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?" if model_flag else None,
        help="a Hugging Face name or a folder",
    )
    group = parser.add_argument_group("engine")
    if model_flag:
        group.add_argument(
            "--model",
            dest="model_flag",
            action="append",
            metavar="NAME",
            help="another way to give MODEL",
        )
    group.add_argument(
        "--config", metavar="FILE", help="YAML with a `flag-name: value` a line; typed flags win"
    )
    for option in OPTIONS:
        group.add_argument(option.flag, *_SHORT_FLAGS.get(option.name, ()), **_keywords(option))
    group.add_argument(
        "--distributed-executor-backend",
        dest="launcher",
        type=_launcher,
        default=argparse.SUPPRESS,
        metavar="NAME",
        help="vLLM's name for --launcher: mp, uni or ray",
    )


def _launcher(executor: str) -> str:
    if executor not in EXECUTOR_LAUNCHERS:
        choices = ", ".join(EXECUTOR_LAUNCHERS)
        raise argparse.ArgumentTypeError(f"is one of {choices}, not {executor!r}")
    return EXECUTOR_LAUNCHERS[executor]


def add_options(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    """Some of the engine's flags, for a command that runs no model."""
    for option in OPTIONS:
        if option.name in names:
            parser.add_argument(option.flag, **_keywords(option))


def add_join_timeout(group: "argparse._ArgumentGroup") -> None:
    group.add_argument(
        "--join-timeout",
        type=seconds,
        default=120.0,
        metavar="X",
        help="seconds to wait for a first answer from --join (default: %(default)s)",
    )


def refuse_instance_counts(arguments: argparse.Namespace) -> None:
    for name in ("prefill", "decode", "instances"):
        if name in arguments:
            raise ConfigError(f"--{name} is for `serve`; run one `splitserve instance` for each")


def refuse_other_roles_flags(arguments: argparse.Namespace) -> None:
    for option in OPTIONS:
        role = option.name.partition("_")[0]
        if role in ("prefill", "decode") and role != arguments.role and option.name in arguments:
            raise ConfigError(f"{option.flag} needs --role {role}; this one is {arguments.role}")


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most:,}, not {text}")
        return int(text)

    return integer


def positive_number(text: str) -> float:
    try:
        if 1e-6 <= float(text) <= 1e9:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number from 1e-6 to 1e9, not {text!r}")


def seconds(text: str) -> float:
    if not 0 <= float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"must be 0 or more seconds, not {text}")
    return float(text)


def given_options(arguments: argparse.Namespace, names: Container[str]) -> dict[str, Any]:
    """Those of the named engine options that the user has set."""
    return {name: value for name, value in vars(arguments).items() if name in names}


def engine_config(arguments: argparse.Namespace) -> EngineConfig:
    return EngineConfig(arguments.model, **given_options(arguments, [o.name for o in OPTIONS]))


def _keywords(option: Option) -> dict[str, Any]:
    shown = "" if option.default is None else f" (default: {option.default})"
    # An absent flag is left out, so that the config alone decides what its absence means.
    common = {"default": argparse.SUPPRESS, "help": option.help.replace("%", "%%") + shown}
    if option.kind is bool:
        return {**common, "action": argparse.BooleanOptionalAction}
    if option.choices:
        return {**common, "choices": (*option.choices, *VALUE_ALIASES.get(option.name, ()))}
    metavar = {int: "N", float: "X"}.get(option.kind, "NAME")
    return {**common, "type": option.kind, "metavar": metavar}
