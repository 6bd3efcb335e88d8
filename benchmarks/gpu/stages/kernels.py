"""Single kernels on the shapes at which aiconfigurator timed vLLM's, and timed as it does.

Its collector replays a CUDA graph, and flushes nothing. For attention the graph is one layer's
write of K and V, with no RoPE, and its attention, over scattered blocks. For a matmul it is six
copies of the weights, one after another, so that L2 holds few of them.
"""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.gpu.attention import attention_call
from benchmarks.gpu.bench import DTYPE, Bench, SkippedError
from benchmarks.gpu.harness import Case
from benchmarks.gpu.results import Figure
from benchmarks.gpu.timing import graph_seconds
from splitserve.backends.cuda.weights import DeviceWeights
from splitserve.models.weights import Dense, LinearWeights

_WEIGHT_COPIES = 6
# The sample that runs by default: (sequences, tokens of each), and a matmul's rows.
_DECODES = {(1, 1024), (1, 8192), (1, 32768), (8, 1024), (8, 8192), (32, 1024), (32, 4096)}
_DECODES |= {(64, 1024), (64, 4096), (128, 2048), (256, 1024)}
_PREFILLS = {(1, 512), (1, 1024), (1, 2048), (1, 4096), (1, 16384), (8, 1024)}
_MATMUL_ROWS = (1, 64, 4096)


class _Shape(NamedTuple):
    name: str
    is_usual: bool
    their_ms: float
    our_seconds: Callable[[], float]


def run(bench: Bench) -> None:
    if not bench.settings.data:
        raise SkippedError("it needs --data")
    for kind, shapes, target in (
        ("decode attention", _decodes(bench), 1.0),
        ("prefill attention", _prefills(bench), 0.85),
        ("matmul", _matmuls(bench), None),
    ):
        speeds = []
        for shape in shapes:
            if bench.wants(name := f"{kind} {shape.name}", is_usual=shape.is_usual):
                our_ms = 1e3 * shape.our_seconds()
                speeds.append(shape.their_ms / our_ms)
                note = f"{1e3 * our_ms:.1f} us; vLLM {1e3 * shape.their_ms:.1f}"
                bench.record(Figure(name, speeds[-1], "x vLLM's speed", note=note))
        if speeds:
            mean, note = statistics.geometric_mean(speeds), f"geometric mean of {len(speeds)}"
            bench.record(Figure(kind, mean, "x vLLM's speed", at_least=target, note=note))


def _decodes(bench: Bench) -> Iterator[_Shape]:
    for count, step, their_ms in _attention_rows(bench, "generation", "step"):
        case = Case(f"{count}x{step + 1}", [step + 1] * count)
        is_usual = (count, step + 1) in _DECODES
        yield _Shape(case.name, is_usual, their_ms, partial(_attention_seconds, bench, case))


def _prefills(bench: Bench) -> Iterator[_Shape]:
    for count, tokens, their_ms in _attention_rows(bench, "context", "isl"):
        case = Case(f"{count}x{tokens}", prompts=[(0, tokens)] * count)
        is_usual = (count, tokens) in _PREFILLS
        yield _Shape(case.name, is_usual, their_ms, partial(_attention_seconds, bench, case))


def _matmuls(bench: Bench) -> Iterator[_Shape]:
    """Those of the model's fused matrices whose shapes were measured."""
    model = bench.source.spec
    weights = {each.name: each for each in model.weights() if each.layer == 0}
    for names in (("query", "key", "value"), ("attention_out",), ("gate", "up"), ("down",)):
        parts = [weights[name] for name in names if name in weights]
        n, k = sum(len(part.outputs) for part in parts), len(parts[0].inputs)
        for m, their_ms in measured_rows(bench, "gemm", ["m"], gemm_dtype=DTYPE, n=n, k=k):
            our_seconds = partial(_matmul_seconds, bench, m, n, k)
            yield _Shape(f"{m}x{n}x{k}", m in _MATMUL_ROWS, their_ms, our_seconds)


def _attention_seconds(bench: Bench, case: Case) -> float:
    return graph_seconds(bench.device, attention_call(bench.device, bench.source.spec, case))


def _matmul_seconds(bench: Bench, m: int, n: int, k: int) -> float:
    device, dtype = bench.device, getattr(torch, DTYPE)
    noise = np.random.default_rng(0).normal(0, 0.02, 2 * n + k).astype(np.float32)
    values = np.lib.stride_tricks.sliding_window_view(noise, k, writeable=True)[: 2 * n : 2]
    weights, parts = DeviceWeights(device, dtype), [LinearWeights(Dense(values))]
    matmuls = [weights.matmul(parts, m) for _ in range(_WEIGHT_COPIES)]
    x = torch.randn(m, k, dtype=dtype, device=device.place)

    def multiply() -> None:
        for matmul in matmuls:
            matmul(x)

    return graph_seconds(device, multiply) / _WEIGHT_COPIES


def _attention_rows(bench: Bench, phase: str, length: str) -> list[tuple]:
    mixer = bench.source.spec.layers[0].mixer
    return measured_rows(
        bench,
        f"{phase}_attention",
        ["batch_size", length],
        num_heads=mixer.num_heads,
        num_key_value_heads=mixer.num_kv_heads,
        head_dim=mixer.head_dim,
        window_size=mixer.cache.window or 0,
        kv_cache_dtype=DTYPE,
    )


def measured_rows(bench: Bench, table: str, columns: list[str], **equal: object) -> list[tuple]:
    """The `columns` and then the latency, in order, for the rows that have these values."""
    from pyarrow import parquet  # not at the top, so that a run without --data needs none

    path = Path(bench.settings.data, "h100_kernels", f"{table}_perf.parquet")
    filters = [(column, "==", value) for column, value in equal.items()]
    rows = parquet.read_table(path, filters=filters).to_pylist()
    return sorted(tuple(row[column] for column in (*columns, "latency")) for row in rows)
