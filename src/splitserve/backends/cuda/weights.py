"""Putting weights on a device, and the products that they take part in."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernels.matmul import PackedMatmul, warm_up_counts
from splitserve.backends.cuda.packing import can_share_a_product, pack
from splitserve.models.ops import Linear, Quantized, Weight

Product = Callable[[Tensor], Tensor]


class DeviceWeights:
    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._packed: list[tuple[PackedMatmul, int]] = []

    def load(self, dtype: torch.dtype, *parts: Weight) -> Tensor:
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

    def optional(self, dtype: torch.dtype, weight: Weight | None) -> Tensor | None:
        return None if weight is None else self.load(dtype, weight)

    def product(self, parts: Sequence[Linear], most_rows: int) -> Product:
        """Their outputs side by side. Neighbours that are stored alike share one product."""
        runs = [[parts[0]]]
        for part in parts[1:]:
            if _are_alike(runs[-1][0].weight, part.weight):
                runs[-1].append(part)
            else:
                runs.append([part])
        products = [self._shared_product(run, most_rows) for run in runs]
        if len(products) == 1:
            return products[0]
        return lambda x: torch.cat([product(x) for product in products], dim=1)

    def rehearse(self) -> None:
        """A packed product's kernels depend on its rows, so a few steps would not reach all."""
        for product, most_rows in self._packed:
            for count in warm_up_counts(most_rows):
                shape = count, product.inputs
                product(torch.zeros(shape, dtype=self._dtype, device=self._device.place))

    def _shared_product(self, parts: list[Linear], most_rows: int) -> Product:
        bias = None
        if any(part.bias is not None for part in parts):
            biases = (np.zeros(p.weight.shape[0]) if p.bias is None else p.bias for p in parts)
            bias = self.load(self._dtype, *biases)
        if quantized := [p.weight for p in parts if isinstance(p.weight, Quantized)]:
            product = PackedMatmul(self._device, pack(quantized, self._device.place), bias)
            self._packed.append((product, most_rows))
            return product
        floats = [p.weight for p in parts if not isinstance(p.weight, Quantized)]
        weight = self.load(self._dtype, *floats)
        return lambda x: functional.linear(x, weight, bias)


def _are_alike(one: Weight | Quantized, other: Weight | Quantized) -> bool:
    if isinstance(one, Quantized) and isinstance(other, Quantized):
        return can_share_a_product(one, other)
    return not isinstance(one, Quantized) and not isinstance(other, Quantized)
