"""Weights as they reach a back end: cut to the rank's shard, in one of a few formats.

Arrays come in any float type, and perhaps not contiguous. They may be views of a mapped file, so
keep no reference to them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from splitserve.models.block_quantized import BlockQuantized
from splitserve.models.layers.base import WeightSpec
from splitserve.models.spec import ModelSpec

WeightArray = NDArray[Any]  # float32, float16 or ml_dtypes.bfloat16


@dataclass(frozen=True)
class Dense:
    values: WeightArray  # [outputs, inputs]


@dataclass(frozen=True)
class GroupQuantized:
    """The matrix `(codes - zeros[:, groups]) * scales[:, groups]`: AWQ, GPTQ or int8.

    A code takes a byte only on its way to the back end, which packs it into `bits` again.
    """

    bits: Literal[4, 8]
    codes: NDArray[np.uint8]  # [outputs, inputs]
    scales: NDArray[np.float32]  # [outputs, groups]
    zeros: NDArray[np.int16]  # [outputs, groups], from 0 to `2 ** bits` inclusive
    # [inputs]. Act-order scatters a group, and a shard may hold any part of one, or none of it.
    groups: NDArray[np.int32]

    def dequantized(self) -> Dense:
        return Dense((self.codes - self.zeros[:, self.groups]) * self.scales[:, self.groups])


# Back ends match on the class. Two matrices of one layer may differ in it.
WeightFormat = Dense | GroupQuantized | BlockQuantized


class LinearWeights(NamedTuple):
    matrix: WeightFormat
    bias: WeightArray | None = None


def can_stack(parts: Sequence[LinearWeights]) -> bool:
    """Whether one matmul can take them all, one under another."""
    first, *others = (part.matrix for part in parts)
    if isinstance(first, Dense):
        return all(isinstance(other, Dense) for other in others)
    if isinstance(first, BlockQuantized):
        return all(isinstance(each, BlockQuantized) and each.form == first.form for each in others)
    return all(
        isinstance(other, GroupQuantized)
        and other.bits == first.bits
        and np.array_equal(other.groups, first.groups)
        for other in others
    )


def in_head_order(weight: WeightSpec, stored: NDArray[Any]) -> NDArray[Any]:
    """For those that implement `Weights`: the outputs, from a row for each stored output."""
    if not weight.head_order:
        return stored
    heads = stored.reshape(-1, weight.head_stride or len(weight.head_order), *stored.shape[1:])
    return heads[:, weight.head_order].reshape(-1, *stored.shape[1:])


class Weights(Protocol):
    @property
    def spec(self) -> ModelSpec:
        """The model that they are for. A pickle may turn out to have a head of its own."""

    def linear(self, weight: WeightSpec) -> LinearWeights:
        """One matrix, so of experts ask for `weight.expert(number)`. A "dense" one is `Dense`.

        It reads a table too, which may be `BlockQuantized`. One weight has the same format in
        all of a layer's experts, but their gate, up and down may differ.
        """

    def floats(self, weight: WeightSpec) -> WeightArray:
        """A table's rows, a convolution's `[channels, taps]`, or a vector."""

    def bias(self, weight: WeightSpec) -> WeightArray | None: ...


# A back end drops the result once it has loaded, since it may hold a file open.
WeightLoader = Callable[[], Weights]
