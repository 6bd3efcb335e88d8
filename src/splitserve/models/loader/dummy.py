"""Random weights that are the same whichever rank reads whichever part.

A matrix's rows are evenly spaced windows on one short run of noise. So the matrix is a strided view
that takes no memory, and a GPU can make it from a copy of the run.

With weights of one size throughout, attention soon makes all of a prompt's tokens alike, and they
all choose the same experts. So in a model with experts, a token's own embedding outweighs the rest.
"""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitserve.config.model import DType
from splitserve.models.families.experts import one_by_one
from splitserve.models.loader.stores import Index, numpy_dtype
from splitserve.models.loader.tensors import Modules, expected_tensors, modules
from splitserve.models.quantization.packed import input_groups
from splitserve.models.spec import ModelSpec, Quantization
from splitserve.models.weights import GroupQuantized, WeightArray

_SPREAD = 0.02
_MIN_WINDOWS = 1 << 18
_MIN_STRIDE = 2  # at 1, a matrix's columns would be windows too, and match another's rows
# With experts:
_EMBEDDING_SPREAD = 1.25
_VECTOR_GAINS = {"attention_norm": 1 / 32, "attention_out_norm": 1 / 32, "correction_bias": 0.0}


def dummy_modules(spec: ModelSpec) -> Modules:
    """Each expert has matrices of its own, however the family stores them."""
    return modules(spec, one_by_one("mlp", "gate", "up", "down", correction_bias="correction"))


class DummyStore:
    def __init__(self, spec: ModelSpec, dtype: DType) -> None:
        found = dummy_modules(spec)
        self.tensors = expected_tensors(spec, dtype, lambda _: False, found)
        longest = max(max(info.shape) for info in self.tensors.values())
        self._windows = max(2 * _MIN_STRIDE * longest, _MIN_WINDOWS)
        random, length = np.random.default_rng(0), self._windows + longest
        self._floats: WeightArray = random.normal(0, _SPREAD, length).astype(numpy_dtype(dtype))
        self._own_noise: dict[str, WeightArray] = {}
        self._gains: dict[str, float] = {}
        self._offsets = {each.values: each.weight.offset for each in found.values()}
        if spec.experts:
            gain = _EMBEDDING_SPREAD / _SPREAD / spec.embedding.scale
            larger = (self._floats.astype(np.float32) * gain).astype(self._floats.dtype)
            self._own_noise = {found["tokens", None].values: larger}
            self._gains = {each.values: _VECTOR_GAINS.get(n, 1) for (n, _), each in found.items()}
        if spec.quantization:
            # Uniform codes, with the zero points on either side of their mean.
            levels = 1 << spec.quantization.bits
            scales = _SPREAD * 12**0.5 / levels * random.uniform(0.8, 1.2, length)
            self._codes = random.integers(levels, size=length, dtype=np.uint8)
            self._zeros = levels // 2 - random.integers(2, size=length, dtype=np.int16)
            self._scales = scales.astype(np.float16).astype(np.float32)

    def read(self, name: str, index: Index) -> WeightArray:
        shape = self.tensors[name].shape
        if len(shape) == 2:
            return self._matrix(self._own_noise.get(name, self._floats), name, *shape)[index]
        if len(shape) == 3:  # a convolution
            return self._matrix(self._floats, name, shape[0], shape[2])[:, None][index]
        centre = 1 if name.endswith((".weight", "scale", "scalar")) else 0  # a scale, or a bias
        values = self._matrix(self._floats, name, shape[0], 1)[index[0], 0]
        values = (values + centre) * self._gains.get(name, 1) - self._offsets.get(name, 0)
        return np.asarray(values, self._floats.dtype)

    def quantized(
        self, scheme: Quantization, name: str, shape: tuple[int, int], index: Index
    ) -> GroupQuantized:
        """Part of a matrix of `shape` outputs and inputs, with no words to unpack."""
        (outputs, inputs), (rows, columns) = shape, index
        groups = input_groups(scheme, inputs, None)
        groups = (_generator(name).permutation(groups) if scheme.act_order else groups)[columns]
        used = slice(int(groups.min()), int(groups.max()) + 1)
        starts, count = self._starts(name, outputs), scheme.groups(inputs)
        return GroupQuantized(
            bits=scheme.bits,
            codes=_windows(self._codes, starts, inputs)[index],
            scales=_windows(self._scales, starts, count)[rows, used],
            zeros=_windows(self._zeros, starts, count)[rows, used],
            groups=groups - np.int32(used.start),
        )

    def _matrix(self, noise: NDArray[Any], name: str, rows: int, columns: int) -> NDArray[Any]:
        return _windows(noise, self._starts(name, rows), columns)

    def _starts(self, name: str, rows: int) -> range:
        random = _generator(name)
        stride = random.integers(_MIN_STRIDE, self._windows // rows)
        first = random.integers(self._windows - stride * rows)
        return range(first, first + stride * rows, stride)


def _windows(noise: NDArray[Any], starts: range, columns: int) -> NDArray[Any]:
    size = noise.itemsize
    strides = starts.step * size, size
    return np.ndarray((len(starts), columns), noise.dtype, noise, starts.start * size, strides)


def _generator(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))
