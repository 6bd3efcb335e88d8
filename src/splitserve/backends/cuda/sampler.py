"""Sampling on the device. Tokens stay there for the next step, and come to the host meanwhile."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.backends.cuda.device import Device, Fence, upload
from splitserve.backends.cuda.kernels import sampling
from splitserve.backends.cuda.logits_processors import Scores, steer
from splitserve.backends.noise import noise_key
from splitserve.backends.scores import outputs_of
from splitserve.protocol.step import PENDING_TOKEN, SamplerOutput, SamplingMetadata

# Well inside float32's normal range, so that a setting becomes neither zero nor infinite.
_TINY, _HUGE = 1e-37, 1e37


class Sampler:
    def __init__(self, device: Device, max_draws: int) -> None:
        self._device = device
        self.sampled = torch.zeros(max_draws, dtype=torch.int32, device=device.place)

    def __call__(
        self, logits: Tensor, draws: Sequence[SamplingMetadata], pending: Sequence[int]
    ) -> Iterator[SamplerOutput]:
        """`pending` has, for each draw, what stands for a pending token in its history."""
        device = self._device
        is_scored = any(draw.logprobs is not None for draw in draws)
        scores = Scores(device, logits, draws) if is_scored else None
        steer(device, logits, draws)
        if any(draw.sampling.needs_history for draw in draws):
            penalties, seen = _penalties(draws, pending)
            sampling.penalise(
                device, logits, upload(device, penalties), upload(device, seen), self.sampled
            )
        sampling.pick(device, self.sampled, logits, upload(device, _picks(draws, logits.shape[1])))
        tokens = device.pinned(len(draws), torch.int32)
        tokens.copy_(self.sampled[: len(draws)], non_blocking=True)
        if scores:
            scores.measure(self.sampled)
        return _once_copied(tokens, scores, device.compute.fence())


def _once_copied(tokens: Tensor, scores: Scores | None, wait: Fence) -> Iterator[SamplerOutput]:
    wait()
    picks = outputs_of(tokens.tolist())
    if scores:
        scores.read(picks)
    yield from picks


def _picks(draws: Sequence[SamplingMetadata], vocab_size: int) -> NDArray[np.int32]:
    records = []
    for draw in draws:
        settings = draw.sampling
        if settings.temperature == 0:
            records.append((0.0, 1.0, 0, (0, 0), math.inf))
            continue
        key = noise_key(settings.seed, draw.position)
        top_k = settings.top_k if settings.top_k < vocab_size else 0
        coldness = _bounded(1 / settings.temperature)
        reach = -math.log(settings.min_p) / coldness if settings.min_p else math.inf
        halves = (key & 0xFFFFFFFF, key >> 32)
        records.append((coldness, _bounded(settings.top_p), top_k, halves, reach))
    return np.array(records, sampling.PICK).view(np.int32).reshape(len(records), -1)


def _penalties(
    draws: Sequence[SamplingMetadata], pending: Sequence[int]
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    records, pairs, end = [], [], 0
    for row, draw in enumerate(draws):
        settings = draw.sampling
        if not settings.needs_history:
            continue
        history, last = np.array(draw.history, np.int32), 0
        if draw.history[-1:] == [PENDING_TOKEN]:
            history, last = history[:-1], pending[row]
        tokens, which = np.unique(history, return_inverse=True)
        times = np.bincount(which[draw.prompt_length :], minlength=len(tokens))
        pairs.append(np.stack([tokens, times], axis=1))
        begin, end = end, end + len(tokens)
        costs = settings.presence_penalty, settings.frequency_penalty
        records.append((row, (begin, end), last, _bounded(settings.repetition_penalty), *costs))
    penalties = np.array(records, sampling.PENALTY).view(np.int32).reshape(len(records), -1)
    return penalties, np.concatenate(pairs, dtype=np.int32)


def _bounded(value: float) -> float:
    return min(max(value, _TINY), _HUGE)
