"""A model's perplexity on a text file, as it is and with int8 weights or quantised KV.

Windows spread over the text run side by side on the native back end, a token at a time. Each is
scored from its second token on.
"""

import argparse
import math
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from benchmarks.cases import SAMPLING, StepCase
from benchmarks.step import StepTimer
from splitserve.config.model import DType
from splitserve.config.text_files import read_text
from splitserve.errors import SplitserveError
from splitserve.models.loader.source import find_model
from splitserve.models.spec import ModelSource
from splitserve.protocol.step import Chunk, SamplingMetadata
from splitserve.runtime.resources.cpu_placement import find_cores


def logits_by_position(
    source: ModelSource, dtype: DType, threads: int, windows: NDArray[np.int64]
) -> Iterator[NDArray[np.float32]]:
    """A row for each window, at every position but the last."""
    count, length = windows.shape
    case = StepCase("", count, 1, length)
    backend = StepTimer(source, dtype, threads, [case]).backend
    tables = np.arange(count * case.blocks_each).reshape(count, -1).tolist()
    for position in range(length - 1):
        draw = SamplingMetadata(SAMPLING, position + 1, length, [])
        tokens = windows[:, position].tolist()
        chunks = [Chunk(i, position, [tokens[i]], [tables[i]], [draw]) for i in range(count)]
        yield np.array(backend.forward(chunks))


def window_losses(
    source: ModelSource, dtype: DType, threads: int, windows: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Each window's mean negative log-likelihood."""
    count, length = windows.shape
    total = np.zeros(count)
    for position, logits in enumerate(logits_by_position(source, dtype, threads, windows)):
        logits -= logits.max(axis=1, keepdims=True)
        total += np.log(np.exp(logits).sum(axis=1)) - logits[range(count), windows[:, position + 1]]
    return total / (length - 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("text", help="a text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--threads", type=int, default=find_cores().usable)
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--length", type=int, default=256, help="tokens in a window")
    parser.add_argument("--kv-cache-dtype", nargs="+", choices=("int8", "fp8"), default=())
    args = parser.parse_args()
    if min(args.windows, args.length) < 2 or args.threads < 1:
        parser.error("--windows and --length must be at least 2, and --threads at least 1")
    try:
        text = read_text(args.text)
        source = find_model(args.model)
        others = {
            f"{name} KV": replace(source, spec=source.spec.with_kv_quantization(name))
            for name in args.kv_cache_dtype
        } or {"int8": find_model(args.model, quantization="int8")}
    except SplitserveError as error:
        parser.error(str(error))
    if args.length > source.spec.max_positions:
        parser.error(f"{args.model} has only {source.spec.max_positions} positions")

    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(source.folder).encode(text, verbose=False)
    stride = len(tokens) // args.windows
    if stride < args.length:
        parser.error(
            f"{args.text} has {len(tokens)} tokens, of {args.windows * args.length} needed"
        )
    windows = np.array(tokens[: stride * args.windows]).reshape(-1, stride)[:, : args.length]
    plain = window_losses(source, args.dtype, args.threads, windows)
    print(f"{args.model}, {args.windows} windows of {args.length} tokens")
    print(f"perplexity {math.exp(plain.mean()):.3f} in {args.dtype}")
    for name, other in others.items():
        losses = window_losses(other, args.dtype, args.threads, windows)
        rise = losses - plain
        print(
            f"perplexity {math.exp(losses.mean()):.3f} with {name}: "
            f"{math.expm1(rise.mean()):+.2%}, standard error "
            f"{rise.std(ddof=1) / math.sqrt(len(rise)):.2%}"
        )


if __name__ == "__main__":
    main()
