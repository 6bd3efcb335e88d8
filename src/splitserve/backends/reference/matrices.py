"""Weights as the reference back end keeps them, and matmuls with them."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from splitserve.models.weights import GroupQuantized, WeightArray

# A quantised matrix is dequantised this many weights at a time, so that it never exists whole.
_DEQUANTIZED_AT_ONCE = 1 << 20


def to_tensor(weight: WeightArray, dtype: torch.dtype) -> Tensor:
    # By way of float32, which holds every stored type exactly: torch can't take numpy's bfloat16.
    return torch.from_numpy(np.array(weight, dtype=np.float32, order="C")).to(dtype)


class QuantizedMatmul:
    """With 4 bits, a byte holds an input of the first half and, above it, one of the second."""

    def __init__(self, weight: GroupQuantized) -> None:
        self._bits = weight.bits
        codes = torch.tensor(weight.codes)
        if weight.bits == 4:
            low, high = functional.pad(codes, (0, codes.shape[1] % 2)).tensor_split(2, dim=1)
            codes = low | (high << 4)
        self._codes = codes
        self._scales, self._zeros = torch.tensor(weight.scales), torch.tensor(weight.zeros)
        self._groups = torch.tensor(weight.groups)

    def __call__(self, x: Tensor) -> Tensor:
        count = max(1, _DEQUANTIZED_AT_ONCE // len(self._groups))
        slices = (slice(first, first + count) for first in range(0, len(self._codes), count))
        return torch.cat(
            [functional.linear(x, self._dequantized(s).to(x.dtype)) for s in slices], 1
        )

    def _dequantized(self, outputs: slice) -> Tensor:
        codes, groups = self._codes[outputs], self._groups
        if self._bits == 4:
            codes = torch.cat([codes & 15, codes >> 4], dim=1)[:, : len(groups)]
        return (codes - self._zeros[outputs][:, groups]) * self._scales[outputs][:, groups]
