"""Weights as the reference back end keeps them, and matmuls with them."""

from operator import itemgetter

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from splitserve.models.block_quantized import BlockQuantized
from splitserve.models.weights import Dense, GroupQuantized, WeightArray, WeightFormat

# A quantised matrix is dequantised this many weights at a time, so that it never exists whole.
_DEQUANTIZED_AT_ONCE = 1 << 20


def to_tensor(weight: WeightArray, dtype: torch.dtype) -> Tensor:
    # By way of float32, which holds every stored type exactly: torch can't take numpy's bfloat16.
    return torch.from_numpy(np.array(weight, dtype=np.float32, order="C")).to(dtype)


class Matrix:
    """A matrix or a table, which stays as small as it came."""

    def __init__(self, weight: WeightFormat, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._held: Tensor | _GroupCodes | BlockQuantized
        match weight:
            case Dense(values):
                self._held = to_tensor(values, dtype)
                self.outputs, self.inputs = values.shape
            case GroupQuantized():
                self._held = _GroupCodes(weight)
                self.outputs, self.inputs = weight.codes.shape
            case BlockQuantized():
                self._held = weight.trimmed().map_rows(np.copy)
                self.outputs, self.inputs = weight.outputs, len(weight.inputs)

    def rows(self, index: slice | Tensor) -> Tensor:
        if not isinstance(self._held, BlockQuantized):
            return self._held[index].to(self._dtype)
        select = itemgetter(index.numpy() if isinstance(index, Tensor) else index)
        return torch.from_numpy(self._held.map_rows(select).floats()).to(self._dtype)

    def multiply(self, x: Tensor) -> Tensor:
        x = x.to(self._dtype)
        if isinstance(self._held, Tensor):
            return functional.linear(x, self._held).float()
        count = max(1, _DEQUANTIZED_AT_ONCE // self.inputs)
        slices = (slice(first, first + count) for first in range(0, self.outputs, count))
        return torch.cat([functional.linear(x, self.rows(each)) for each in slices], 1).float()


class _GroupCodes:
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

    def __getitem__(self, outputs: slice | Tensor) -> Tensor:
        codes, groups = self._codes[outputs], self._groups
        if self._bits == 4:
            codes = torch.cat([codes & 15, codes >> 4], dim=1)[:, : len(groups)]
        return (codes - self._zeros[outputs][:, groups]) * self._scales[outputs][:, groups]
