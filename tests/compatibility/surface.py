"""What programs may rely on, a line each. Run it to add what is new to `surface.txt`."""

import argparse
import importlib
import inspect
from pathlib import Path

import splitserve
from splitserve.cli.main import build_parser
from splitserve.config.engine import OPTIONS

RECORD = Path(__file__).with_name("surface.txt")
DISTSERVE = ("", ".config", ".llm", ".request", ".lifetime", ".single_stage_engine")


def python_lines():
    for name in splitserve.__all__:
        yield from _of_class(f"splitserve.{name}", getattr(splitserve, name))
    yield from (f"option {option.name}" for option in OPTIONS)
    for module in (importlib.import_module(f"distserve{name}") for name in DISTSERVE):
        for name, value in vars(module).items():
            is_its_own = module.__name__ in ("distserve", getattr(value, "__module__", None))
            if inspect.isclass(value) and is_its_own and not name.startswith("_"):
                yield from _of_class(f"{module.__name__}.{name}", value)


def command_lines(parser=None, command="splitserve"):
    """The engine's flags are listed once, under `serve`."""
    shared = {option.name for option in OPTIONS} if command != "splitserve serve" else ()
    for action in (parser or build_parser())._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, each in action.choices.items():
                yield from command_lines(each, f"{command} {name}")
        elif action.dest not in shared and action.dest != "help":
            for flag in action.option_strings:
                yield f"{command} {flag}"
                yield from (f"{command} {flag} {choice}" for choice in action.choices or ())


def http_lines(openapi):
    for path, methods in openapi["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)
    for name, schema in openapi["components"]["schemas"].items():
        yield from (f"field {name}.{field}" for field in schema.get("properties", ()))


def all_lines(openapi):
    return {*python_lines(), *command_lines(), *http_lines(openapi)}


def _of_class(name, kind):
    yield name
    for attribute, value in vars(kind).items():
        if not attribute.startswith("_"):
            yield f"{name}.{attribute}"
        if inspect.isfunction(value) and (attribute == "__init__" or attribute[0] != "_"):
            for place, each in enumerate(inspect.signature(value).parameters.values()):
                where = "" if each.kind is each.KEYWORD_ONLY else f"{place}: "
                if each.name != "self" and each.kind is not each.VAR_KEYWORD:
                    yield f"{name}.{attribute}({where}{each.name})"


if __name__ == "__main__":
    import tempfile

    from testkit.checkpoints import make_llama
    from testkit.server import Server

    with tempfile.TemporaryDirectory() as folder, Server(make_llama(folder)) as server:
        lines = all_lines(server.http.get("/openapi.json").json())
    RECORD.write_text("\n".join(sorted(lines | {*RECORD.read_text().splitlines()})) + "\n")
