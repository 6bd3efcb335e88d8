"""Sampling on the device. Tokens stay there for the next step, and come to the host meanwhile."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.backends.cuda.device import Device, upload
from splitserve.backends.cuda.kernels import sampling
from splitserve.backends.cuda.logits_processors import DeviceLogprobs, apply_bias_and_masks
from splitserve.backends.cuda.token_counts import TokenCounts
from splitserve.backends.noise import noise_key
from splitserve.protocol.request import Sampling
from splitserve.protocol.step import SamplerOutput, SamplingMetadata

# Well inside float32's normal range, so that a parameter becomes neither zero nor infinite.
_TINY, _HUGE = 1e-37, 1e37


class DeviceSampler:
    def __init__(self, device: Device, max_rows: int, vocab_size: int) -> None:
        """On a rank that only reads `sampled`, a `vocab_size` of 0 saves the memory."""
        self._device = device
        self.sampled = torch.zeros(max_rows, dtype=torch.int32, device=device.place)
        self._counts = TokenCounts(device, max_rows, vocab_size)
        self._workspace = sampling.new_workspace(device, max_rows, vocab_size)

    def __call__(
        self, logits: Tensor, samples: Sequence[SamplingMetadata], pending: Sequence[int]
    ) -> Iterator[SamplerOutput]:
        """`pending` has, for each row, the placeholder for a pending token in its history."""
        device = self._device
        has_logprobs = any(each.logprobs is not None for each in samples)
        logprobs = DeviceLogprobs(device, logits, samples) if has_logprobs else None
        apply_bias_and_masks(device, logits, samples)
        params = upload(device, _sampling_params(samples, logits.shape[1]))
        self._counts.penalise(logits, samples, pending, params, self.sampled)
        sampling.sample(device, self.sampled, self._workspace, logits, params)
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
    packed = bytearray().join(map(_packed, [each.sampling for each in samples]))
    records = np.frombuffer(packed, sampling.SAMPLING_PARAMS)
    positions = np.array([each.position for each in samples], np.uint64)
    records["key"] = noise_key(records["key"], positions)
    records["top_k"] *= records["top_k"] < vocab_size
    return records.view(np.int32)


@lru_cache(maxsize=4096)
def _packed(params: Sampling) -> bytes:
    """A `SAMPLING_PARAMS` record, with the seed for its key."""
    scale = _bounded(1 / params.temperature) if params.temperature else 0.0
    gap = -math.log(params.min_p) / scale if params.min_p and scale else math.inf
    limits = _bounded(params.top_p), min(params.top_k, 2**31 - 1), gap if gap < _HUGE else math.inf
    costs = _bounded(params.repetition_penalty), params.presence_penalty, params.frequency_penalty
    return np.array((scale, *limits, params.seed, *costs), sampling.SAMPLING_PARAMS).tobytes()


def _bounded(value: float) -> float:
    return min(max(value, _TINY), _HUGE)
