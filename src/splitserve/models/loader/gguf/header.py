"""A GGUF file's header: its metadata, and where its tensors are.

The `gguf` package's reader makes numpy views of each string, which takes seconds for a vocabulary.
It also maps the whole file for as long as it is open, and trusts every count in it.
"""

import math
import mmap
import os
import struct
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

import gguf
from gguf import GGUFValueType as Value

from splitserve.errors import ModelError
from splitserve.models.loader.files import opened
from splitserve.models.spec import ModelSource

Metadata = dict[str, Any]  # numbers, booleans, strings, and lists of one of those

MAX_HEADER_BYTES = 256 << 20
_MAX_ITEMS = 1 << 22  # of an array, of the metadata, or tensors
_MAX_DIMENSIONS = 4
_VERSIONS = (2, 3)
_OLDER_FORMATS = (b"lmgg", b"fmgg", b"tjgg")
_SCALARS: dict[int, str] = {
    Value.UINT8: "B", Value.INT8: "b", Value.UINT16: "H", Value.INT16: "h",
    Value.UINT32: "I", Value.INT32: "i", Value.UINT64: "Q", Value.INT64: "q",
    Value.FLOAT32: "f", Value.FLOAT64: "d", Value.BOOL: "?",
}  # fmt: skip
_TYPES = {int(kind): (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in numpy's order, which is the reverse of the file's
    type: str  # "F16", "Q4_K"
    path: Path
    start: int
    row_bytes: int  # 0 for a type that the `gguf` package does not know

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


class Header(NamedTuple):
    metadata: Metadata
    tensors: dict[str, Tensor]


def read_metadata(source: ModelSource) -> Metadata:
    """With the vocabulary. A byte that is not UTF-8 becomes U+FFFD."""
    assert source.gguf_file is not None
    return read_header(Path(source.folder, source.gguf_file)).metadata


def read_header(path: Path, skip: Container[str] = ()) -> Header:
    """`skip` holds keys to leave out. The tensors' bytes need not be there."""
    with opened(path) as file:
        _check_format(path, file.read(8))
        size = min(os.fstat(file.fileno()).st_size, MAX_HEADER_BYTES)
        with mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) as data:
            try:
                return _Parser(path, data).header(skip)
            except (struct.error, OverflowError):
                raise damaged(path, "is cut short, or has a damaged header") from None


def damaged(path: Path, fault: str) -> ModelError:
    return ModelError(f"{path} {fault}; copy or download it again")


def _check_format(path: Path, start: bytes) -> None:
    magic, version = start[:4], int.from_bytes(start[4:], "little")
    if magic in _OLDER_FORMATS or (magic, version) == (b"GGUF", 1):
        raise ModelError(f"{path} is in a format from before GGUF 2; convert the model again")
    if magic != b"GGUF" or len(start) < 8:
        raise damaged(path, "is not a GGUF file")
    if int.from_bytes(start[4:], "big") in _VERSIONS:
        raise ModelError(f"{path} is big-endian; use the model's little-endian file")
    if version not in _VERSIONS:
        raise ModelError(f"{path} is in version {version} of GGUF; only 2 and 3 are supported")


class _Parser:
    """Raises `struct.error` or `OverflowError` at the end of the data."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at = path, data, 8

    def header(self, skip: Container[str]) -> Header:
        tensor_count, key_count = self._count(), self._count()
        metadata: Metadata = {}
        for _ in range(key_count):
            [key] = self._strings(1)
            self._require(key not in metadata, f"it has {key[:80]!r} twice")
            value = self._value(key, is_kept=key not in skip)
            if key not in skip:
                metadata[key] = value
        entries = [self._tensor() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        is_power = isinstance(alignment, int) and alignment > 0 and alignment.bit_count() == 1
        self._require(is_power, "general.alignment is not a power of two")
        data_start, tensors = self._at + -self._at % alignment, {}
        for each in entries:
            self._require(each.name not in tensors, f"it has {each.name[:80]!r} twice")
            self._require(each.start % alignment == 0, f"{each.name[:80]!r} is not aligned")
            tensors[each.name] = each._replace(start=data_start + each.start)
        return Header(metadata, tensors)

    def _value(self, key: str, *, is_kept: bool) -> object:
        [kind], count = self._numbers("I"), None
        if kind == Value.ARRAY:
            [kind], count = self._numbers("I"), self._count()
        if kind == Value.STRING:
            values = self._strings(1 if count is None else count, is_kept=is_kept)
        else:
            self._require(kind in _SCALARS, f"the type of {key[:80]!r}")
            values = self._numbers(_SCALARS[kind], 1 if count is None else count)
        return values[0] if values and count is None else values

    def _tensor(self) -> Tensor:
        [name], [dimensions] = self._strings(1), self._numbers("I")
        self._require(1 <= dimensions <= _MAX_DIMENSIONS, f"the shape of {name[:80]!r}")
        shape, [kind], [start] = self._numbers("Q", dimensions), *map(self._numbers, "IQ")
        kind_name, block_size, block_bytes = _TYPES.get(kind, (f"number {kind}", 1, 0))
        self._require(shape[0] % block_size == 0, f"{name[:80]!r} ends within a block")
        row_bytes = shape[0] // block_size * block_bytes
        return Tensor(name, tuple(reversed(shape)), kind_name, self._path, start, row_bytes)

    def _numbers(self, code: str, count: int = 1) -> list[Any]:
        layout = struct.Struct(f"<{count}{code}")
        values = layout.unpack_from(self._data, self._at)
        self._at += layout.size
        return list(values)

    def _count(self) -> int:
        count: int = self._numbers("Q")[0]
        self._require(count <= _MAX_ITEMS, f"it lists {count:,} items")
        return count

    def _strings(self, count: int, *, is_kept: bool = True) -> list[Any]:
        data, at, length_at, strings = self._data, self._at, struct.Struct("<Q").unpack_from, []
        for _ in range(count):
            start = at + 8
            at = start + length_at(data, at)[0]
            if is_kept:
                strings.append(data[start:at].decode("utf-8", "replace"))
        if at > len(data):
            raise OverflowError
        self._at = at
        return strings

    def _require(self, holds: bool, fault: str) -> None:
        if not holds:
            raise damaged(self._path, f"has a damaged header ({fault})")
