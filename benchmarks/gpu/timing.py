"""Timing work on a device, and the limits that a step is compared with."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.gpu.bench import DTYPE, Bench
from benchmarks.gpu.results import Figure
from splitserve.backends.cuda.device import Device
from splitserve.config.parallel import Layout
from splitserve.models import footprint
from splitserve.models.spec import ModelSpec
from splitserve.models.windows import pairs_attended
from splitserve.planning.costs.work import stage_work
from splitserve.protocol.step import Chunk


@dataclass(frozen=True)
class Limits:
    bytes_per_s: float
    flops_per_s: float

    def memory_seconds(self, model: ModelSpec, chunks: Sequence[Chunk]) -> float:
        """To read every layer's weights, the head, and each sequence's cache once."""
        lengths = (chunk.start + len(chunk.token_ids) for chunk in chunks)
        caches = sum(footprint.cache_bytes(model, DTYPE, length) for length in lengths)
        weights = footprint.layers_bytes(model, DTYPE) + footprint.head_bytes(model, DTYPE)
        return (weights + caches) / self.bytes_per_s

    def matrix_seconds(self, model: ModelSpec, chunks: Sequence[Chunk]) -> float:
        """For every layer's matmuls on every token, and the head on the rows that are sampled.

        Attention counts only the pairs that causality allows. Norms and softmax count for nothing.
        """
        [work], flops = stage_work(model, Layout()), 0
        for chunk in chunks:
            tokens = len(chunk.token_ids)
            pairs = tokens * chunk.start + tokens * (tokens + 1) // 2
            flops += (
                tokens * work.token_flops
                + pairs_attended(work.windows, tokens, pairs) * work.pair_flops
            )
            flops += len(chunk.samples) * work.logit_flops
            if experts := work.experts:
                flops += tokens * 2 * experts.layers * experts.routing.top_k * experts.size
        return flops / self.flops_per_s


def measure_limits(bench: Bench) -> Limits:
    """The best of several tries, since a limit that is too low flatters the kernels."""
    device, model = bench.device, bench.source.spec
    # Not zeros: a GPU draws less power on them, and runs faster.
    random = partial(torch.randn, dtype=getattr(torch, DTYPE), device=device.place)
    source = random(min(footprint.layers_bytes(model, DTYPE), 2 << 30) // 2)
    target, size = source.clone(), 2 * model.hidden_size
    left, right = random(size, size), random(size, size)
    limits = Limits(
        bytes_per_s=max(
            source.nbytes / _best_seconds(device, source.sum),
            2 * source.nbytes / _best_seconds(device, lambda: target.copy_(source)),
        ),
        flops_per_s=2 * size**3 / _best_seconds(device, lambda: left @ right.T),
    )
    bench.record(Figure("measured bandwidth", limits.bytes_per_s / 1e9, "GB/s"))
    bench.record(Figure("measured matrix peak", limits.flops_per_s / 1e12, "TFLOP/s"))
    return limits


def graph_seconds(device: Device, run: Callable[[], object]) -> float:
    """The time of `run` as a CUDA graph: the median of five runs of six replays each.

    Nothing is flushed between replays, so whatever fits in L2 is read from there.
    """
    if device.interpreted:
        began = time.perf_counter()
        run()
        return time.perf_counter() - began
    run()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    for _ in range(3):
        graph.replay()
    samples = []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        for _ in range(6):
            graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1e3 / 6)
    return statistics.median(samples)


def _best_seconds(device: Device, run: Callable[[], object]) -> float:
    samples = []
    for _ in range(5):
        device.compute.fence()()
        began = time.perf_counter()
        for _ in range(10):
            run()
        device.compute.fence()()
        samples.append((time.perf_counter() - began) / 10)
    return min(samples)
