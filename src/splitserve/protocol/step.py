"""One step's work, as the scheduler hands it to every rank of an instance."""

import msgspec

from splitserve.protocol.request import Grammar, Sampling, TokenLogprobs

# Stands for the token that the step before this one is still sampling for the same sequence.
PENDING_TOKEN = -1
# A sampler's answer for logits that are not numbers. It fails that request alone.
NO_TOKEN = -2

# A draw's answer: a token, with its score if that was asked for, or why its request has failed.
Pick = int | TokenLogprobs | str


class SamplingMetadata(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A token to sample."""

    sampling: Sampling
    position: int  # of the new token, counted from the start of the prompt
    prompt_length: int
    history: list[int]  # prompt and output so far; empty unless `sampling.needs_history`
    banned: tuple[int, ...] = ()
    logprobs: int | None = None  # score the token, beside this many of the likeliest
    given: int | None = None  # the answer, for a token of the prompt that only needs its score
    output: list[int] | None = None  # so far; only for a sequence that has a grammar
    allowed: bytes | None = None  # from the grammar: a bit a token, the lowest bit first


class Chunk(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Consecutive tokens of one sequence. They attend to every earlier position in `blocks`.

    That includes the positions of an earlier chunk in the same step.
    """

    sequence: int
    start: int  # position of the first token
    token_ids: list[int]
    blocks: list[int]  # position `p` lives in `blocks[p // block_size]`
    draw: SamplingMetadata | None  # sample from the last token's logits


class StepPlan(msgspec.Struct, frozen=True, array_like=True):
    """Ranks do the three parts in this order, and the steps in the order given.

    A block that is swapped out is not written again until this step is done.
    """

    swap_out: list[tuple[int, int]]  # (block, slot)
    swap_in: list[tuple[int, int]]  # (slot, block)
    chunks: list[Chunk]
    copies: list[tuple[int, int]] = []  # (from block, to block); made just before the chunks
    threads: int = 0  # for each rank, with any that are lent to it; 0: its own


class CompileGrammar(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """For the rank that samples: make a sequence's grammar ready, beside the steps."""

    sequence: int
    grammar: Grammar
    output: list[int]  # that earlier attempts delivered


class ReleaseGrammar(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """The sequence of a finished `CompileGrammar` has ended."""

    sequence: int
