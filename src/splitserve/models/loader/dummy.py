"""Random weights that are the same whichever rank reads whichever part."""

import zlib

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from splitserve.config.model import DType
from splitserve.models.loader.stores import Index, numpy_dtype
from splitserve.models.loader.tensors import expected_tensors
from splitserve.models.quantization.packed import input_groups
from splitserve.models.spec import ModelSpec, Quantization
from splitserve.models.weights import WeightArray

_SPREAD = 0.02
_MIN_WINDOWS = 1 << 18


class DummyStore:
    """Each row is a window on one run of noise, so a large model fills at the speed of a copy."""

    def __init__(self, spec: ModelSpec, dtype: DType) -> None:
        self.tensors = expected_tensors(spec, dtype)
        self._scheme = spec.quantization
        longest = max(max(info.shape) for info in self.tensors.values())
        self._windows = max(longest, _MIN_WINDOWS)
        random, length = np.random.default_rng(0), self._windows + longest
        self._floats: WeightArray = random.normal(0, _SPREAD, length).astype(numpy_dtype(dtype))
        self._packed = _packed_noise(self._scheme, random, length) if self._scheme else {}

    def read(self, name: str, index: Index) -> WeightArray:
        shape, part = self.tensors[name].shape, name.rpartition(".")[2]
        random = np.random.default_rng(zlib.crc32(name.encode()))
        if self._scheme and part == "g_idx":
            groups = input_groups(self._scheme, shape[0], None)
            return (random.permutation(groups) if self._scheme.act_order else groups)[index[0]]
        noise = self._packed.get(part, self._floats)
        starts = random.choice(self._windows, shape[0], replace=False)[index[0]]
        if len(shape) == 2:
            return np.asarray(sliding_window_view(noise, shape[1])[starts, index[1]])
        centre = 1 if part == "weight" else 0  # a norm's scale, or a bias
        return np.asarray(noise[starts] + centre, noise.dtype)


def _packed_noise(
    scheme: Quantization, random: np.random.Generator, length: int
) -> dict[str, WeightArray]:
    """Uniform codes, with the zero points on either side of their mean."""
    levels, shifts = 1 << scheme.bits, np.arange(0, 32, scheme.bits)
    zeros = levels // 2 - scheme.zero_offset - random.integers(2, size=(length, len(shifts)))
    scale = _SPREAD * 12**0.5 / levels
    return {
        "qweight": random.integers(1 << 32, size=length).astype(np.int32),
        "qzeros": (zeros << shifts).sum(axis=1).astype(np.int32),
        "scales": (scale * random.uniform(0.8, 1.2, length)).astype(np.float16),
    }
