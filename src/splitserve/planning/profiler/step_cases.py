"""The steps that a profile times: prefill, decode and mixed, at short and long contexts."""

import itertools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

from splitserve.protocol.request import Sampling
from splitserve.protocol.step import BlockTables, Chunk, SamplingMetadata, StepPlan

_BATCHES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_SHORT_CONTEXT = 96
_HELD_OUT = 9


class ChunkSpec(NamedTuple):
    start: int
    length: int
    samples: bool = True


StepCase = tuple[ChunkSpec, ...]


class StepLimits(NamedTuple):
    """The most that one timed step may hold."""

    tokens: int
    streams: int
    positions: int  # of one sequence
    kv_tokens: int  # of all its sequences together

    def decode(self, streams: int, context: int, *, samples: bool = True) -> StepCase:
        streams = max(1, min(streams, self.streams, self.tokens))
        context = max(1, min(context, self.positions, self.kv_tokens // streams))
        return (ChunkSpec(context - 1, 1, samples),) * streams

    def prefill(self, length: int, start: int = 0, *, samples: bool = True) -> StepCase:
        length = min(max(2, length), self.tokens, self.positions)
        return (ChunkSpec(min(start, self.positions - length), length, samples),)

    def mixed(self, streams: int, context: int, length: int, start: int = 0) -> StepCase:
        decoding = self.decode(min(streams, self.streams - 1, self.tokens - 2), context)
        room = self.tokens - len(decoding)
        if room < 2 or self.streams < 2:
            return self.prefill(length, start)
        return decoding + self.prefill(min(length, room), start)


def cases_to_fit(limits: StepLimits) -> list[StepCase]:
    most, far = limits.tokens, limits.positions
    cases = [limits.decode(streams, _SHORT_CONTEXT) for streams in _BATCHES]
    cases += [limits.decode(streams, far // part) for streams in (1, 4, 16) for part in (1, 4)]
    cases.append(limits.decode(limits.streams // 2, far))
    # Steps that sample nothing separate the layers' cost from the logits'.
    cases += [limits.decode(streams, _SHORT_CONTEXT, samples=False) for streams in (1, 16)]
    cases += [limits.prefill(most >> halvings) for halvings in range(most.bit_length() - 3)]
    cases += [
        limits.prefill(8, far, samples=False),
        limits.prefill(most // 8, far),
        limits.prefill(most // 2, far // 3, samples=False),
        limits.mixed(4, far // 4, most // 16),
        limits.mixed(16, far // 8, most // 4),
    ]
    return list(dict.fromkeys(cases))


def cases_to_hold_out(limits: StepLimits) -> list[StepCase]:
    """Random decode, prefill and mixed steps, with log-uniform sizes."""
    rng = random.Random(0)

    def up_to(most: int, least: int = 1) -> int:
        return round(least * math.pow(max(most, least) / least, rng.random()))

    def random_case(kind: int) -> StepCase:
        streams, context = up_to(limits.streams), up_to(limits.positions, 32)
        length, start = up_to(limits.tokens, 16), up_to(limits.positions // 2)
        if kind == 0:
            return limits.decode(streams, context)
        if kind == 1:
            return limits.prefill(length, start)
        return limits.mixed(streams // 2, context, length // 2, start)

    return [random_case(number % 3) for number in range(_HELD_OUT)]


class StepPlanBuilder:
    """Blocks are handed out round-robin, so that their KV is as cold as in a real server."""

    def __init__(self, blocks: int, block_size: int, vocab_size: int, groups: int = 1) -> None:
        self._groups = groups
        self._blocks: Iterator[int] = itertools.cycle(range(blocks * self._groups))
        self._block_size, self._vocab = block_size, range(vocab_size)
        self._rng = random.Random(0)

    def take_tables(self, blocks: int) -> BlockTables:
        return [list(itertools.islice(self._blocks, blocks)) for _ in range(self._groups)]

    def of(self, case: StepCase, threads: int = 0) -> StepPlan:
        chunks = []
        for sequence, (start, length, samples) in enumerate(case):
            end = start + length
            token_ids = self._rng.choices(self._vocab, k=length)
            tables = self.take_tables(-(-end // self._block_size))
            rows = [SamplingMetadata(Sampling(), end, end, [])] if samples else []
            chunks.append(Chunk(sequence, start, token_ids, tables, rows, length > 1))
        return StepPlan([], [], chunks, threads=threads)
