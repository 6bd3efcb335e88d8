"""Putting a layer's experts on a device, one matrix at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from splitserve.backends.cuda.host_arrays import copy_source
from splitserve.backends.cuda.kernels.grouped_matmul import ExpertMatrices
from splitserve.backends.cuda.packing import DeviceMatrix, pack_experts
from splitserve.models.layers.base import WeightSpec
from splitserve.models.weights import Dense, GroupQuantized, WeightArray, Weights, can_stack


class _UnstackableError(Exception):
    """Act-order has put the inputs of an expert's two matrices in different orders."""


def load_experts(
    weights: Weights, parts: Sequence[WeightSpec], dtype: torch.dtype, place: torch.device
) -> list[ExpertMatrices]:
    """The `parts` of each expert, one under another: in one matrix if their formats allow it."""
    try:
        return [_stacked(weights, parts, dtype, place)]
    except _UnstackableError:
        return [_stacked(weights, [part], dtype, place) for part in parts]


def _stacked(
    weights: Weights, parts: Sequence[WeightSpec], dtype: torch.dtype, place: torch.device
) -> ExpertMatrices:
    held, biases = parts[0].experts, list[WeightArray]()
    assert held is not None

    def read() -> Iterator[list[Dense | GroupQuantized]]:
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
        matrix = pack_experts(map(_quantised, read()), place)
    bias = torch.from_numpy(np.concatenate(biases)).view(len(held), -1) if biases else None
    return ExpertMatrices(matrix, None if bias is None else bias.to(place, dtype))


def _copy(target: Tensor, values: WeightArray) -> None:
    is_transposed = values.strides[1] > values.strides[0]  # which a GPU undoes far sooner
    target.copy_(copy_source(values, target.device, as_stored=is_transposed))


def _quantised(matrices: list[Dense | GroupQuantized]) -> list[GroupQuantized]:
    quantised = [each for each in matrices if isinstance(each, GroupQuantized)]
    assert len(quantised) == len(matrices)
    return quantised
