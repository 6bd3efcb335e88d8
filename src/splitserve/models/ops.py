"""The operations that a back end supplies and that the decoder is written in.

Each method takes weights, keeps them in whatever form suits the back end, and returns a function
of activations. `T` is the back end's activation: a tensor, or a handle in a recorded program.
Activations have one row for each token of the step; positions and block tables are the back end's
to know. Weights arrive already cut to the rank's shard, in any float type, and perhaps not
contiguous. They may be views of a mapped file, so keep no reference to them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
Weight = NDArray[Any]  # float32, float16 or ml_dtypes.bfloat16


@dataclass(frozen=True)
class Quantized:
    """The matrix `(codes - zeros[:, groups]) * scales[:, groups]`, whatever format it came in.

    A code takes a byte only on its way to the back end, which packs it into `bits` again.
    """

    bits: Literal[4, 8]
    codes: NDArray[np.uint8]  # [outputs, inputs]
    scales: NDArray[np.float32]  # [outputs, groups]
    zeros: NDArray[np.int16]  # [outputs, groups], from 0 to `2 ** bits` inclusive
    # [inputs]. Act-order scatters a group, and a shard may hold any part of one, or none of it.
    groups: NDArray[np.int32]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape


@dataclass(frozen=True)
class Linear:
    weight: Weight | Quantized  # [outputs, inputs]; those given to one op need not be alike
    bias: Weight | None = None


@dataclass(frozen=True)
class Norm:
    weight: Weight
    bias: Weight | None = None


@dataclass(frozen=True)
class HeadNorms:
    """RMS norms over each head of the queries and keys, before they are rotated."""

    query: Weight  # [head_dim]
    key: Weight


class Ops(Protocol[T]):
    def embedding(
        self, tokens: Weight, positions: Weight | None, projection: Linear | None = None
    ) -> Callable[[], T]:
        """The step's first residual. `tokens` holds the rows of `shard.vocab`.

        `projection` has no bias, and widens a token's row before its position's is added.
        """

    def stage_input(self) -> Callable[[], T]:
        """The residual that the previous pipeline stage produced."""

    def norm(self, norm: Norm | None) -> Callable[[T], T]:
        """From a residual to a matrix's input, by the model's kind of normalisation or by none."""

    def residual_norm(self, norm: Norm) -> Callable[[T], T]:
        """The same normalisation, from a residual to the residual that replaces it."""

    def projection(self, whole: Linear) -> Callable[[T], T]:
        """From a matrix's input to a residual of any width. Every rank computes all of it."""

    def attention(
        self,
        layer: int,
        query: Linear,
        key: Linear,
        value: Linear,
        head_norms: HeadNorms | None = None,
        window: int | None = None,
    ) -> Callable[[T], T]:
        """Project, rotate, store K and V, and attend causally. `layer` counts within the shard.

        With a `window`, a token sees that many positions, its own among them.
        Query head `h` of `shard.heads` reads KV head `h // group_size`, in the model's indices,
        so the groups at a shard's edges may be partial.
        """

    def activated(self, up: Linear, gate: Linear | None) -> Callable[[T], T]:
        """`activation(gate(x)) * up(x)`, or `activation(up(x))` with no gate."""

    def residual(self, projection: Linear) -> Callable[[T, T], T]:
        """`(residual, x) -> residual + projection(x)`, summed over the tensor parallel group.

        Only the group's first rank is given the bias.
        """

    def sampled_rows(self) -> Callable[[T], T]:
        """The last row of each chunk that draws a token."""

    def logits(self, head: Weight | Quantized | None) -> Callable[[T], T]:
        """Scores for the whole vocabulary, gathered on the group's first rank.

        `head` holds the rows of `shard.vocab`. None means the table given to `embedding`.
        """
