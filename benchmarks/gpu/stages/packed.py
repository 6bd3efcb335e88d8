"""Quantised weights and KV on the GPU: the cases of `steps`, and each block format's kernels."""

import gc
from functools import cache, partial
from operator import itemgetter

import numpy as np
import torch
from msgspec.structs import replace

from benchmarks.gpu.bench import DTYPE, Bench
from benchmarks.gpu.harness import Harness
from benchmarks.gpu.results import Figure
from benchmarks.gpu.schemes import quantised
from benchmarks.gpu.stages.steps import record_steps, step_cases
from benchmarks.gpu.timing import Limits, graph_seconds, measure_limits
from splitserve.backends.cuda.kernels.embedding import embed
from splitserve.backends.cuda.kernels.matmul import PackedMatmul
from splitserve.backends.cuda.weights import DeviceWeights
from testkit.block_formats import FORMATS, random_matrix

_USUAL_FORMATS = ("Q4_0", "Q8_0", "Q4_K", "Q6_K", "IQ4_XS", "FP4 MX", "FP4 NV")
_USUAL_FORMATS += ("FP8 by channel", "FP8 by block")
_DISTINCT_ROWS = 97
_MOST_ERROR, _MOST_FP8_ERROR = 1.0, 4.0  # percent. Rounding activations to E4M3 costs about 2.7.


def run(bench: Bench) -> None:
    limits = cache(partial(measure_limits, bench))
    for name in FORMATS:
        if bench.wants(f"{name} kernels", is_usual=name in _USUAL_FORMATS):
            _record_kernels(bench, name, limits())
    for label in ("4-bit", "int8", "FP8"):
        if cases := step_cases(bench, f"{label} "):
            limits()  # while there is memory for it
            harness = Harness(quantised(bench.source, label), bench.device, cases)
            record_steps(bench, harness, cases, limits())
            del harness
            gc.collect()  # so that the next has its memory
    for name in ("fp8", "int8"):
        if cases := step_cases(bench, f"{name} KV "):
            limits()
            source = replace(bench.source, spec=bench.source.spec.with_kv_quantization(name))
            record_steps(bench, Harness(source, bench.device, cases), cases, limits())
            gc.collect()


def _record_kernels(bench: Bench, name: str, limits: Limits) -> None:
    """With a matrix of the head's shape, which is too large for L2, against numpy's values."""
    device, model, dtype = bench.device, bench.source.spec, getattr(torch, DTYPE)
    distinct = random_matrix(name, _DISTINCT_ROWS, model.hidden_size, np.random.default_rng(0))
    rows = np.arange(model.vocab_size) % _DISTINCT_ROWS
    matrix = DeviceWeights(device, dtype).matrix([distinct.map_rows(itemgetter(rows))])
    floats, matmul = (
        torch.from_numpy(distinct.floats()).to(device.place),
        PackedMatmul(device, matrix, None),
    )

    def record_error(case: str, result: torch.Tensor, exact: torch.Tensor, most: float) -> None:
        errors = (result - exact).norm(dim=1) / exact.norm(dim=1)
        bench.record(Figure(f"{name} {case}, error", 100 * float(errors.max()), "%", at_most=most))

    for count in map(bench.scaled, (1, 64, 512, 2048)):
        x, case = torch.randn(count, matrix.inputs, dtype=dtype, device=device.place), f"x{count}"
        most = _MOST_FP8_ERROR if matrix.fp8_arithmetic else _MOST_ERROR
        record_error(case, matmul(x), (x.float() @ floats.T)[:, rows], most)
        seconds = graph_seconds(device, partial(matmul, x))
        least, unit = max(
            ((matrix.codes.nbytes + matrix.words.nbytes) / limits.bytes_per_s, "% of bandwidth"),
            (2 * x.numel() * matrix.outputs / limits.flops_per_s, f"% of {DTYPE}'s peak"),
        )
        bench.record(
            Figure(f"{name} {case}", 100 * least / seconds, unit, note=f"{1e6 * seconds:.0f} us")
        )
    tokens = torch.randint(matrix.outputs, (len(x),), dtype=torch.int32, device=device.place)
    look_up = partial(embed, device, x, matrix, 0, None, tokens, tokens, tokens)
    bench.record(Figure(f"{name} lookup x{len(x)}", 1e6 * graph_seconds(device, look_up), "us"))
    record_error("lookup", x, floats[tokens % _DISTINCT_ROWS], _MOST_ERROR)
