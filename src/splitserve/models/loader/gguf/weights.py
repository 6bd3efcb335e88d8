"""A GGUF model's weights, with what llama.cpp's converter did to them undone."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from splitserve.models.block_quantized import BitField, BlockQuantized, Factor
from splitserve.models.layers.attention import AttentionSpec
from splitserve.models.layers.base import WeightSpec
from splitserve.models.layers.delta_rule import DeltaRuleSpec
from splitserve.models.loader.gguf.architectures import ARCHITECTURES
from splitserve.models.loader.gguf.header import Tensor, damaged
from splitserve.models.loader.gguf.store import Rows, as_floats, read_matrix, read_parts, read_whole
from splitserve.models.loader.gguf.tensors import Place, place_weights
from splitserve.models.spec import ModelSource
from splitserve.models.weights import Dense, LinearWeights, WeightArray, in_head_order

_BY_VALUE_HEAD = (
    "delta_value", "delta_gate", "delta_beta", "delta_decay", "value_conv", "log_rate", "decay_bias"
)  # fmt: skip
_MIN_BLOCK_SIZE = 32  # that kernels take


class GGUFWeights:
    """Implements `Weights`, for files that `find_gguf` has checked."""

    def __init__(self, source: ModelSource) -> None:
        assert source.gguf_file is not None
        metadata, self._tensors = read_parts(Path(source.folder, source.gguf_file))
        self.spec, self._places = source.spec, place_weights(source.spec, self._tensors)
        self._paired_rope = ARCHITECTURES[metadata["general.architecture"]].paired_rope

    def linear(self, weight: WeightSpec) -> LinearWeights:
        matrix = self._matrix(weight)
        is_packed = weight.kind in ("linear", "table")
        return LinearWeights(matrix if is_packed else Dense(as_floats(matrix)), self.bias(weight))

    def floats(self, weight: WeightSpec) -> WeightArray:
        if weight.kind != "vector":
            return as_floats(self._matrix(weight))
        multiplier = np.resize(np.array(weight.multiplier, np.float32), len(weight.stored_outputs))
        return np.asarray(self._vector(weight) * in_head_order(weight, multiplier))

    def bias(self, weight: WeightSpec) -> WeightArray | None:
        if not weight.bias:
            return None
        place = self._places[weight.name, weight.layer]
        tensor = self._tensors[place.bias]
        return read_whole(tensor)[self._rows(weight, place, tensor.shape[-1])]

    def _vector(self, weight: WeightSpec) -> WeightArray:
        """A norm is stored with its offset added."""
        if not weight.stored:
            return np.ones(len(weight.outputs), np.float32)
        place = self._places[weight.name, weight.layer]
        tensor = self._tensors[place.values]
        values = read_whole(tensor)[self._rows(weight, place, 0)].astype(np.float32)
        if weight.name != "log_rate":
            return values
        if not np.all(values <= 0):
            raise damaged(tensor.path, f"has a value in {tensor.name} that is not negative")
        return np.log(np.maximum(-values, np.finfo(np.float32).tiny))

    def _matrix(self, weight: WeightSpec) -> Dense | BlockQuantized:
        place = self._places[weight.name, weight.layer]
        tensor, first = self._tensors[place.values], place.first_column
        if place.is_by_head:
            return self._by_head(weight, tensor)
        rows = self._rows(weight, place, (1, *tensor.shape)[-2])
        if weight.name == "delta_out":
            order = self._value_head_order(weight, len(place.weight.inputs))
            if np.any(np.diff(order) != 1):
                whole = read_matrix(tensor, rows, place.weight.inputs)
                return _take_columns(whole, order[weight.inputs.start : weight.inputs.stop])
        columns = range(first + weight.inputs.start, first + weight.inputs.stop)
        return read_matrix(tensor, rows, columns)

    def _by_head(self, weight: WeightSpec, tensor: Tensor) -> Dense:
        size, rank = len(weight.head_order), len(weight.inputs)
        first, stop = weight.outputs.start // size, weight.outputs.stop // size
        height, width = (rank, size) if weight.name == "key_up" else (size, rank)
        rows = np.arange(first * height, stop * height)
        values = as_floats(read_matrix(tensor, rows, range(width)))
        if weight.name == "key_up":
            values = values.reshape(-1, rank, size).swapaxes(1, 2).reshape(-1, rank)
        return Dense(values)

    def _rows(self, weight: WeightSpec, place: Place, rows_per_expert: int) -> Rows:
        """The stored row of each of its outputs."""
        stored = weight.stored_outputs
        rows = in_head_order(weight, np.arange(stored.start, stored.stop))
        if weight.name in _BY_VALUE_HEAD:
            rows = self._value_head_order(weight, len(place.weight.outputs))[rows]
        if self._paired_rope and weight.name in ("query", "key"):
            mixer = self.spec.layers[weight.layer or 0].mixer
            assert isinstance(mixer, AttentionSpec)
            half, pair = divmod(within := rows % mixer.head_dim, mixer.head_dim // 2)
            rows = rows - within + 2 * pair + half
        [expert] = weight.experts or [0]
        return np.asarray(rows + place.first_row + expert * rows_per_expert)

    def _value_head_order(self, weight: WeightSpec, count: int) -> Rows:
        """The file has each key head's first value head, then each one's second, and so on."""
        mixer = self.spec.layers[weight.layer or 0].mixer
        assert isinstance(mixer, DeltaRuleSpec)
        stored = np.arange(count).reshape(-1, mixer.num_heads, count // mixer.num_value_heads)
        return stored.swapaxes(0, 1).reshape(-1)


def _take_columns(matrix: Dense | BlockQuantized, columns: Rows) -> Dense | BlockQuantized:
    """They come in runs, a head each. Blocks that are longer than a run are cut into shorter."""
    jumps = np.flatnonzero(np.diff(columns) != 1) + 1
    run = math.gcd(len(columns), columns[0], *jumps, *columns[jumps])
    if isinstance(matrix, Dense) or run % _MIN_BLOCK_SIZE:
        return Dense(as_floats(matrix)[:, columns])
    size = math.gcd(run, matrix.encoding.block_size)
    if size < matrix.encoding.block_size:
        matrix = _in_blocks_of(matrix, size)

    def take(values: NDArray[np.uint8], span: int, new_span: int) -> NDArray[np.uint8]:
        return values.take(columns[::new_span] // span, axis=1)

    scales, offsets = (
        tuple(Factor(take(*each, min(each.span, size)), min(each.span, size)) for each in factors)
        for factors in (matrix.scales, matrix.offsets)
    )
    blocks = take(matrix.blocks, size, size)
    return BlockQuantized(matrix.encoding, blocks, range(len(columns)), scales, offsets)


def _in_blocks_of(matrix: BlockQuantized, size: int) -> BlockQuantized:
    """The same codes in the same number of bits."""
    codes, encoding = matrix.codes().reshape(matrix.outputs, -1, size), matrix.encoding
    fields, parts, start = [], [], 0
    for width in (field.width for field in encoding.fields):
        low, each = codes & np.uint8((1 << width) - 1), 8 // width
        parts.append(sum(low[..., i::each] << np.uint8(i * width) for i in range(each)))
        fields.append(BitField(start, width))
        codes, start = codes >> np.uint8(width), start + size // each
    encoding = encoding._replace(
        name=f"{encoding.name}/{size}", block_size=size, block_bytes=start, fields=tuple(fields)
    )
    return replace(matrix, encoding=encoding, blocks=np.concatenate(parts, axis=2))
