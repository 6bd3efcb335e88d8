"""Decode and prefill rates with quantised weights, as ratios to bfloat16's.

The formats are interleaved on the native back end, and a ratio is taken within each round. The
4-bit model is a GPTQ copy, rounded to the nearest, that is made in a temporary folder.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.cases import StepCase
from benchmarks.probe import Spread, cpu_name
from benchmarks.step import StepTimer
from splitserve.errors import SplitserveError
from splitserve.models.loader.checkpoint import open_weights
from splitserve.models.loader.files import read_json
from splitserve.models.loader.source import find_model
from splitserve.models.loader.tensors import modules
from splitserve.models.spec import ModelSource
from splitserve.models.weights import WeightArray
from splitserve.runtime.resources.cpu_placement import find_cores


def write_gptq(source: ModelSource, folder: Path, group_size: int) -> None:
    """For a Llama with no biases, such as SmolLM2."""
    weights, tensors = open_weights(source), {}
    for module in modules(source.spec).values():
        parts = {"weight": weights.floats(module.weight)}
        if module.weight.kind == "linear" and module.weight.layer is not None:
            parts = _pack(np.asarray(parts["weight"], np.float32), group_size)
        tensors |= {f"{module.path}.{key}": part.copy(order="C") for key, part in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": group_size, "sym": True}
    config = read_json(Path(source.folder, "config.json")) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))


def _pack(weight: WeightArray, group_size: int) -> dict[str, WeightArray]:
    outputs = len(weight)
    groups = weight.reshape(outputs, -1, group_size)
    scales = np.maximum(np.abs(groups).max(axis=2) / 7.5, 1e-6).astype(np.float16)
    codes = np.rint(groups / scales[..., None].astype(np.float32) + 8).clip(0, 15).astype(np.uint8)
    pairs = codes[..., ::2] | codes[..., 1::2] << 4
    return {
        "qweight": pairs.reshape(outputs, -1).view(np.int32).T,
        "qzeros": np.full((scales.shape[1], outputs // 8), 0x77777777, np.int32),
        "scales": scales.T,
    }


def compare(timers: dict[str, StepTimer], case: StepCase, rounds: int) -> Iterator[str]:
    """The first of `timers` is the baseline."""
    names = list(timers)
    rates: dict[str, list[float]] = {name: [] for name in names}
    for timer in timers.values():
        timer.time(case)  # commits the buffers
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            rates[name].append(case.sequences * case.tokens / timers[name].time(case).seconds)
    for name, taken in rates.items():
        ratios = Spread.of([a / b for a, b in zip(taken, rates[names[0]], strict=True)])
        yield f"{case.name:<24}{name:<28}{format(Spread.of(taken), '.1f'):<30}{ratios:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantized", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument(
        "--files", nargs="+", help="quantised copies of it, in place of int8, FP8 and 4 bits"
    )
    parser.add_argument("--group-size", type=int, choices=(32, 64, 128), default=64)
    parser.add_argument("--threads", type=int, default=find_cores().usable)
    parser.add_argument("--context", type=int, default=256, help="tokens behind a decode")
    parser.add_argument("--prompt", type=int, default=512, help="tokens in the prefill")
    parser.add_argument(
        "--rounds", type=int, default=12, help="of prefill; decode has 5 times more"
    )
    args = parser.parse_args()
    if min(args.threads, args.context, args.prompt, args.rounds) < 1:
        parser.error("every number must be at least 1")

    decode = StepCase(f"decode, context {args.context}", 1, 1, args.context)
    streams = StepCase(f"8 streams, context {args.context}", 8, 1, args.context)
    prefill = StepCase(f"prefill, {args.prompt} tokens", 1, args.prompt, args.prompt)
    try:
        with tempfile.TemporaryDirectory() as folder:
            sources = {"bfloat16": find_model(args.model)}
            if args.files:
                sources |= {Path(file).name: find_model(file) for file in args.files}
            else:
                spec = sources["bfloat16"].spec
                if any(x % args.group_size for x in (spec.hidden_size, spec.layers[0].ffn.size)):
                    parser.error(f"--group-size must divide the widths of {args.model}")
                write_gptq(sources["bfloat16"], Path(folder), args.group_size)
                sources |= {x: find_model(args.model, quantization=x) for x in ("int8", "fp8")}
                sources["4 bits"] = find_model(folder)
            timers = {
                name: StepTimer(source, "bfloat16", args.threads, [decode, streams, prefill])
                for name, source in sources.items()
            }
    except SplitserveError as error:
        parser.error(str(error))
    backend = timers["bfloat16"].backend
    print(f"{args.model}, {backend.name}, {args.threads} threads of {cpu_name()}")
    print(f"{'median (quartiles)':<52}{'tokens/s':<30}ratio")
    print(*compare(timers, decode, 5 * args.rounds), sep="\n")
    print(*compare(timers, streams, 5 * args.rounds), sep="\n")
    print(*compare(timers, prefill, args.rounds), sep="\n")


if __name__ == "__main__":
    main()
