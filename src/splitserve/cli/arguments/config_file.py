"""`--config FILE`: YAML whose keys are flags, turned into the words that would have been typed.

Values stay as they were written, so the flag alone decides whether `0123` or `no` is text.
"""

import argparse
import difflib
import json
import re
from collections.abc import Mapping

import yaml

from splitserve.config.engine import OPTIONS
from splitserve.config.text_files import TYPOGRAPHIC_QUOTES, read_text
from splitserve.errors import ConfigError

FORMAT_VERSION = 1

_SWITCHES = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(
    ("false", "no", "off"), False
)
# What comes along when text is copied from a web page: no-break and zero-width spaces.
_PASTED_SPACES = str.maketrans({"\u00a0": " ", "\u202f": " ", "\u200b": None})
_SHAPE = "write one `flag-name: value` a line"

_Entries = list[tuple[yaml.Node, yaml.Node]]
Actions = Mapping[str, argparse.Action]  # by flag


def read_config_file(path: str, actions: Actions) -> tuple[list[str], dict[str, list[str]]]:
    """Returns command-line words, and separately the lists of multi-value flags, by `dest`.

    As words, such a list would lose a value that begins with a hyphen, and take a MODEL after it.
    """
    words: list[str] = []
    lists: dict[str, list[str]] = {}
    lines: dict[str, int] = {}
    for key, value in _without_version(_entries(path), path):
        line = key.start_mark.line + 1
        try:
            flag = _flag(_text(key), actions)
            name = actions[flag].dest
            if name in lines:
                raise ConfigError(f"line {lines[name]} already sets {flag}; keep one")
            lines[name] = line
            if actions[flag].nargs == "+" and isinstance(value, yaml.SequenceNode):
                lists[name] = _values(flag, value)
            else:
                words += _words(flag, value, actions[flag])
        except ConfigError as error:
            raise ConfigError(f"{path}, line {line}: {error}") from None
    return words, lists


def _without_version(entries: _Entries, path: str) -> _Entries:
    """Checks the version first, since a newer file may have flags that are unknown."""
    flags = []
    for key, value in entries:
        if key.value not in ("format-version", "format_version"):
            flags.append((key, value))
        elif not (isinstance(value.value, str) and re.fullmatch("[1-9][0-9]{0,8}", value.value)):
            line = key.start_mark.line + 1
            raise ConfigError(f"{path}, line {line}: format-version is a whole number from 1")
        elif int(value.value) > FORMAT_VERSION:
            raise ConfigError(
                f"{path} is of format version {value.value}, and this splitserve reads up to "
                f"{FORMAT_VERSION}; upgrade splitserve"
            )
    return flags


def _entries(path: str) -> _Entries:
    text = read_text(path).translate(_PASTED_SPACES)
    try:
        root = (loader := yaml.SafeLoader(text)).get_single_node()
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise ConfigError(f"{path}, line {mark.line + 1 if mark else 1}: {cause}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{path}, line {line}: remove {text[error.position]!r}") from None
    except RecursionError:
        raise ConfigError(f"{path} nests too deeply; {_SHAPE}") from None
    except (ValueError, OverflowError):
        line = loader.line + 1
        raise ConfigError(f"{path}, line {line}: an escape or a number is out of range") from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path}, line {root.start_mark.line + 1}: {_SHAPE}")
    return list(root.value)


def _flag(key: str, actions: Actions) -> str:
    flag = "--" + key.lstrip("-").replace("_", "-")
    known = [name for name in actions if name not in ("--config", "--help")]
    if flag in known:
        return flag
    if (short := flag[1:]) in known and short != "-h":
        return actions[short].option_strings[0]
    close = difflib.get_close_matches(flag.lower(), known, n=1, cutoff=0.75)
    hint = f"; did you mean {close[0].lstrip('-')}?" if close else ""
    raise ConfigError(f"unknown option {key[:60]!r}{hint}")


def _words(flag: str, node: yaml.Node, action: argparse.Action) -> list[str]:
    if isinstance(node, yaml.SequenceNode):
        items = [_text(item) for item in node.value]
        if isinstance(action, argparse._AppendAction) and flag != "--model":
            return [f"{flag}={item}" for item in items]
        if action.metavar == "LIST":
            return [f"{flag}={json.dumps(items)}"]
        raise ConfigError(f"{flag} takes one value, not a list")
    if isinstance(node, yaml.MappingNode) and flag == "--speculative-config":
        pairs = (f"{json.dumps(_text(key))}: {_json(value)}" for key, value in node.value)
        return [f"{flag}={{{', '.join(pairs)}}}"]
    text = _text(node)
    if node.tag.endswith(":null"):
        if not text:
            raise ConfigError(f"{flag} has no value; give one, or remove the line")
        return []
    if action.nargs != 0:
        _check(flag, text, action)
        return [f"{flag}={text}"]
    if text.lower() not in _SWITCHES:
        raise ConfigError(f"{flag} is true or false, not {text[:60]!r}")
    if _SWITCHES[text.lower()]:
        return [flag]
    return [other for other in action.option_strings if other != flag]


def _values(flag: str, node: yaml.SequenceNode) -> list[str]:
    if not node.value or any(item.tag.endswith(":null") for item in node.value):
        raise ConfigError(f"{flag} lacks a value; give one, or remove the line")
    return [_text(item) for item in node.value]


def _json(node: yaml.Node) -> str:
    text = _text(node)
    if node.tag.endswith(":null"):
        return "null"
    return text if node.tag.endswith((":int", ":float")) else json.dumps(text)


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ConfigError(f"values don't nest; {_SHAPE}")
    # JSON escapes an emoji as a surrogate pair, which PyYAML does not join.
    code_units: bytes = node.value.encode("utf-16", "surrogatepass")
    text = code_units.decode("utf-16", "surrogatepass")
    if stray := re.search("[\0\ud800-\udfff]", text):
        raise ConfigError(f"{stray[0]!r} is not text; put a backslash within single quotes")
    if not node.style:
        if set(text[:1] + text[-1:]) & set(TYPOGRAPHIC_QUOTES):
            raise ConfigError("YAML does not read typographic quotes; use straight ones, \" or '")
        if node.end_mark.line != node.start_mark.line:
            raise ConfigError(f"the indented line below runs into this value; {_SHAPE}")
    return text


def _check(flag: str, text: str, action: argparse.Action) -> None:
    """Parsing would find the same faults, but could not say on which line."""
    try:
        value = action.type(text) if callable(action.type) else text
    except argparse.ArgumentTypeError as error:
        raise ConfigError(f"{flag} {error}") from None
    except ValueError:
        wanted = "an integer" if action.type is int else "a number"
        raise ConfigError(f"{flag} takes {wanted}, not {text[:60]!r}") from None
    if action.choices is not None and value not in action.choices:
        choices = ", ".join(map(str, action.choices))
        raise ConfigError(f"{flag} is one of {choices}, not {text[:60]!r}")
    for option in OPTIONS:
        if option.flag == flag and not option.choices:
            option.check(value)
