"""Drafts for a simulated instance. Each token is accepted at one given rate, if those before are.

They reach the core as a draft model's proposals do, so the real scheduler chooses their lengths.
Drafts from text take no time. A draft model's step takes its weights' share of the model's.
"""

import random

from msgspec.structs import replace

from splitserve.models.footprint import weight_bytes
from splitserve.protocol.launch import InstanceConfig
from splitserve.protocol.step import (
    CONFIDENCE_LEVELS,
    Chunk,
    Proposal,
    ProposalOrder,
    SamplerOutput,
)

_DRAFTED, _OTHER = SamplerOutput(0), SamplerOutput(1)


def with_simulated_drafts(config: InstanceConfig, rate: float | None) -> InstanceConfig:
    speculation = None if rate is None else config.scheduler.speculation
    speculation = speculation and replace(speculation, draft_model="simulated", reads_text=False)
    return replace(config, scheduler=replace(config.scheduler, speculation=speculation))


class SimulatedDrafts:
    def __init__(self, config: InstanceConfig, rate: float, seed: int) -> None:
        self._rate, self._random = rate, random.Random(seed)
        self._level = min(int(rate * CONFIDENCE_LEVELS), CONFIDENCE_LEVELS - 1)
        model = config.model.spec
        draft_bytes = weight_bytes(model.draft, config.dtype) if model.draft else 0
        self.time_share = draft_bytes / (weight_bytes(model, config.dtype) - draft_bytes)

    def sample(self, chunks: list[Chunk], draft_step_s: float) -> tuple[list[SamplerOutput], float]:
        """The step's outputs, and the time of the draft model's steps after its first."""
        lengths = [self._length(chunk.order) if chunk.order else 0 for chunk in chunks]
        steps, outputs = max(lengths, default=0), []
        for chunk, length in zip(chunks, lengths, strict=True):
            own = [_OTHER] * len(chunk.samples)
            accepted = 0
            while accepted < chunk.drafts and self._random.random() < self._rate:
                own[accepted], accepted = _DRAFTED, accepted + 1
            if length:
                proposal = Proposal(
                    [0] * length, [self._level] * length, steps, steps * draft_step_s
                )
                own[accepted] = replace(_OTHER, proposal=proposal)
            outputs += own
        return outputs, max(0, steps - 1) * draft_step_s

    def _length(self, order: ProposalOrder) -> int:
        lengths = range(1, order.model_steps)
        chance = order.rates[self._level]
        return next((n for n in lengths if chance**n < order.least_chance), order.model_steps)
