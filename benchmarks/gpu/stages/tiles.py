"""Attention's default tilings, against each that differs from one in a single setting.

A figure is a tiling's speed over the default's, as the geometric mean of a few shapes. One that is
clearly above 1 belongs in `attention_tilings`. Tilings are compiled side by side first.
"""

import multiprocessing
import os
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import torch
from triton.runtime.errors import OutOfResources

from benchmarks.gpu.attention import attention_call, attention_params
from benchmarks.gpu.bench import DTYPE, Bench
from benchmarks.gpu.harness import Case
from benchmarks.gpu.results import Figure
from benchmarks.gpu.timing import graph_seconds
from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.gpu import Gpu
from splitserve.backends.cuda.kernels.attention_tilings import AttentionTiling, attention_tilings
from splitserve.models.spec import ModelSpec

Tilings = tuple[AttentionTiling, AttentionTiling]


def run(bench: Bench) -> None:
    device, model, cases = bench.device, bench.source.spec, _cases(bench)
    decode, prefill = defaults = attention_tilings(
        device, attention_params(model), getattr(torch, DTYPE)
    )
    trials = [("decode", name, (each, prefill)) for name, each in _neighbours(decode)]
    trials += [("prefill", name, (decode, each)) for name, each in _neighbours(prefill)]
    trials = [trial for trial in trials if bench.wants(f"{trial[0]}, {trial[1]}")]
    processes = min(12, len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        fitting = list(
            pool.map(partial(_compile, model, bench.on_gpu), [tilings for *_, tilings in trials])
        )

    def times_us(phase: str, tilings: Tilings) -> list[float]:
        calls = (attention_call(device, model, case, tilings) for case in cases[phase])
        return [1e6 * graph_seconds(device, call) for call in calls]

    usual = {phase: times_us(phase, defaults) for phase in {phase for phase, *_ in trials}}
    for (phase, name, tilings), fits in zip(trials, fitting, strict=True):
        if fits:
            times = times_us(phase, tilings)
            speed = statistics.geometric_mean(usual[phase]) / statistics.geometric_mean(times)
            note = " ".join(f"{each:.1f}" for each in times) + " us"
            bench.record(Figure(f"{phase}, {name}", speed, "x the default", note=note))


def _cases(bench: Bench) -> dict[str, list[Case]]:
    batches = [1024], [32768], [4096] * 8, [1024] * 64, range(100, 3000, 29)
    contexts = ([*map(bench.scaled, each[: bench.scaled(len(each))])] for each in batches)
    spans = (tuple(map(bench.scaled, each)) for each in ((0, 512), (0, 4096), (32000, 50)))
    return {
        "decode": [Case("", each) for each in contexts],
        "prefill": [Case("", prompts=[span]) for span in spans],
    }


def _neighbours(tiling: AttentionTiling) -> Iterator[tuple[str, AttentionTiling]]:
    fields = ["keys", "programs_per_processor", "fewest_keys"]
    changes = []
    if tiling.on_hopper:  # whose warps follow from its rows, and whose stages are fixed
        yield "in plain Triton", replace(tiling, on_hopper=False)
    else:
        fields.append("warps")
        changes += [("stages", tiling.stages + step) for step in (-1, 1)]
    for field in fields:
        changes += [(field, int(getattr(tiling, field) * factor)) for factor in (0.5, 2)]
    for field, value in changes:
        if value:
            yield f"{field} {value}", replace(tiling, **{field: value})


def _compile(model: ModelSpec, on_gpu: bool, tilings: Tilings) -> bool:
    """Whether the kernels fit on this GPU."""
    try:
        attention_call(
            Gpu(0) if on_gpu else Device(), model, Case("", prompts=[(0, 64)]), tilings
        )()
    except OutOfResources:
        return False
    return True
