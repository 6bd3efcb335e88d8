"""The operations that a back end supplies and that the decoder is written in.

Each method takes weights, keeps them in whatever form suits the back end, and returns a function
of activations. `T` is the back end's activation: a tensor, or a handle in a recorded program.
Activations have one row for each token of the step; positions and block tables are the back end's
to know. Weights arrive already cut to the rank's shard, in any float type, and perhaps not
contiguous. They may be views of a mapped file, so keep no reference to them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from numpy.typing import NDArray

T = TypeVar("T")
Weight = NDArray[Any]  # float32, float16 or ml_dtypes.bfloat16


@dataclass(frozen=True)
class Linear:
    weight: Weight  # [outputs, inputs]
    bias: Weight | None = None


@dataclass(frozen=True)
class Norm:
    weight: Weight
    bias: Weight | None = None


class Ops(Protocol[T]):
    def embedding(self, tokens: Weight, positions: Weight | None) -> Callable[[], T]:
        """The step's first residual. `tokens` holds the rows of `shard.vocab`."""

    def stage_input(self) -> Callable[[], T]:
        """The residual that the previous pipeline stage produced."""

    def norm(self, norm: Norm) -> Callable[[T], T]:
        """The model's kind of normalisation."""

    def attention(self, layer: int, query: Linear, key: Linear, value: Linear) -> Callable[[T], T]:
        """Project, rotate, store K and V, and attend causally. `layer` counts within the shard.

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

    def logits(self, head: Weight | None) -> Callable[[T], T]:
        """Scores for the whole vocabulary, gathered on the group's first rank.

        `head` holds the rows of `shard.vocab`. None means the table given to `embedding`.
        """
