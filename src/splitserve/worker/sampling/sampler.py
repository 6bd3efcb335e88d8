"""A step's draws on the rank that samples: through their grammars, and then the back end."""

import threading
from collections.abc import Iterable, Sequence

from splitserve.backends.base import Backend, Rows
from splitserve.protocol.step import PENDING_TOKEN, Chunk, SamplerOutput, SamplingMetadata
from splitserve.worker.sampling.grammars import Grammars


class Picks:
    """One step's answers. Reading waits for the device, and two threads may do it."""

    def __init__(
        self, sequences: list[int], sampled: Iterable[SamplerOutput], failures: dict[int, str]
    ) -> None:
        self._sequences, self._sampled, self._failures = sequences, sampled, failures
        self._picks: list[SamplerOutput] | None = None
        self._reading = threading.Lock()

    def read(self) -> list[SamplerOutput]:
        with self._reading:
            if self._picks is None:
                self._picks = list(self._sampled)
                for row, cause in self._failures.items():
                    self._picks[row] = SamplerOutput(None, error=cause)
            return self._picks

    def token_of(self, sequence: int) -> int | None:
        """None if its request failed in this step."""
        return self.read()[-1 - self._sequences[::-1].index(sequence)].token_id


NO_PICKS = Picks([], (), {})


class Picker:
    def __init__(self) -> None:
        self.grammars = Grammars()
        self._last = NO_PICKS

    def pick(self, backend: Backend[Rows], logits: Rows, chunks: Sequence[Chunk]) -> Picks:
        sequences = [chunk.sequence for chunk in chunks for _ in chunk.samples]
        if not sequences:
            return NO_PICKS
        draws = [each for chunk in chunks for each in chunk.samples]
        failures = {}
        for row, draw in enumerate(draws):
            if draw.output is not None:
                constrained = self._constrain(sequences[row], draw, draw.output)
                if isinstance(constrained, str):
                    failures[row] = constrained
                else:
                    draws[row] = constrained
        self._last = Picks(sequences, backend.sample(logits, draws), failures)
        return self._last

    def _constrain(
        self, sequence: int, draw: SamplingMetadata, output: list[int]
    ) -> SamplingMetadata | str:
        if output[-1:] == [PENDING_TOKEN]:
            # This step's forward pass is queued already, so the device works while we wait.
            if (token_id := self._last.token_of(sequence)) is None:
                return "the request failed in the step before"
            output = [*output[:-1], token_id]
        return self.grammars.constrain(sequence, draw, output)
