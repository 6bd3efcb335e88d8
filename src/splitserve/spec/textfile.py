"""Reading a text file that a person wrote, however their editor saved it."""

import json
import os

from splitserve.spec.errors import ConfigError

MAX_TEXT_BYTES = 1 << 20


def read_text(path: str) -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark. Lines come back ending in LF."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"can't read {path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_TEXT_BYTES:
        raise ConfigError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB")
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
