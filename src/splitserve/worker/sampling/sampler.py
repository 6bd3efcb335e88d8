"""Sampling a step's logits: grammars give their masks, and then the back end samples."""

import threading
from collections.abc import Iterable, Sequence

from splitserve.backends.base import ArrayT, Backend
from splitserve.protocol.step import PENDING_TOKEN, Chunk, SamplerOutput, SamplingMetadata
from splitserve.worker.sampling.grammars import Grammars
from splitserve.worker.sampling.histories import Histories


class StepOutputs:
    """One for each row of logits. Reading waits for the device, and two threads may do it."""

    def __init__(
        self, sequences: list[int], sampled: Iterable[SamplerOutput], failures: dict[int, str]
    ) -> None:
        self._sequences, self._sampled, self._failures = sequences, sampled, failures
        self._outputs: list[SamplerOutput] | None = None
        self._reading = threading.Lock()

    def read(self) -> list[SamplerOutput]:
        with self._reading:
            if self._outputs is None:
                self._outputs = list(self._sampled)
                for row, cause in self._failures.items():
                    self._outputs[row] = SamplerOutput(None, error=cause)
            return self._outputs

    def token_of(self, sequence: int) -> int | None:
        """None if its request failed in this step."""
        return self.read()[-1 - self._sequences[::-1].index(sequence)].token_id


NO_OUTPUTS = StepOutputs([], (), {})


class Sampler:
    def __init__(self) -> None:
        self.grammars = Grammars()
        self.histories = Histories()
        self._last = NO_OUTPUTS

    def sample(
        self, backend: Backend[ArrayT], logits: ArrayT, chunks: Sequence[Chunk]
    ) -> StepOutputs:
        sequences = [chunk.sequence for chunk in chunks for _ in chunk.samples]
        if not sequences:
            return NO_OUTPUTS
        samples = [each for chunk in chunks for each in chunk.samples]
        self.histories.complete(sequences, samples)
        failures = {}
        for row, metadata in enumerate(samples):
            if metadata.output is not None:
                constrained = self._constrain(sequences[row], metadata, metadata.output)
                if isinstance(constrained, str):
                    failures[row] = constrained
                else:
                    samples[row] = constrained
        self._last = StepOutputs(sequences, backend.sample(logits, samples), failures)
        return self._last

    def _constrain(
        self, sequence: int, metadata: SamplingMetadata, output: list[int]
    ) -> SamplingMetadata | str:
        if output[-1:] == [PENDING_TOKEN]:
            # This step's forward pass is queued already, so the device works while we wait.
            if (token_id := self._last.token_of(sequence)) is None:
                return "the request failed in the step before"
            output = [*output[:-1], token_id]
        return self.grammars.constrain(sequence, metadata, output)
