"""The tokens of the sequences that have penalties, on the rank that samples.

A sequence's first row after an admission brings its whole history, and each later one only the end.
The history is kept until a `StepPlan` releases it.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from splitserve.protocol.step import SamplingMetadata


@dataclass(slots=True)
class _History:
    id: int
    tokens: list[int]


class Histories:
    def __init__(self) -> None:
        self._histories: dict[int, _History] = {}  # by sequence
        self._ids = itertools.count()

    def __len__(self) -> int:
        return len(self._histories)

    def release(self, sequences: Iterable[int]) -> None:
        for sequence in sequences:
            self._histories.pop(sequence, None)  # it may have been another data-parallel group's

    def complete(self, sequences: list[int], samples: list[SamplingMetadata]) -> None:
        """Give each row its whole history, which is valid until the next call."""
        last = None
        for row, metadata in enumerate(samples):
            if not (end := metadata.history):
                continue
            sequence, start = sequences[row], metadata.position - len(end)
            if sequence == last:
                # A later row of one chunk may go on from tokens that are only proposed.
                before = samples[row - 1]
                tokens = before.history[:start] + end
                samples[row] = replace(metadata, history=tokens, history_id=before.history_id)
                continue
            if not start:
                self._histories[sequence] = _History(next(self._ids), [])
            last, history = sequence, self._histories[sequence]
            tokens = history.tokens
            assert 0 <= len(tokens) - start <= 1, "only a history's last token may be replaced"
            tokens[start:] = end
            samples[row] = replace(metadata, history=tokens, history_id=history.id)
