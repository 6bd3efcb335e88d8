"""One step's work, as the scheduler hands it to every rank of an instance."""

import msgspec

from splitserve.spec.request import Sampling

# Stands for the token that the step before this one is still sampling for the same sequence.
PENDING_TOKEN = -1
# A sampler's answer for logits that are not numbers. It fails that request alone.
NO_TOKEN = -2


class Draw(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A token to sample."""

    sampling: Sampling
    position: int  # of the new token, counted from the start of the prompt
    prompt_length: int
    history: list[int]  # prompt and output so far; empty unless `sampling.needs_history`


class Chunk(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Consecutive tokens of one sequence. They attend to every earlier position in `blocks`."""

    sequence: int
    start: int  # position of the first token
    token_ids: list[int]
    blocks: list[int]  # position `p` lives in `blocks[p // block_size]`
    draw: Draw | None  # sample from the last token's logits


class StepPlan(msgspec.Struct, frozen=True, array_like=True):
    """Ranks do the three parts in this order, and the steps in the order given.

    A block that is swapped out is not written again until this step is done.
    """

    swap_out: list[tuple[int, int]]  # (block, slot)
    swap_in: list[tuple[int, int]]  # (slot, block)
    chunks: list[Chunk]
