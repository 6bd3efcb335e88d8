"""Dividing a step's attention into work items of about equal length.

A *span* is consecutive tokens of one sequence, as many as one tile holds. A work item is a span and
a range of its keys. A span with more than its share of the step's keys is split into several items,
so that one long context can't hold up the rest, and a second kernel merges their partial results.

The lists are read from device memory, so one CUDA graph serves any lengths. Each begins with a row
that holds its length.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from splitserve.backends.cuda.device import Device, upload
from splitserve.backends.cuda.kernels.tiles import parts

Ints = NDArray[np.int32]
Array = TypeVar("Array", Tensor, Ints)

# An item: its first row in the step, its tokens, the position of the first, where its sequence's
# blocks begin in the tables, its first key and the one past its last, the slot for its first
# token's partial result, and how many items share its span. A token's slots are side by side.
ITEM_FIELDS = 8
# A merge: a row in the step, its first slot, and how many it has.
MERGE_FIELDS = 4


class ChunkArrays(NamedTuple):
    """One value for each chunk, or for each span."""

    rows: Ints  # of its first token, in the step
    tokens: Ints
    starts: Ints  # the position of its first token
    tables: Ints  # where its sequence's blocks begin

    @classmethod
    def of(cls, tokens: Sequence[int], starts: Sequence[int], block_size: int) -> "ChunkArrays":
        """For chunks whose rows, and whose block tables, follow one another."""
        counts, positions = np.array(tokens, np.int32), np.array(starts, np.int32)
        blocks = -(-(positions + counts) // block_size)
        return cls(counts.cumsum() - counts, counts, positions, blocks.cumsum() - blocks)


class WorkLists(NamedTuple, Generic[Array]):
    decode: Array  # items for chunks that fit the decode tile
    prefill: Array
    merges: Array


@dataclass(frozen=True, kw_only=True)
class Split:
    """How the chunks that take one tile are divided."""

    span_tokens: int
    tile_keys: int
    fewest_keys: int  # an item's share is at least this, or merging would cost more than it saves
    items: int  # that fill the GPU

    @property
    def max_slots(self) -> int:
        """A split span has over one share of keys, so it has under two items for each share."""
        return 2 * self.items * self.span_tokens

    def max_items(self, tokens: int, chunks: int) -> int:
        return tokens // self.span_tokens + chunks + self.items


@dataclass(frozen=True)
class WorkPlanner:
    """For the layers of one cache group."""

    decode: Split
    prefill: Split
    window: int | None

    @property
    def decode_tokens(self) -> int:
        """The most in a chunk that takes the decode tile."""
        return self.decode.span_tokens

    def shapes(self, tokens: int, chunks: int) -> list[tuple[int, int]]:
        """Of `WorkLists` that hold any step of up to that many tokens and chunks."""
        return [
            (1 + chunks + self.decode.items, ITEM_FIELDS),
            (1 + self.prefill.max_items(tokens, chunks), ITEM_FIELDS),
            (1 + tokens, MERGE_FIELDS),
        ]

    def on_device(self, device: Device, chunks: ChunkArrays) -> WorkLists[Tensor]:
        """For attention by itself, outside a step."""
        shapes = self.shapes(int(chunks.tokens.sum()), len(chunks.tokens))
        self.write(lists := WorkLists(*(np.zeros(shape, np.int32) for shape in shapes)), chunks)
        return WorkLists(*(upload(device, each) for each in lists))

    def write(self, lists: WorkLists[Ints], chunks: ChunkArrays) -> None:
        is_short = chunks.tokens <= self.decode_tokens
        lists.merges[0] = 0
        for items, split, chosen, first_slot in (
            (lists.decode, self.decode, is_short, 0),
            (lists.prefill, self.prefill, ~is_short, self.decode.max_slots),
        ):
            items[0] = 0
            if chosen.any():
                spans = _spans(ChunkArrays(*(each[chosen] for each in chunks)), split.span_tokens)
                self._write_items(items, lists.merges, spans, split, first_slot)

    def _write_items(
        self, items: Ints, merges: Ints, spans: ChunkArrays, split: Split, first_slot: int
    ) -> None:
        ends = spans.starts + spans.tokens
        begins = np.maximum(spans.starts + 1 - self.window, 0) if self.window else 0 * ends
        tiles = -((begins - ends) // split.tile_keys)
        share = max(parts(split.fewest_keys, split.tile_keys), parts(tiles.sum(), split.items))
        counts = -(-tiles // share)
        slots = np.where(counts > 1, counts * spans.tokens, 0)
        first_slots = first_slot + slots.cumsum() - slots

        span, part = each_pair(counts)
        begin, end = (
            begins[span] + tiles[span] * each // counts[span] * split.tile_keys
            for each in (part, part + 1)
        )
        end = np.minimum(end, ends[span])
        fields = (*(each[span] for each in spans), begin, end, first_slots[span] + part)
        # The longest start first, so that the last to finish are short.
        append_rows(items, np.stack([*fields, counts[span]], axis=1)[np.argsort(begin - end)])

        span, token = each_pair(np.where(counts > 1, spans.tokens, 0))
        row, slot = spans.rows[span] + token, first_slots[span] + token * counts[span]
        append_rows(merges, np.stack([row, slot, counts[span]], axis=1))


def _spans(chunks: ChunkArrays, span_tokens: int) -> ChunkArrays:
    chunk, span = each_pair(-(-chunks.tokens // span_tokens))
    done = span * span_tokens
    rows, tokens, starts, tables = (each[chunk] for each in chunks)
    return ChunkArrays(rows + done, np.minimum(tokens - done, span_tokens), starts + done, tables)


def each_pair(counts: Ints) -> tuple[Ints, Ints]:
    """Each pair `(i, j)` with `j < counts[i]`, as two arrays."""
    outer = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return outer, np.arange(len(outer), dtype=np.int32) - (counts.cumsum() - counts)[outer]


def append_rows(work_list: Ints, rows: Ints) -> None:
    length = work_list[0, 0]
    work_list[1 + length : 1 + length + len(rows), : rows.shape[1]] = rows
    work_list[0, 0] += len(rows)
