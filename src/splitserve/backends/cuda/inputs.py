"""A step's tokens, positions and block tables, at device addresses that never change.

They are written to pinned memory and sent in one copy. The host runs ahead of the GPU, so there are
several pinned buffers, and none is written again until its copy has been made.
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
from splitserve.backends.cuda.kernels.kv_pages import NO_BLOCK
from splitserve.backends.cuda.kernels.tiles import parts
from splitserve.protocol.step import PENDING_TOKEN, Chunk

Array = TypeVar("Array", Tensor, np.typing.NDArray[np.int32])

# Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
_ALIGNMENT = 4


@dataclass(frozen=True)
class LaunchShape:
    """All that the host knows of a step as it launches kernels. The rest is in `InputBuffers`."""

    tokens: int
    singles: int
    spans: int
    logit_rows: int

    @classmethod
    def decoding(cls, sequences: int) -> "LaunchShape":
        return cls(sequences, sequences, 0, sequences)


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
        groups = self._groups = len(setup.model.cache_groups)
        blocks, tables = (
            groups * parts(size, _ALIGNMENT) * _ALIGNMENT
            for size in (tokens, chunks * parts(setup.max_model_len, setup.block_size))
        )
        rows, singles = setup.scheduler.max_logit_rows, chunks * SPAN_FIELDS
        sizes = (tokens, tokens, blocks, rows, singles, spans * SPAN_FIELDS, tables)
        aligned = (parts(size, _ALIGNMENT) * _ALIGNMENT for size in sizes)
        self._bounds = [0, *itertools.accumulate(aligned)]
        self._buffer = torch.zeros(self._bounds[-1], dtype=torch.int32, device=device.place)
        self._whole = self._split(self._buffer)
        self._pinned: deque[tuple[Tensor, Fence]] = deque(
            (device.pinned(len(self._buffer), torch.int32).zero_(), lambda: None)
            for _ in range(setup.shard.layout.pp + 1)
        )

    def on_device(self, shape: LaunchShape) -> InputBuffers[Tensor]:
        whole = self._whole
        return InputBuffers(
            whole.token_ids[: shape.tokens],
            whole.positions[: shape.tokens],
            whole.blocks[:, : shape.tokens],
            whole.logits_indices[: shape.logit_rows],
            whole.singles[: shape.singles],
            whole.spans[: shape.spans],
            whole.tables,
        )

    def load(
        self, chunks: Sequence[Chunk], pending: Mapping[int, int], rows: int = 0
    ) -> LaunchShape:
        """Queue the copy. Up to `rows` decoding rows, the rest is padding, which stores no KV.

        `pending` has the placeholder for each sequence's pending token; see `rows.known_token`.
        """
        pinned, wait_for_last_copy = self._pinned.popleft()
        wait_for_last_copy()
        buffers = self._split(pinned.numpy())
        buffers.token_ids[:rows] = buffers.positions[:rows] = 0
        buffers.logits_indices[:rows] = buffers.singles[:rows] = 0
        buffers.blocks[:, :rows] = NO_BLOCK
        shape, table_size = self._write(buffers, chunks, pending)
        used = self._bounds[-2] + table_size
        self._buffer[:used].copy_(pinned[:used], non_blocking=True)
        for group in range(1, self._groups):  # the first group's table went with the rest
            table = self._split(pinned).tables[group, :table_size]
            self._whole.tables[group, :table_size].copy_(table, non_blocking=True)
        self._pinned.append((pinned, self._device.compute.fence()))
        return shape

    def _write(
        self,
        buffers: InputBuffers[np.typing.NDArray[np.int32]],
        chunks: Sequence[Chunk],
        pending: Mapping[int, int],
    ) -> tuple[LaunchShape, int]:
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
        return LaunchShape(tokens, len(singles), len(spans), len(logits_indices)), len(tables[0])

    def _split(self, buffer: Array) -> InputBuffers[Array]:
        pieces = [buffer[start:stop] for start, stop in itertools.pairwise(self._bounds)]
        token_ids, positions, blocks, logits_indices, singles, spans, tables = pieces
        singles, spans = singles.reshape(-1, SPAN_FIELDS), spans.reshape(-1, SPAN_FIELDS)
        blocks, tables = blocks.reshape(self._groups, -1), tables.reshape(self._groups, -1)
        return InputBuffers(token_ids, positions, blocks, logits_indices, singles, spans, tables)
