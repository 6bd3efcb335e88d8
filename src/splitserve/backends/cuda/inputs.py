"""A step's tokens, positions, block tables and work lists, at device addresses that never change.

They are written to pinned memory and sent in one copy, with one more for each further cache group.
The host runs ahead of the GPU, so there are several pinned buffers, and none is written again until
its copy has been made.
"""

import itertools
import math
import struct
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic

import numpy as np
import torch
from torch import Tensor

from splitserve.backends.base import ModelSetup
from splitserve.backends.cuda.device import Device, Fence
from splitserve.backends.cuda.kernels.tiles import parts
from splitserve.backends.cuda.work_list import Array, ChunkArrays, Ints, WorkLists, WorkPlanner
from splitserve.protocol.step import NULL_BLOCK, PENDING_TOKEN, Chunk


def _aligned(int32s: int) -> int:
    """Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes."""
    return parts(int32s, 4) * 4


@dataclass(frozen=True)
class GroupBuffers(Generic[Array]):
    blocks: Array  # where each token's KV goes
    work: WorkLists[Array]
    tables: Array


@dataclass(frozen=True)
class InputBuffers(Generic[Array]):
    token_ids: Array
    positions: Array
    logits_indices: Array  # the rows that get logits
    groups: dict[int, GroupBuffers[Array]]  # for each cache group that this rank has a layer of


class Inputs:
    def __init__(
        self, device: Device, setup: ModelSetup, planners: Mapping[int, WorkPlanner]
    ) -> None:
        self._device, self._block_size, self._planners = device, setup.block_size, planners
        tokens, chunks = setup.scheduler.max_num_batched_tokens, setup.scheduler.max_chunks
        self._shapes: list[tuple[int, ...]] = [(tokens,), (tokens,)]
        self._shapes.append((setup.scheduler.max_logit_rows,))
        for planner in planners.values():
            self._shapes += [(tokens,), *planner.shapes(tokens, chunks)]
        # The tables are last, since a step uses only the beginning of each.
        self._shapes += [(chunks * parts(setup.max_model_len, setup.block_size),)] * len(planners)
        sizes = (_aligned(math.prod(shape)) for shape in self._shapes)
        *self._offsets, size = 0, *itertools.accumulate(sizes)
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device.place)
        self._whole = self._split(self._buffer)
        pinned = (device.pinned(size, torch.int32) for _ in range(setup.shard.layout.pp + 1))
        self._pinned: deque[tuple[Tensor, InputBuffers[Ints], Fence]] = deque(
            (each, self._split(each.zero_().numpy()), lambda: None) for each in pinned
        )

    def on_device(self, tokens: int, rows: int = 0) -> InputBuffers[Tensor]:
        """Views for a step with that many tokens, and rows of logits."""
        whole = self._whole
        return replace(
            whole,
            token_ids=whole.token_ids[:tokens],
            positions=whole.positions[:tokens],
            logits_indices=whole.logits_indices[:rows],
        )

    def load(self, chunks: Sequence[Chunk], pending: Mapping[int, int], tokens: int) -> None:
        """Queue the copy. The step is filled up to `tokens` rows with ones that store no KV.

        `pending` has the placeholder for each sequence's pending token; see `rows.known_token`.
        """
        pinned, buffers, wait_for_last_copy = self._pinned.popleft()
        wait_for_last_copy()
        table_size = self._write(buffers, chunks, pending, tokens)
        first, *others = self._offsets[-len(self._planners) :]
        for start, stop in [(0, first + table_size), *((at, at + table_size) for at in others)]:
            self._buffer[start:stop].copy_(pinned[start:stop], non_blocking=True)
        self._pinned.append((pinned, buffers, self._device.compute.fence()))

    def _write(
        self,
        buffers: InputBuffers[Ints],
        chunks: Sequence[Chunk],
        pending: Mapping[int, int],
        padded: int,
    ) -> int:
        token_ids: list[int] = []
        for chunk in chunks:
            token_ids += chunk.token_ids
            if token_ids[-1] == PENDING_TOKEN:
                token_ids[-1] = pending[chunk.sequence]
        tokens = len(token_ids)
        arrays = ChunkArrays.of(
            [len(chunk.token_ids) for chunk in chunks],
            [chunk.start for chunk in chunks],
            self._block_size,
        )
        counts, starts = arrays.tokens, arrays.starts
        sampled = np.array([len(chunk.samples) for chunk in chunks], np.int32)
        blocks = -(-(starts + counts) // self._block_size)

        row = np.arange(tokens)
        positions = row + (starts - arrays.rows).repeat(counts)
        logits_indices = row[row >= (arrays.rows + counts - sampled).repeat(counts)]
        buffers.token_ids[:tokens], buffers.positions[:tokens] = token_ids, positions
        buffers.token_ids[tokens:padded] = buffers.positions[tokens:padded] = 0
        buffers.logits_indices[: len(logits_indices)] = logits_indices

        entries = arrays.tables.repeat(counts) + positions // self._block_size
        places = list(zip(chunks, (4 * arrays.tables).tolist(), blocks.tolist(), strict=True))
        for number, group in buffers.groups.items():
            tables = group.tables.data
            for (
                chunk,
                offset,
                count,
            ) in places:  # struct reads a list several times as fast as numpy
                struct.pack_into(f"{count}i", tables, offset, *chunk.block_tables[number][:count])
            group.blocks[:tokens], group.blocks[tokens:padded] = group.tables[entries], NULL_BLOCK
            self._planners[number].write(group.work, arrays)
        return int(blocks.sum())

    def _split(self, buffer: Array) -> InputBuffers[Array]:
        pieces = [
            buffer[offset : offset + math.prod(shape)].reshape(shape)
            for offset, shape in zip(self._offsets, self._shapes, strict=True)
        ]
        take, tables = iter(pieces).__next__, pieces[-len(self._planners) :]
        return InputBuffers(
            token_ids=take(),
            positions=take(),
            logits_indices=take(),
            groups={
                number: GroupBuffers(take(), WorkLists(take(), take(), take()), table)
                for number, table in zip(self._planners, tables, strict=True)
            },
        )
