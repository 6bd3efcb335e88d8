"""Reading a model folder's files, with errors that name the file and the way out."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from splitserve.config.text_files import parse_json_object
from splitserve.errors import ConfigError, ModelError

T = TypeVar("T")

MAX_JSON_BYTES = 100 << 20  # also the safetensors format's limit for a header
_LFS_POINTER = b"version https://git-lfs"


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise ModelError(f"{path} is not a regular file")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ModelError(
                    f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` there"
                )
            file.seek(0)
            yield file
    except FileNotFoundError:
        raise ModelError(f"{path} is missing; copy or download it again") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from None


def file_names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError as error:
        raise ModelError(f"cannot read {folder}: {error.strerror}") from None


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object in UTF-8, -16 or -32, with or without a byte-order mark."""
    with opened(path) as file:
        data = file.read(MAX_JSON_BYTES + 1)
    if len(data) > MAX_JSON_BYTES:
        raise ModelError(f"{path} is over the limit of {MAX_JSON_BYTES >> 20} MiB for JSON")
    try:
        return parse_json_object(data, str(path))
    except ConfigError as error:
        raise ModelError(str(error)) from None


def parse(value: object, kind: type[T], origin: object) -> T:
    """Check decoded JSON against a struct. Keys that the struct lacks are skipped."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ModelError(f"{origin}: {error}") from None
