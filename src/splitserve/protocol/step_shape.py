"""The few sums over a step's chunks that decide how long it takes."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from splitserve.models.windows import Windows, pairs_attended, positions_read
from splitserve.protocol.step import Chunk


class StepShape(NamedTuple):
    """A stream is a chunk of one token. Any longer chunk is all or part of a prompt.

    A stream with drafts reads its KV once, and each draft costs what a prompt's token does.

    Data-parallel groups wait for each other, so each sum is that of the group where it is largest.
    """

    streams: int = 0
    stream_context: int = 0  # positions that the streams attend to, their own included
    prompt_tokens: int = 0  # in the longer chunks
    prompt_context: int = 0  # positions before those chunks, whose KV they read
    prompt_pairs: int = 0  # (prompt token, position that it attends to)
    logit_rows: int = 0
    other_tokens: int = 0  # the rest of all the groups' tokens, which add only to the experts' work

    @property
    def tokens(self) -> int:
        return self.streams + self.prompt_tokens + self.other_tokens

    @property
    def prompts(self) -> int:
        """About how many longer chunks it has. All but the last end a prompt, and so sample."""
        return min(max(1, self.logit_rows - self.streams), self.prompt_tokens // 2)

    def within(self, windows: Windows) -> "StepShape":
        """Less the positions that sliding windows hide, as a mean over the layers."""
        if not windows:
            return self
        return self._replace(
            stream_context=round(positions_read(windows, self.streams, self.stream_context)),
            prompt_context=round(positions_read(windows, self.prompts, self.prompt_context)),
            prompt_pairs=round(pairs_attended(windows, self.prompt_tokens, self.prompt_pairs)),
        )


def step_shape(chunks: Sequence[Chunk]) -> StepShape:
    """`chunks` are in the order of a `StepPlan`."""
    if not chunks or chunks[0].dp_rank == chunks[-1].dp_rank:
        return _group_shape(chunks)
    groups = [_group_shape(own) for _, own in groupby(chunks, attrgetter("dp_rank"))]
    busiest = StepShape(*map(max, *groups))
    return busiest._replace(other_tokens=sum(each.tokens for each in groups) - busiest.tokens)


def spread(shape: StepShape, groups: int, prompts: float = 1) -> StepShape:
    """The sums of a whole step, once its streams and its `prompts` are dealt to the groups."""
    if groups == 1:
        return shape
    streams = -(-shape.streams // groups)
    share = min(1.0, max(1 / groups, 1 / max(prompts, 1)))
    busiest = StepShape(
        streams,
        shape.stream_context * streams // max(shape.streams, 1),
        round(shape.prompt_tokens * share),
        round(shape.prompt_context * share),
        round(shape.prompt_pairs * share),
        -(-shape.logit_rows // groups),
    )
    return busiest._replace(other_tokens=shape.tokens - busiest.tokens)


def _group_shape(chunks: Iterable[Chunk]) -> StepShape:
    streams = stream_context = tokens = context = pairs = logit_rows = 0
    for chunk in chunks:
        length = len(chunk.token_ids)
        if length == 1 or chunk.drafts:
            streams += 1
            stream_context += chunk.start + 1
            tokens += length - 1
            pairs += (length - 1) * chunk.start + length * (length + 1) // 2 - 1
        else:
            tokens += length
            context += chunk.start
            pairs += length * chunk.start + length * (length + 1) // 2
        logit_rows += len(chunk.samples)
    return StepShape(streams, stream_context, tokens, context, pairs, logit_rows)


def decode_shape(streams: int, context: int) -> StepShape:
    """Of a step of streams that each attend to `context` positions."""
    return StepShape(streams, streams * context, logit_rows=streams)


def prefill_shape(tokens: int, start: int = 0) -> StepShape:
    """Of a step that ends one prompt, whose first `start` positions are computed already."""
    return StepShape(0, 0, tokens, start, tokens * start + tokens * (tokens + 1) // 2, 1)
