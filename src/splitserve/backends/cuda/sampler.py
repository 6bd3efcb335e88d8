"""Sampling on the device. Tokens stay there for the next step, and come to the host meanwhile."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.backends.cuda.device import Device, upload
from splitserve.backends.cuda.kernels import sampling
from splitserve.backends.cuda.logits_processors import DeviceLogprobs, apply_bias_and_masks
from splitserve.backends.noise import noise_key
from splitserve.protocol.step import PENDING_TOKEN, SamplerOutput, SamplingMetadata

# Well inside float32's normal range, so that a parameter becomes neither zero nor infinite.
_TINY, _HUGE = 1e-37, 1e37


class DeviceSampler:
    def __init__(self, device: Device, max_rows: int) -> None:
        self._device = device
        self.sampled = torch.zeros(max_rows, dtype=torch.int32, device=device.place)

    def __call__(
        self, logits: Tensor, samples: Sequence[SamplingMetadata], pending: Sequence[int]
    ) -> Iterator[SamplerOutput]:
        """`pending` has, for each row, the placeholder for a pending token in its history."""
        device = self._device
        has_logprobs = any(each.logprobs is not None for each in samples)
        logprobs = DeviceLogprobs(device, logits, samples) if has_logprobs else None
        apply_bias_and_masks(device, logits, samples)
        if any(each.sampling.needs_history for each in samples):
            penalties, seen = (upload(device, each) for each in _penalties(samples, pending))
            sampling.apply_penalties(device, logits, penalties, seen, self.sampled)
        params = upload(device, _sampling_params(samples, logits.shape[1]))
        sampling.sample(device, self.sampled, logits, params)
        tokens = device.pinned(len(samples), torch.int32)
        tokens.copy_(self.sampled[: len(samples)], non_blocking=True)
        if logprobs:
            logprobs.compute(self.sampled)
        wait = device.compute.fence()

        def once_copied() -> Iterator[SamplerOutput]:
            wait()
            outputs = [
                SamplerOutput(None if t == sampling.NO_TOKEN else t) for t in tokens.tolist()
            ]
            if logprobs:
                logprobs.read(outputs)
            yield from outputs

        return once_copied()


def _sampling_params(samples: Sequence[SamplingMetadata], vocab_size: int) -> NDArray[np.int32]:
    records = []
    for each in samples:
        params = each.sampling
        if params.temperature == 0:
            records.append((0.0, 1.0, 0, (0, 0), math.inf))
            continue
        key = noise_key(params.seed, each.position)
        top_k = params.top_k if params.top_k < vocab_size else 0
        scale = _bounded(1 / params.temperature)
        min_p_gap = -math.log(params.min_p) / scale if params.min_p else math.inf
        halves = (key & 0xFFFFFFFF, key >> 32)
        records.append((scale, _bounded(params.top_p), top_k, halves, min_p_gap))
    return np.array(records, sampling.SAMPLING_PARAMS).view(np.int32).reshape(len(records), -1)


def _penalties(
    samples: Sequence[SamplingMetadata], pending: Sequence[int]
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    records, pairs, end = [], [], 0
    for row, each in enumerate(samples):
        params = each.sampling
        if not params.needs_history:
            continue
        history, last = np.array(each.history, np.int32), 0
        if each.history[-1:] == [PENDING_TOKEN]:
            history, last = history[:-1], pending[row]
        tokens, which = np.unique(history, return_inverse=True)
        times = np.bincount(which[each.prompt_length :], minlength=len(tokens))
        pairs.append(np.stack([tokens, times], axis=1))
        begin, end = end, end + len(tokens)
        costs = params.presence_penalty, params.frequency_penalty
        records.append((row, (begin, end), last, _bounded(params.repetition_penalty), *costs))
    penalties = np.array(records, sampling.PENALTY).view(np.int32).reshape(len(records), -1)
    return penalties, np.concatenate(pairs, dtype=np.int32)


def _bounded(value: float) -> float:
    return min(max(value, _TINY), _HUGE)
