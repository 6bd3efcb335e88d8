"""What a caller may say about the shape of the output."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NoReturn

from splitserve.errors import InvalidRequestError

MAX_GRAMMAR_CHARS = 256 * 1024
FIELD = "structured_outputs"


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Give exactly one. A bad value raises `InvalidRequestError`."""

    json: str | Mapping[str, Any] | None = None  # a JSON schema; kept as text
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # GBNF or Lark
    lark: str | None = None  # llguidance's Lark, untouched: it may hold `%json` and special tokens
    # Not a form, but Lark for what surrounds the one given, which it refers to as `@answer`.
    frame: str | None = None

    def __post_init__(self) -> None:
        names = [field.name for field in fields(self) if field.name != "frame"]
        given = [n for n in names if getattr(self, n) is not None and getattr(self, n) is not False]
        if len(given) != 1:
            _refuse(f"give exactly one of {', '.join(names)}")
        [name] = given
        if self.frame is not None:
            _check_text("frame", self.frame)
        value = getattr(self, name)
        for other in set(names) - {name}:
            object.__setattr__(self, other, None)
        if name == "json_object":
            if value is not True:
                _refuse("json_object must be true or false")
        elif name == "choice":
            if not isinstance(value, list | tuple) or set(map(type, value)) != {str}:
                _refuse("choice must be a list of one or more strings")
            _check_text(name, "|".join(value))
            object.__setattr__(self, name, tuple(value))
        else:
            if name == "json" and isinstance(value, Mapping):
                object.__setattr__(self, name, _as_text(value))
            _check_text(name, getattr(self, name))


def _as_text(schema: Mapping[str, Any]) -> str:
    try:
        return json.dumps(dict(schema), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        _refuse(f"the schema is not JSON: {error}")


def _check_text(name: str, text: object) -> None:
    if not isinstance(text, str):
        _refuse(f"{name} must be {'a JSON schema' if name == 'json' else 'a string'}")
    if len(text) > MAX_GRAMMAR_CHARS:
        _refuse(f"{name} has {len(text)} characters, and the limit is {MAX_GRAMMAR_CHARS}")
    try:
        text.encode()
    except UnicodeEncodeError:
        _refuse(f"{name} is not valid Unicode")


def _refuse(cause: str) -> NoReturn:
    raise InvalidRequestError(f"{FIELD}: {cause}", FIELD) from None
