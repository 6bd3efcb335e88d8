"""The steps that a profile times: prefill, decode and mixed, at short and long contexts."""

import itertools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

from splitserve.models.spec import ModelSpec
from splitserve.protocol.request import Sampling
from splitserve.protocol.step import BlockTables, Chunk, SamplingMetadata, StepPlan

_BATCHES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_SHORT_CONTEXT = 96
_HELD_OUT = 9


class Span(NamedTuple):
    start: int
    length: int
    draws: bool = True


Probe = tuple[Span, ...]


class Bounds(NamedTuple):
    """What one probe may hold."""

    tokens: int
    streams: int
    positions: int  # of one sequence
    kv_tokens: int  # of all its sequences together

    def decode(self, streams: int, context: int, *, draws: bool = True) -> Probe:
        streams = max(1, min(streams, self.streams, self.tokens))
        context = max(1, min(context, self.positions, self.kv_tokens // streams))
        return (Span(context - 1, 1, draws),) * streams

    def prefill(self, length: int, start: int = 0, *, draws: bool = True) -> Probe:
        length = min(max(2, length), self.tokens, self.positions)
        return (Span(min(start, self.positions - length), length, draws),)

    def mixed(self, streams: int, context: int, length: int, start: int = 0) -> Probe:
        decoding = self.decode(min(streams, self.streams - 1, self.tokens - 2), context)
        room = self.tokens - len(decoding)
        if room < 2 or self.streams < 2:
            return self.prefill(length, start)
        return decoding + self.prefill(min(length, room), start)


def probes_to_fit(bounds: Bounds) -> list[Probe]:
    most, far = bounds.tokens, bounds.positions
    probes = [bounds.decode(streams, _SHORT_CONTEXT) for streams in _BATCHES]
    probes += [bounds.decode(streams, far // part) for streams in (1, 4, 16) for part in (1, 4)]
    probes.append(bounds.decode(bounds.streams // 2, far))
    # Without draws, the layers are told from the logits, which only the last stage computes.
    probes += [bounds.decode(streams, _SHORT_CONTEXT, draws=False) for streams in (1, 16)]
    probes += [bounds.prefill(most >> halvings) for halvings in range(most.bit_length() - 3)]
    probes += [
        bounds.prefill(8, far, draws=False),
        bounds.prefill(most // 8, far),
        bounds.prefill(most // 2, far // 3, draws=False),
        bounds.mixed(4, far // 4, most // 16),
        bounds.mixed(16, far // 8, most // 4),
    ]
    return list(dict.fromkeys(probes))


def probes_to_hold_out(bounds: Bounds) -> list[Probe]:
    """Odd sizes of each kind, drawn evenly on a log scale."""
    rng = random.Random(0)

    def up_to(most: int, least: int = 1) -> int:
        return round(least * math.pow(max(most, least) / least, rng.random()))

    def draw(kind: int) -> Probe:
        streams, context = up_to(bounds.streams), up_to(bounds.positions, 32)
        length, start = up_to(bounds.tokens, 16), up_to(bounds.positions // 2)
        if kind == 0:
            return bounds.decode(streams, context)
        if kind == 1:
            return bounds.prefill(length, start)
        return bounds.mixed(streams // 2, context, length // 2, start)

    return [draw(number % 3) for number in range(_HELD_OUT)]


class Plans:
    """Makes probes into steps. Blocks are taken in turn, so their KV is as cold as in service."""

    def __init__(self, blocks: int, block_size: int, model: ModelSpec) -> None:
        self._groups = len(model.cache_groups)
        self._blocks: Iterator[int] = itertools.cycle(range(blocks * self._groups))
        self._block_size, self._vocab = block_size, range(model.vocab_size)
        self._rng = random.Random(0)

    def take_tables(self, blocks: int) -> BlockTables:
        return [list(itertools.islice(self._blocks, blocks)) for _ in range(self._groups)]

    def of(self, probe: Probe, threads: int = 0) -> StepPlan:
        chunks = []
        for sequence, (start, length, draws) in enumerate(probe):
            end = start + length
            token_ids = self._rng.choices(self._vocab, k=length)
            tables = self.take_tables(-(-end // self._block_size))
            samples = [SamplingMetadata(Sampling(), end, end, [])] if draws else []
            chunks.append(Chunk(sequence, start, token_ids, tables, samples, length > 1))
        return StepPlan([], [], chunks, threads=threads)
