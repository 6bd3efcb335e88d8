"""Putting weights on a device, and the matmuls that they take part in."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernels.dense import dense_matmul
from splitserve.backends.cuda.kernels.matmul import PackedMatmul, warm_up_counts
from splitserve.backends.cuda.packing import pack
from splitserve.models.weights import Dense, GroupQuantized, LinearWeights, WeightArray, can_stack

Matmul = Callable[[Tensor], Tensor]


class DeviceWeights:
    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._packed: list[tuple[PackedMatmul, int]] = []

    def load(self, dtype: torch.dtype, *parts: WeightArray) -> Tensor:
        """One under another. They go straight to their places, so the device holds no spare."""
        sizes = [len(part) for part in parts]
        shape = (sum(sizes), *parts[0].shape[1:])
        whole = torch.empty(shape, dtype=dtype, device=self._device.place)
        for place, part in zip(whole.split(sizes), parts, strict=True):  # type: ignore[no-untyped-call]
            copy = np.array(part, order="C")  # torch takes no read-only array
            if copy.dtype.name == "bfloat16":  # nor numpy's bfloat16
                place.copy_(torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16))
            else:
                place.copy_(torch.from_numpy(copy))
        return whole

    def matmul(self, parts: Sequence[LinearWeights], max_rows: int) -> Matmul:
        """Their outputs side by side: in one matmul if their formats allow it."""
        if not can_stack(parts):
            matmuls = [self.matmul([part], max_rows) for part in parts]
            return lambda x: torch.cat([matmul(x) for matmul in matmuls], dim=1)
        biases = [part.bias for part in parts if part.bias is not None]
        assert len(biases) in (0, len(parts))
        bias = self.load(self._dtype, *biases) if biases else None
        match parts[0].matrix:
            case Dense():
                values = (p.matrix.values for p in parts if isinstance(p.matrix, Dense))
                weight = self.load(self._dtype, *values)
                return partial(dense_matmul, self._device, weight, bias)
            case GroupQuantized():
                matrices = [p.matrix for p in parts if isinstance(p.matrix, GroupQuantized)]
                matmul = PackedMatmul(self._device, pack(matrices, self._device.place), bias)
                self._packed.append((matmul, max_rows))
                return matmul

    def warm_up(self) -> None:
        """A packed matmul's kernels depend on its rows, so a few steps would not compile all."""
        for matmul, max_rows in self._packed:
            for count in warm_up_counts(max_rows):
                shape = count, matmul.inputs
                matmul(torch.zeros(shape, dtype=self._dtype, device=self._device.place))
