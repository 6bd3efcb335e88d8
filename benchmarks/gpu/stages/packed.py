"""The cases of `steps`, with weights that stay packed on the GPU."""

import gc

from msgspec.structs import replace

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.harness import Harness
from benchmarks.gpu.stages.steps import record_steps, step_cases
from benchmarks.gpu.timing import measure_limits
from splitserve.models.spec import Quantization

_SCHEMES = {
    "4-bit": Quantization(method="gptq", bits=4, group_size=128),
    "int8": Quantization(method="int8", bits=8),
}


def run(bench: Bench) -> None:
    limits = None
    for label, scheme in _SCHEMES.items():
        if cases := step_cases(bench, f"{label} "):
            limits = limits or measure_limits(bench)
            source = replace(bench.source, spec=replace(bench.source.spec, quantization=scheme))
            record_steps(bench, Harness(source, bench.device, cases), cases, limits)
            gc.collect()  # so that the next has its memory
