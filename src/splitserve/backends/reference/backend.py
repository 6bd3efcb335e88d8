"""The `reference` back end."""

from collections.abc import Sequence

import torch

from splitserve.backends.base import BackendSetup, Floats, ModelBuilder
from splitserve.backends.reference.ops import ReferenceOps
from splitserve.backends.reference.sampler import sample_row
from splitserve.backends.scores import with_scores
from splitserve.protocol.step import Chunk, SamplerOutput, SamplingMetadata


class ReferenceBackend:
    name = "reference"
    kv_format = "keys-values/token/dim"

    def __init__(self, setup: BackendSetup, build_model: ModelBuilder) -> None:
        self._threads = setup.threads
        self._ops = ReferenceOps(setup)
        self._model = build_model(self._ops)

    def forward(self, chunks: Sequence[Chunk], residual: Floats | None = None) -> Floats:
        if torch.get_num_threads() != self._threads:  # OpenMP keeps a count for each caller
            torch.set_num_threads(self._threads)
        with torch.inference_mode():
            self._ops.begin_step(chunks, residual)
            result: Floats = self._model().numpy()
        return result

    def sample(self, logits: Floats, draws: Sequence[SamplingMetadata]) -> Sequence[SamplerOutput]:
        rows = zip(logits, draws, strict=True)
        return with_scores(logits, draws, lambda: [sample_row(row, draw) for row, draw in rows])
