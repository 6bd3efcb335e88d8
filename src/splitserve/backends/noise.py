"""Sampling noise as a pure function of (seed, position, token).

No generator state exists, so none has to cross a hand-off or survive a crash. Kernels repeat
`gumbel` in their own language; this is the definition that they are tested against.
"""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

_MASK_64 = (1 << 64) - 1

_Bits = TypeVar("_Bits", int, NDArray[Any])  # an array is of uint64


def noise_key(seed: _Bits, position: _Bits) -> _Bits:
    """64 well-mixed bits for each row of logits."""
    key: _Bits = _mix_64((_mix_64(seed) + position) & _MASK_64)
    return key


def gumbel(key: int, vocab_size: int) -> NDArray[np.float32]:
    """Standard Gumbel noise for each token id."""
    tokens = np.arange(vocab_size, dtype=np.uint32)
    bits = _mix_32(_mix_32(tokens ^ np.uint32(key & 0xFFFFFFFF)) + np.uint32(key >> 32))
    # Winners have the smallest `uniform`, where floats are densest, so rare tokens keep their odds.
    uniform = ((bits >> np.uint32(1)).astype(np.float64) + 0.5) * 2.0**-31
    noise: NDArray[np.float32] = (-np.log(-np.log1p(-uniform))).astype(np.float32)
    return noise


def _mix_64(x: _Bits) -> _Bits:
    """SplitMix64's output function."""
    x = (x + 0x9E3779B97F4A7C15) & _MASK_64
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK_64
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK_64
    mixed: _Bits = x ^ (x >> 31)
    return mixed


def _mix_32(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return x ^ (x >> np.uint32(16))
