"""Putting a layer's experts on a device, one matrix at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.host_arrays import copy_source
from splitserve.backends.cuda.kernels.fp8 import has_fp8
from splitserve.backends.cuda.kernels.grouped_matmul import ExpertMatrices
from splitserve.backends.cuda.packing import DeviceMatrix, pack_experts
from splitserve.models.layers.base import WeightSpec
from splitserve.models.weights import Dense, WeightArray, WeightFormat, Weights, can_stack


class _UnstackableError(Exception):
    """An expert's two matrices differ in format, or act-order has ordered their inputs apart."""


def load_experts(
    weights: Weights, parts: Sequence[WeightSpec], dtype: torch.dtype, device: Device
) -> list[ExpertMatrices]:
    """The `parts` of each expert, one under another: in one matrix if their formats allow it."""
    try:
        return [_stacked(weights, parts, dtype, device)]
    except _UnstackableError:
        return [_stacked(weights, [part], dtype, device) for part in parts]


def _stacked(
    weights: Weights, parts: Sequence[WeightSpec], dtype: torch.dtype, device: Device
) -> ExpertMatrices:
    held, biases, place = parts[0].experts, list[WeightArray](), device.place
    assert held is not None

    def read() -> Iterator[list[WeightFormat]]:
        for number in held:
            loaded = [weights.linear(part.expert(number)) for part in parts]
            if not can_stack(loaded):
                raise _UnstackableError
            biases.extend(each.bias.astype(np.float32) for each in loaded if each.bias is not None)
            yield [each.matrix for each in loaded]

    matrix: Tensor | DeviceMatrix
    if isinstance(weights.linear(parts[0].expert(held[0])).matrix, Dense):
        shape = len(held), len(parts), len(parts[0].outputs), len(parts[0].inputs)
        whole = torch.empty(shape, dtype=dtype, device=place)
        for expert, matrices in zip(whole, read(), strict=True):
            for target, each in zip(expert, matrices, strict=True):
                assert isinstance(each, Dense)
                _copy(target, each.values)
        matrix = whole.flatten(1, 2)
    else:
        matrix = pack_experts(read(), place, has_fp8=has_fp8(device, dtype))
    bias = torch.from_numpy(np.concatenate(biases)).view(len(held), -1) if biases else None
    return ExpertMatrices(matrix, None if bias is None else bias.to(place, dtype))


def _copy(target: Tensor, values: WeightArray) -> None:
    is_transposed = values.strides[1] > values.strides[0]  # which a GPU undoes far sooner
    target.copy_(copy_source(values, target.device, as_stored=is_transposed))
