"""The `reference` back end."""

from collections.abc import Sequence

import torch

from splitserve.backends.base import BackendSetup, Floats
from splitserve.backends.reference.ops import ReferenceOps
from splitserve.backends.reference.sampler import sample_row
from splitserve.models.weights import WeightLoader
from splitserve.protocol.step import Chunk, SamplerOutput, SamplingMetadata


class ReferenceBackend:
    name = "reference"
    kv_format = "keys-values/token/dim"

    def __init__(self, setup: BackendSetup, load_weights: WeightLoader) -> None:
        self._threads = setup.threads
        self._ops = ReferenceOps(setup)
        self._model = self._ops.compile(load_weights())

    def forward(self, chunks: Sequence[Chunk], residual: Floats | None = None) -> Floats:
        if torch.get_num_threads() != self._threads:  # OpenMP keeps a count for each caller
            torch.set_num_threads(self._threads)
        with torch.inference_mode():
            self._ops.begin_step(chunks, residual)
            result: Floats = self._model().numpy()
        return result

    def sample(self, logits: Floats, samples: Sequence[SamplingMetadata]) -> list[SamplerOutput]:
        return [sample_row(*row) for row in zip(logits, samples, strict=True)]
