"""Random weights in the types that a GGUF file's header gives, so they run as fast as its own."""

import zlib
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from splitserve.models.block_quantized import BlockQuantized, Factor
from splitserve.models.layers.base import WeightSpec
from splitserve.models.loader.gguf.store import FLOAT_TYPES, blocks_matrix, read_parts
from splitserve.models.loader.gguf.tensors import place_weights
from splitserve.models.spec import ModelSource
from splitserve.models.weights import LinearWeights, Weights

_STRIDE = 4  # bytes from one row's window on the noise to the next row's
_STARTS = 1 << 18


class DummyGGUFWeights:
    """Implements `Weights`. `plain` gives all that is in floats, and the size of the rest."""

    def __init__(self, source: ModelSource, plain: Weights) -> None:
        assert source.gguf_file is not None
        self._tensors = read_parts(Path(source.folder, source.gguf_file)).tensors
        self.spec, self._places = source.spec, place_weights(source.spec, self._tensors)
        self._plain, self.floats, self.bias = plain, plain.floats, plain.bias

    def linear(self, weight: WeightSpec) -> LinearWeights:
        place = self._places[weight.name, weight.layer]
        tensor, whole = self._tensors[place.values], place.weight
        if weight.kind == "dense" or tensor.type in FLOAT_TYPES:
            return self._plain.linear(weight)
        seed = zlib.crc32(f"{weight.name} {weight.layer} {weight.experts}".encode())
        start = seed % _STARTS * _STRIDE
        rows = sliding_window_view(self._noise[start:], tensor.row_bytes, writeable=True)
        rows = rows[::_STRIDE][weight.outputs.start : weight.outputs.stop]
        first_row = whole._replace(outputs=range(1), head_order=(), head_stride=0)
        like = self._plain.floats(first_row._replace(experts=weight.experts))
        matrix = blocks_matrix(tensor.type, rows, weight.inputs)
        typical = blocks_matrix(tensor.type, self._noise[None], range(_STARTS))
        spread = float(like.astype(np.float32).std())
        return LinearWeights(_scaled(matrix, typical, spread), self.bias(weight))

    @cached_property
    def _noise(self) -> NDArray[np.uint8]:
        outputs = max(len(place.weight.outputs) for place in self._places.values())
        row_bytes = max(tensor.row_bytes for tensor in self._tensors.values())
        size = (_STARTS + outputs) * _STRIDE + row_bytes
        return np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)


def _scaled(matrix: BlockQuantized, typical: BlockQuantized, spread: float) -> BlockQuantized:
    """Random bytes make wild floats, so constants replace those, for a mean of zero."""
    values = _with_constants(replace(typical, offsets=()), 1.0, 0.0).floats()
    scale = spread / float(values.std())
    multiple = np.prod([each.values.mean() for each in typical.offsets[1:]])
    return _with_constants(matrix, scale, float(-scale * values.mean() / multiple))


def _with_constants(matrix: BlockQuantized, scale: float, offset: float) -> BlockQuantized:
    scales, offsets = (
        (*(Factor(np.full_like(each.values, value), each.span) for each in own[:1]), *own[1:])
        for own, value in ((matrix.scales, scale), (matrix.offsets, offset))
    )
    return replace(matrix, scales=scales, offsets=offsets)
