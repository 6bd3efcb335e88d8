"""The steps that a profile times: prefill, decode and mixed, at short and long contexts."""

import math
import random
from typing import NamedTuple

_BATCHES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_SHORT_CONTEXT = 96
_HELD_OUT = 9


class ChunkSpec(NamedTuple):
    start: int
    length: int
    samples: bool = True


StepCase = tuple[ChunkSpec, ...]


class StepLimits(NamedTuple):
    """The most that one timed step may hold, and cases that keep within it."""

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

    def all_cases(self) -> list[StepCase]:
        return self.cases_to_fit() + self.cases_to_hold_out()

    def cases_to_fit(self) -> list[StepCase]:
        most, far = self.tokens, self.positions
        cases = [self.decode(streams, _SHORT_CONTEXT) for streams in _BATCHES]
        cases += [self.decode(streams, far // part) for streams in (1, 4, 16) for part in (1, 4)]
        cases.append(self.decode(self.streams // 2, far))
        # Steps that sample nothing separate the layers' cost from the logits'.
        cases += [self.decode(streams, _SHORT_CONTEXT, samples=False) for streams in (1, 16)]
        cases += [self.prefill(most >> halvings) for halvings in range(most.bit_length() - 3)]
        cases += [
            self.prefill(8, far, samples=False),
            self.prefill(most // 8, far),
            self.prefill(most // 2, far // 3, samples=False),
            self.mixed(4, far // 4, most // 16),
            self.mixed(16, far // 8, most // 4),
        ]
        return list(dict.fromkeys(cases))

    def cases_to_hold_out(self) -> list[StepCase]:
        """Random decode, prefill and mixed steps, with log-uniform sizes."""
        rng = random.Random(0)

        def up_to(most: int, least: int = 1) -> int:
            return round(least * math.pow(max(most, least) / least, rng.random()))

        def random_case(kind: int) -> StepCase:
            streams, context = up_to(self.streams), up_to(self.positions, 32)
            length, start = up_to(self.tokens, 16), up_to(self.positions // 2)
            if kind == 0:
                return self.decode(streams, context)
            if kind == 1:
                return self.prefill(length, start)
            return self.mixed(streams // 2, context, length // 2, start)

        return [random_case(number % 3) for number in range(_HELD_OUT)]
