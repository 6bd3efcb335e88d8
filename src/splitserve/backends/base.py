"""What a rank asks of a back end, and what it gives one to work with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from splitserve.models.ops import Ops
from splitserve.spec.geometry import Shard
from splitserve.spec.model import DType, ModelSpec
from splitserve.spec.plan import Chunk, Draw

Floats = NDArray[np.float32]

# Loads the weights through the given ops, and returns the forward pass.
ModelBuilder = Callable[[Ops[Any]], Callable[[], Any]]


class Collective(Protocol):
    """A tensor parallel group. Every rank makes the same calls in the same order."""

    def all_reduce(self, rows: Floats) -> None:
        """Replace the contiguous `rows` with the group's sum, bit for bit the same on each rank."""

    def gather(self, columns: Floats, whole: Floats | None) -> None:
        """Put each rank's `[rows, len(shard.vocab)]` side by side in the first rank's `whole`."""


@dataclass(frozen=True, kw_only=True)
class BackendSetup:
    model: ModelSpec
    shard: Shard
    dtype: DType
    block_size: int
    # Shaped as `PoolShape.dims`, page-aligned, and `2 * block_size * head_dim` elements a cell.
    # Slots that were never written may hold any bits, NaN included.
    kv: NDArray[np.uint8]
    max_model_len: int
    max_step_tokens: int
    max_step_chunks: int
    threads: int
    collective: Collective | None = None  # None when `shard.layout.tp` is 1


class Backend(Protocol):
    """Made as `Backend(setup, build_model)`, and then used by one thread at a time."""

    @property
    def name(self) -> str:
        """The `--backend` value, with any detail after a hyphen: `native-avx2`."""

    @property
    def kv_format(self) -> str:
        """Names the layout inside a cell. KV moves only between equal formats."""

    def forward(self, chunks: Sequence[Chunk], residual: Floats | None = None) -> Floats:
        """Run this rank's layers. `residual` is the previous stage's result.

        Before the last stage the result is the residual, `[tokens, hidden]`. On the rank that
        samples it is the logits, `[draws, vocab]`, and on its group's other ranks it is
        unspecified. It is valid until the next call.
        """

    def sample(self, logits: Floats, draws: Sequence[Draw]) -> list[int]:
        """Pick a token for each row. `logits` may be overwritten.

        1. The repetition penalty divides positive logits, and multiplies negative ones, of tokens
           in the prompt or the output. Presence and frequency penalties then count the output.
        2. At temperature 0 the answer is the first largest logit. Otherwise divide by it.
        3. A token stays if fewer than `top_k` tokens score higher, and then if the remaining tokens
           that score higher hold less than `top_p` of the remaining probability.
        4. The answer has the largest `score + gumbel(seed, position, token)`; see `noise.py`.

        So the token depends on nothing but the row and the draw, and back ends agree but for ties.
        A row with any NaN, or with nothing but minus infinity, gives `NO_TOKEN`.
        """
