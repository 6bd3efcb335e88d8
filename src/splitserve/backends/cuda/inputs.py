"""A step's tokens, positions and block tables, at device addresses that never change.

They are written to pinned memory and sent in one copy, with one more for each further cache group.
The host runs ahead of the GPU, so there are several pinned buffers, and none is written again until
its copy has been made.
"""

import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from splitserve.backends.base import ModelSetup
from splitserve.backends.cuda.device import Device, Fence
from splitserve.backends.cuda.kernels.attention import SPAN_FIELDS
from splitserve.backends.cuda.kernels.tiles import parts
from splitserve.protocol.step import NULL_BLOCK, PENDING_TOKEN, Chunk

Array = TypeVar("Array", Tensor, np.typing.NDArray[np.int32])


def _aligned(int32s: int) -> int:
    """Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes."""
    return parts(int32s, 4) * 4


@dataclass(frozen=True)
class InputBuffers(Generic[Array]):
    token_ids: Array
    positions: Array
    blocks: Array  # for each cache group, where each token's KV goes
    logits_indices: Array  # the rows that get logits
    singles: Array  # a span for each chunk of one token; see `kernels.attention`
    spans: Array  # of the longer chunks
    tables: Array  # for each cache group; last, since a step uses only the beginning of each


class Inputs:
    def __init__(self, device: Device, setup: ModelSetup, span_tokens: int) -> None:
        self._device, self._block_size, self._span_tokens = device, setup.block_size, span_tokens
        tokens, chunks = setup.scheduler.max_num_batched_tokens, setup.scheduler.max_chunks
        spans = tokens // span_tokens + chunks
        groups = self._groups = len(setup.cache_groups)
        blocks = groups * _aligned(tokens)
        tables = groups * _aligned(chunks * parts(setup.max_model_len, setup.block_size))
        rows, singles = setup.scheduler.max_logit_rows, chunks * SPAN_FIELDS
        sizes = (tokens, tokens, blocks, rows, singles, spans * SPAN_FIELDS, tables)
        self._bounds = [0, *itertools.accumulate(map(_aligned, sizes))]
        self._buffer = torch.zeros(self._bounds[-1], dtype=torch.int32, device=device.place)
        self._whole = self._split(self._buffer)
        self._pinned: deque[tuple[Tensor, Fence]] = deque(
            (device.pinned(len(self._buffer), torch.int32).zero_(), lambda: None)
            for _ in range(setup.shard.layout.pp + 1)
        )

    def on_device(self, tokens: int, singles: int, spans: int, rows: int) -> InputBuffers[Tensor]:
        """Views for a step with that many of each. A kernel's launch depends on nothing else."""
        whole = self._whole
        return InputBuffers(
            whole.token_ids[:tokens],
            whole.positions[:tokens],
            whole.blocks[:, :tokens],
            whole.logits_indices[:rows],
            whole.singles[:singles],
            whole.spans[:spans],
            whole.tables,
        )

    def load(
        self, chunks: Sequence[Chunk], pending: Mapping[int, int], padded: int = 0
    ) -> InputBuffers[Tensor]:
        """Queue the copy. A decode step is filled up to `padded` rows with ones that store no KV.

        `pending` has the placeholder for each sequence's pending token; see `rows.known_token`.
        """
        pinned, wait_for_last_copy = self._pinned.popleft()
        wait_for_last_copy()
        buffers = self._split(pinned.numpy())
        buffers.token_ids[:padded] = buffers.positions[:padded] = 0
        buffers.logits_indices[:padded] = buffers.singles[:padded] = 0
        buffers.blocks[:, :padded] = NULL_BLOCK
        step, table_size = self._write(buffers, chunks, pending)
        used = self._bounds[-2] + table_size
        self._buffer[:used].copy_(pinned[:used], non_blocking=True)
        for group in range(1, self._groups):  # the first group's table went with the rest
            table = self._split(pinned).tables[group, :table_size]
            self._whole.tables[group, :table_size].copy_(table, non_blocking=True)
        self._pinned.append((pinned, self._device.compute.fence()))
        return step

    def _write(
        self,
        buffers: InputBuffers[np.typing.NDArray[np.int32]],
        chunks: Sequence[Chunk],
        pending: Mapping[int, int],
    ) -> tuple[InputBuffers[Tensor], int]:
        token_ids: list[int] = []
        positions: list[int] = []
        entries: list[int] = []  # for each token, where its sequence's table begins
        tables: list[list[int]] = [[] for _ in range(self._groups)]
        logits_indices: list[int] = []
        singles, spans = [], []
        for chunk in chunks:
            row, count, table = len(token_ids), len(chunk.token_ids), len(tables[0])
            token_ids += chunk.token_ids
            if token_ids[-1] == PENDING_TOKEN:
                token_ids[-1] = pending[chunk.sequence]
            positions += range(chunk.start, chunk.start + count)
            entries += [table] * count
            blocks = parts(chunk.start + count, self._block_size)
            for joined, own in zip(tables, chunk.block_tables, strict=True):
                joined += own[:blocks]
            logits_indices += range(row + count - len(chunk.samples), row + count)
            if count == 1:
                singles.append((row, 1, chunk.start, table))
                continue
            for done in range(0, count, self._span_tokens):
                size = min(self._span_tokens, count - done)
                spans.append((row + done, size, chunk.start + done, table))
        tokens = len(token_ids)
        buffers.token_ids[:tokens] = token_ids
        buffers.positions[:tokens] = positions
        buffers.tables[:, : len(tables[0])] = tables
        within = buffers.positions[:tokens] // self._block_size
        buffers.blocks[:, :tokens] = buffers.tables[:, np.array(entries, np.int32) + within]
        buffers.logits_indices[: len(logits_indices)] = logits_indices
        buffers.singles[: len(singles)] = np.reshape(singles, (-1, SPAN_FIELDS))
        buffers.spans[: len(spans)] = np.reshape(spans, (-1, SPAN_FIELDS))
        return self.on_device(tokens, len(singles), len(spans), len(logits_indices)), len(tables[0])

    def _split(self, buffer: Array) -> InputBuffers[Array]:
        pieces = [buffer[start:stop] for start, stop in itertools.pairwise(self._bounds)]
        token_ids, positions, blocks, logits_indices, singles, spans, tables = pieces
        singles, spans = singles.reshape(-1, SPAN_FIELDS), spans.reshape(-1, SPAN_FIELDS)
        blocks, tables = blocks.reshape(self._groups, -1), tables.reshape(self._groups, -1)
        return InputBuffers(token_ids, positions, blocks, logits_indices, singles, spans, tables)
