"""Reading a text file that a user gave, with errors that name the file and the line."""

import io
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
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise _not_text(error, path) from None


def _not_text(error: UnicodeDecodeError, path: str) -> ConfigError:
    line = error.object.count(b"\n", 0, error.start) + 1
    return ConfigError(
        f"{path}, line {line}: byte {error.object[error.start]:#x} is not valid "
        f"{error.encoding.upper()}; save the file as UTF-8"
    )


def parse_json_object(text: str | bytes, path: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
        # JSON can spell half of a surrogate pair, which no later message could carry.
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeDecodeError as error:
        raise _not_text(error, path) from None
    except UnicodeEncodeError as error:
        lone = ascii(error.object[error.start])
        raise ConfigError(f"{path} has {lone}, half of a surrogate pair; remove it") from None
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
