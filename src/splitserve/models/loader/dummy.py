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
from splitserve.models.block_quantized import BlockQuantized, Factor
from splitserve.models.families.experts import one_by_one
from splitserve.models.loader.stores import Index, numpy_dtype
from splitserve.models.loader.tensors import Modules, expected_tensors, modules
from splitserve.models.quantization.encodings import BY_CODES
from splitserve.models.quantization.packed import input_groups
from splitserve.models.spec import ModelSpec, Quantization, Scheme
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
        self.tensors = expected_tensors(spec, dtype, found)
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
        uses = spec.block_quantization.uses if spec.block_quantization else ()
        schemes = {use.scheme.in_groups or use.scheme for use in uses} | {spec.quantization}
        self._noise = {each: _quantized_noise(each, length) for each in schemes if each}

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
        self, scheme: Quantization | Scheme, name: str, shape: tuple[int, int], index: Index
    ) -> GroupQuantized | BlockQuantized:
        """Part of a matrix of `shape` outputs and inputs, with no words to unpack."""
        scheme = scheme.in_groups or scheme if isinstance(scheme, Scheme) else scheme
        (outputs, inputs), (rows, columns) = shape, index
        starts, (codes, scales, others) = self._starts(name, outputs), self._noise[scheme]
        if isinstance(scheme, Scheme):
            encoding, span = BY_CODES[scheme.codes], scheme.span or inputs
            blocks = _windows(codes, starts, -(-inputs // encoding.block_size))[rows, :, None]
            factors = [Factor(_windows(scales, starts, -(-inputs // span))[rows], span)]
            if scheme.codes == "nvfp4":
                factors.insert(0, Factor(_windows(others, starts, 1)[rows], inputs))
            return BlockQuantized(encoding, blocks, range(inputs)[columns], tuple(factors))
        groups = input_groups(scheme, inputs, None)
        groups = (_generator(name).permutation(groups) if scheme.act_order else groups)[columns]
        used = slice(int(groups.min()), int(groups.max()) + 1)
        count = scheme.groups(inputs)
        return GroupQuantized(
            bits=scheme.bits,
            codes=_windows(codes, starts, inputs)[index],
            scales=_windows(scales, starts, count)[rows, used],
            zeros=_windows(others, starts, count)[rows, used],
            groups=groups - np.int32(used.start),
        )

    def _matrix(self, noise: NDArray[Any], name: str, rows: int, columns: int) -> NDArray[Any]:
        return _windows(noise, self._starts(name, rows), columns)

    def _starts(self, name: str, rows: int) -> range:
        random = _generator(name)
        stride = random.integers(_MIN_STRIDE, self._windows // rows)
        first = random.integers(self._windows - stride * rows)
        return range(first, first + stride * rows, stride)


def _quantized_noise(scheme: Quantization | Scheme, length: int) -> tuple[NDArray[Any], ...]:
    """Codes, scales, and either zero points or what multiplies NVFP4's scales."""
    random = np.random.default_rng(1)
    gains = random.uniform(0.8, 1.2, length)
    if isinstance(scheme, Quantization):
        # Uniform codes, with the zero points on either side of their mean.
        count = 1 << scheme.bits
        scales = (_SPREAD * 12**0.5 / count * gains).astype(np.float16).astype(np.float32)
        zeros = count // 2 - random.integers(2, size=length, dtype=np.int16)
        return random.integers(count, size=length, dtype=np.uint8), scales, zeros
    # Normal noise, rounded to the nearest level. The scale is a power of two, as MXFP4's must be.
    levels = np.array(BY_CODES[scheme.codes].levels)
    order = np.argsort(levels)[: np.isfinite(levels).sum()].astype(np.uint8)
    scale = 2 ** np.round(np.log2(_SPREAD * 3.5 / levels[order[-1]]))
    bounds = (levels[order[1:]] + levels[order[:-1]]) / 2
    low, high = order[np.searchsorted(bounds, random.normal(0, _SPREAD / scale, (2, length)))]
    codes = low if scheme.bits == 8 else low | high << np.uint8(4)
    if scheme.codes == "nvfp4":
        return codes, gains.astype(numpy_dtype("float8_e4m3fn")), np.full(length, scale, np.float32)
    dtype = "bfloat16" if scheme.span and scheme.height == 1 else "float32"
    gains = np.ones(length) if scheme.codes == "mxfp4" else gains
    return codes, (scale * gains).astype(numpy_dtype(dtype)), gains[:0]


def _windows(noise: NDArray[Any], starts: range, columns: int) -> NDArray[Any]:
    size = noise.itemsize
    strides = starts.step * size, size
    return np.ndarray((len(starts), columns), noise.dtype, noise, starts.start * size, strides)


def _generator(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))
