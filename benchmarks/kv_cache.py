"""Decode and prefill speed with `--kv-cache-dtype int8` and `fp8`, against exact KV.

The three take turns on the native back end, so each ratio is between neighbouring steps.
"""

import argparse

from msgspec.structs import replace

from benchmarks.cases import StepCase
from benchmarks.probe import cpu_name
from benchmarks.quantized import compare
from benchmarks.step import StepTimer, positive
from splitserve.errors import SplitserveError
from splitserve.models.footprint import cache_bytes
from splitserve.models.loader.source import find_model
from splitserve.runtime.resources.cpu_placement import find_cores


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kv_cache", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", choices=("int8", "fp8"), default=("int8", "fp8"))
    parser.add_argument("--threads", type=positive, default=find_cores().usable)
    parser.add_argument("--streams", type=positive, default=16)
    parser.add_argument("--context", type=positive, default=4000, help="tokens behind a decode")
    parser.add_argument("--chunk", type=positive, default=256, help="of a prompt, at that context")
    parser.add_argument("--rounds", type=positive, default=6, help="decode has 3 times more")
    args = parser.parse_args()
    if args.chunk > args.context:
        parser.error("--chunk must be at most --context")

    decode = StepCase(f"decode, {args.streams} streams", args.streams, 1, args.context)
    prefill = StepCase(f"prefill, {args.chunk} tokens", 1, args.chunk, args.context)
    timers = {}
    try:
        plain = find_model(args.model)
        if args.context > plain.spec.max_positions:
            parser.error(f"{args.model} has only {plain.spec.max_positions} positions")
        for name in (None, *args.formats):
            source, label = (
                replace(plain, spec=plain.spec.with_kv_quantization(name)),
                name or "bfloat16",
            )
            size = cache_bytes(source.spec, "bfloat16", args.context)
            print(f"{label}: a stream holds, and its hand-off moves, {size / 1e6:.1f} MB")
            timers[label] = StepTimer(source, "bfloat16", args.threads, [decode, prefill])
    except SplitserveError as error:
        parser.error(str(error))
    print(
        f"{args.model}, {timers['bfloat16'].backend.name}, {args.threads} threads of {cpu_name()}"
    )
    print(f"{'median (quartiles)':<34}{'tokens/s of a stream':<30}ratio")
    print(*compare(timers, decode, 3 * args.rounds), sep="\n")
    print(*compare(timers, prefill, args.rounds), sep="\n")


if __name__ == "__main__":
    main()
