"""A model's GGUF files, and reading rows of one tensor from them."""

import mmap
from collections.abc import Container
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from splitserve.errors import ModelError
from splitserve.models.block_quantized import BlockQuantized
from splitserve.models.loader.files import opened
from splitserve.models.loader.gguf.header import Header, Tensor, damaged, read_header
from splitserve.models.loader.gguf.names import parts_of
from splitserve.models.loader.stores import numpy_dtype
from splitserve.models.quantization.ggml import GGML_TYPES
from splitserve.models.weights import Dense, WeightArray

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
VOCABULARY = tuple(f"tokenizer.ggml.{key}" for key in ("tokens", "merges", "scores", "token_type"))

Rows = NDArray[np.intp]


def read_parts(first: Path, skip: Container[str] = VOCABULARY) -> Header:
    """The first file's metadata, and every file's tensors."""
    paths, tensors = parts_of(first), dict[str, Tensor]()
    headers = [read_header(path, skip) for path in paths]
    for index, (path, (metadata, own)) in enumerate(zip(paths, headers, strict=True)):
        place = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if place != (index, len(paths)):
            raise ModelError(
                f"{path} is not the part of a split file that its name says; keep the names that "
                "the parts came with, which end like -00001-of-00003.gguf"
            )
        if twice := tensors.keys() & own.keys():
            raise damaged(path, f"holds {min(twice)!r}, as an earlier part does")
        tensors |= own
    return Header(headers[0].metadata, tensors)


def check_type(tensor: Tensor) -> None:
    if tensor.type not in FLOAT_TYPES and tensor.type not in GGML_TYPES:
        raise ModelError(
            f"{tensor.path}: {tensor.name} is of type {tensor.type}, which is not supported; use a "
            f"file with only {', '.join([*FLOAT_TYPES, *GGML_TYPES])}"
        )


def check_length(tensor: Tensor) -> None:
    size, end = tensor.path.stat().st_size, tensor.start + tensor.rows * tensor.row_bytes
    if end > size:
        fault = f"is cut short: it has {size:,} bytes, and {tensor.name!r} ends at {end:,}"
        raise damaged(tensor.path, fault)


def read_matrix(tensor: Tensor, rows: Rows, columns: range) -> Dense | BlockQuantized:
    """`rows` count through all but the last dimension."""
    data = read_rows(tensor, rows)
    if tensor.type in FLOAT_TYPES:
        values = data.view(numpy_dtype(FLOAT_TYPES[tensor.type]))[:, columns.start : columns.stop]
        return Dense(np.require(values, requirements="A"))
    return blocks_matrix(tensor.type, data, columns)


def blocks_matrix(type_name: str, data: NDArray[np.uint8], columns: range) -> BlockQuantized:
    """Only the blocks that `columns` reach have their scales decoded."""
    kind = GGML_TYPES[type_name]
    size, block_bytes = kind.encoding.block_size, kind.encoding.block_bytes
    first, stop = columns.start // size, -(-columns.stop // size)
    inputs = range(columns.start - first * size, columns.stop - first * size)
    return kind.matrix(data[:, first * block_bytes : stop * block_bytes], inputs)


def as_floats(matrix: Dense | BlockQuantized) -> WeightArray:
    return matrix.values if isinstance(matrix, Dense) else matrix.floats()


def read_whole(tensor: Tensor) -> WeightArray:
    """A small tensor's values, in one dimension."""
    rows = np.arange(tensor.rows)
    return as_floats(read_matrix(tensor, rows, range(tensor.shape[-1]))).reshape(-1)


def read_rows(tensor: Tensor, rows: Rows) -> NDArray[np.uint8]:
    """Maps just these, so that their memory goes when the result is dropped."""
    first, count = int(rows.min()), int(np.ptp(rows)) + 1
    start = tensor.start + first * tensor.row_bytes
    lead = start % mmap.ALLOCATIONGRANULARITY
    with opened(tensor.path) as file:
        # A private mapping is writable, which torch and nanobind want even just to read.
        length = lead + count * tensor.row_bytes
        pages = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=start - lead)
    data = np.frombuffer(pages, np.uint8, offset=lead).reshape(count, tensor.row_bytes)
    return data if np.all(np.diff(rows) == 1) else data[rows - first]
