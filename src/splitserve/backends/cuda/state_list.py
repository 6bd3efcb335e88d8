"""Listing a step's chunks for the kernels of a recurrent state.

As in `work_list.py`, each list is read from device memory and begins with a row that holds its
length. Padding is in no list, so it touches no state, and nor does a step with no chunk.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np
from torch import Tensor

from splitserve.backends.cuda.device import Device, upload
from splitserve.backends.cuda.work_list import Array, ChunkArrays, Ints, append_rows, each_pair

# An item: its chunk's first row in the step, tokens and first position, where the state's blocks
# begin in the tables, the tokens after which it takes a snapshot or else 0, and for a span the
# chunk's tokens before it. A snapshot's blocks follow the state's.
STATE_FIELDS = 8
SPAN_TOKENS = 32


class StateLists(NamedTuple, Generic[Array]):
    decode: Array  # chunks that go a token at a time
    prefill: Array  # chunks that go a span at a time
    spans: Array  # of both. The prefill chunks' are first, and its first row has their number too


@dataclass(frozen=True)
class StatePlanner:
    blocks: int  # that one state fills
    decode_tokens: int  # the most in a chunk that goes a token at a time

    def shapes(self, tokens: int, chunks: int) -> list[tuple[int, int]]:
        """Of `StateLists` that hold any step of up to that many tokens and chunks."""
        lengths = chunks, chunks, tokens // SPAN_TOKENS + chunks
        return [(1 + length, STATE_FIELDS) for length in lengths]

    def on_device(
        self, device: Device, chunks: ChunkArrays, snapshots: Sequence[int]
    ) -> StateLists[Tensor]:
        """For the kernels by themselves, outside a step."""
        shapes = self.shapes(int(chunks.tokens.sum()), len(chunks.tokens))
        lists = StateLists(*(np.zeros(shape, np.int32) for shape in shapes))
        self.write(lists, chunks, np.array(snapshots, np.int32))
        return StateLists(*(upload(device, each) for each in lists))

    def write(self, lists: StateLists[Ints], chunks: ChunkArrays, snapshots: Ints) -> None:
        sizes = self.blocks * (1 + (snapshots > 0))
        items = np.stack([*chunks._replace(tables=sizes.cumsum() - sizes), snapshots], axis=1)
        items = items[np.argsort(-chunks.tokens)]  # so that the last to finish are short
        count = np.count_nonzero(chunks.tokens > self.decode_tokens)
        spans = -(-items[:, 1] // SPAN_TOKENS)
        chunk, span = each_pair(spans)
        for each in lists:
            each[0] = 0
        append_rows(lists.prefill, items[:count])
        append_rows(lists.decode, items[count:])
        append_rows(lists.spans, np.column_stack([items[chunk], span * SPAN_TOKENS]))
        lists.spans[0, 1] = spans[:count].sum()
