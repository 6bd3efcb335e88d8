"""Reading a text file that a person wrote, however their editor saved it."""

import json
import os
from typing import Any

from splitserve.errors import ConfigError

MAX_TEXT_BYTES = 1 << 20
TYPOGRAPHIC_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"


def read_text(path: str, limit_bytes: int = MAX_TEXT_BYTES) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(limit_bytes + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"can't read {path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > limit_bytes:
        limit = f"{limit_bytes >> 20} MiB" if limit_bytes >> 20 else f"{limit_bytes >> 10} KiB"
        raise ConfigError(f"{path} is over the limit of {limit}")
    return decode_text(data, path)


def decode_text(data: bytes, path: str) -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark. Lines come back ending in LF."""
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ConfigError(
            f"{path}, line {line}: byte {error.object[error.start]:#x} is not valid "
            f"{encoding.removesuffix('-sig').upper()}; save the file as UTF-8"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json_object(text: str, path: str) -> dict[str, Any]:
    try:
        # JSON can spell half of a surrogate pair, which nothing could encode later. It becomes "?".
        value = json.loads(
            json.dumps(json.loads(text), ensure_ascii=False).encode(errors="replace")
        )
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{path}, line {error.lineno}: not valid JSON: {_json_fault(error)}"
        ) from None
    except (ValueError, RecursionError):
        raise ConfigError(
            f"{path} is not valid JSON: it nests too deeply, or a number is too long"
        ) from None
    if not isinstance(value, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return value


def _json_fault(error: json.JSONDecodeError) -> str:
    if set(error.doc.split("\n")[error.lineno - 1]) & set(TYPOGRAPHIC_QUOTES):
        return 'it has typographic quotes; use plain " ones'
    found = error.doc[error.pos : error.pos + 1]
    return (
        f"{error.msg.removesuffix(' at')} at column {error.colno}, "
        f"found {repr(found) if found else 'the end of the file'}"
    )
