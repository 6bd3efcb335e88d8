"""Random weights that are the same whichever rank reads whichever part."""

import zlib
from collections.abc import Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from splitserve.models.ops import Weight
from splitserve.models.stores import FLOATS, Index, TensorInfo
from splitserve.spec.model import DType

_SPREAD = 0.02
_MIN_WINDOWS = 1 << 18


class DummyStore:
    """Each row is a window on one run of noise, so a large model fills at the speed of a copy."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], dtype: DType) -> None:
        self.tensors = {name: TensorInfo(shape, dtype) for name, shape in shapes.items()}
        longest = max(max(shape) for shape in shapes.values())
        self._windows = max(longest, _MIN_WINDOWS)
        noise = np.random.default_rng(0).normal(0, _SPREAD, self._windows + longest)
        self._noise: Weight = noise.astype(FLOATS[dtype])

    def read(self, name: str, index: Index) -> Weight:
        shape = self.tensors[name].shape
        random = np.random.default_rng(zlib.crc32(name.encode()))
        starts = random.choice(self._windows, shape[0], replace=False)[index[0]]
        if len(shape) == 2:
            return np.asarray(sliding_window_view(self._noise, shape[1])[starts, index[1]])
        centre = 1 if name.endswith(".weight") else 0  # a norm's scale, or a bias
        return np.asarray(self._noise[starts] + centre, self._noise.dtype)
