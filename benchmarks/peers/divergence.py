"""KL divergence from the unquantised model on GGUF files: ours against llama.cpp's.

`llama-perplexity` cuts a text into windows, and saves the tokens and its log-probabilities in the
second half of each. transformers, in float32, and our native back end score the same tokens.
Only our own logits are computed again by a second run.
"""

import argparse
import hashlib
import itertools
import math
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

from benchmarks.peers.install import PeerEnvironment, Unavailable
from benchmarks.peers.isolation import require_no_route, run_isolated
from benchmarks.peers.model_files import GGUF_TYPES, Command, ModelFiles
from benchmarks.perplexity import logits_by_position
from benchmarks.targets import TargetCheck, conclude
from splitserve.errors import SplitserveError
from splitserve.models.loader.source import find_model
from splitserve.runtime.resources.cpu_placement import find_cores
from testkit.checkpoints import SMOLLM

TARGET = 1.05
_SAVED_RANGE = 16  # llama.cpp's file raises lower logits to the highest less this
_CHARACTERS_IN_TOKEN = 4

Floats = NDArray[np.float32]
Tokens = NDArray[np.int64]


def read_llama_logits(path: Path) -> tuple[Tokens, Floats]:
    """Tokens by window, and log-probabilities by window, scored position and token."""
    with path.open("rb") as file:
        length, vocab, count = np.fromfile(file, "<i4", 3, offset=len("_logits_")).tolist()
        tokens = np.fromfile(file, "<i4", count * length).reshape(count, length)
        row = np.dtype(
            [("scale", "<f4", 1), ("low", "<f4", 1), ("codes", "<u2", vocab + vocab % 2)]
        )
        rows = np.fromfile(file, row).reshape(count, length - 1 - length // 2)
    return tokens.astype(np.int64), rows["codes"][..., :vocab] * rows["scale"] + rows["low"]


def as_saved(logits: Floats) -> Floats:
    """Log-probabilities, with the floor that llama.cpp's have, so that all are treated alike."""
    logits = logits - logits.max(axis=-1, keepdims=True)
    total = np.exp(logits).sum(axis=-1, keepdims=True)
    return np.maximum(logits, -_SAVED_RANGE) - np.log(total)


def divergence(base: Floats, other: Floats) -> float:
    """The mean over rows of log-probabilities.

    The terms q - p sum to nothing in a whole distribution. Here they cancel the mass that the
    floor adds, which is as large as an 8-bit file's divergence.
    """
    excess = other - base
    return float((np.exp(base) * (np.expm1(excess) - excess)).sum(axis=-1).mean())


def ratio_of_means(ours: NDArray[np.float64], theirs: NDArray[np.float64]) -> tuple[float, float]:
    """With its standard error, from pairs."""
    ratio = ours.mean() / theirs.mean()
    return ratio, (ours - ratio * theirs).std(ddof=1) / math.sqrt(len(ours)) / theirs.mean()


def _text(windows: int, length: int) -> str:
    """Passages from all over Python's language reference, about twice as many as are needed."""
    whole = " ".join(topics.values())
    starts = range(0, len(whole), len(whole) // (2 * windows))
    return "\n\n".join(whole[start : start + _CHARACTERS_IN_TOKEN * length] for start in starts)


def _llama_logits(files: ModelFiles, kind: str, args: argparse.Namespace) -> tuple[Tokens, Floats]:
    text = _text(args.windows, args.length)

    def command(target: Path) -> Command:
        (prompt := target.with_name("text.txt")).write_text(text)
        program = PeerEnvironment(files.folder, "llama.cpp").program("llama-perplexity")
        sizes = f"--ctx-size {args.length} --chunks {args.windows} --threads {args.threads}"
        paths = ["--model", files.gguf(kind), "--file", prompt, "--save-all-logits", target]
        return [program, *paths, *sizes.split(), "--batch-size", "512", "--no-warmup"]

    name = f"{kind}-{args.windows}x{args.length}-{_digest(text.encode())}.bin"
    return read_llama_logits(files.cached("logits", name, command))


def _base_logits(files: ModelFiles, tokens: Tokens, threads: int) -> Floats:
    name = f"{files.model.digest}-{len(tokens)}-{_digest(tokens.tobytes())}.npy"
    if not (path := files.folder / "logits" / name).exists():
        import torch
        from transformers import AutoModelForCausalLM, logging

        logging.disable_progress_bar()
        torch.set_num_threads(threads)
        model = AutoModelForCausalLM.from_pretrained(files.model.folder, dtype=torch.float32)
        scored = torch.arange(tokens.shape[1] // 2, tokens.shape[1] - 1)
        with torch.inference_mode():
            batches = torch.from_numpy(tokens).split(4)
            logits = torch.cat([model(each, logits_to_keep=scored).logits for each in batches])
        np.save(unfinished := path.with_suffix(".part.npy"), as_saved(logits.numpy()))
        unfinished.replace(path)
    return np.load(path, mmap_mode="r")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _compare(files: ModelFiles, kind: str, args: argparse.Namespace) -> TargetCheck:
    tokens, llama = _llama_logits(files, kind, args)
    base = _base_logits(files, tokens, args.threads)
    theirs = np.array(list(map(divergence, base, llama)))
    print(f"{kind}: llama.cpp {theirs.mean():.5f}", flush=True)
    steps = logits_by_position(find_model(files.gguf(kind)), args.dtype, args.threads, tokens)
    logits = np.stack(list(itertools.islice(steps, args.length // 2, None)), axis=1)
    ours = np.array(list(map(divergence, base, map(as_saved, logits))))
    ratio, error = ratio_of_means(ours, theirs)
    figure = (
        f"{ours.mean():.5f} against {theirs.mean():.5f} on {math.prod(base.shape[:2]):,} tokens: "
        f"{ratio:.3f} times, standard error {error:.3f}"
    )
    print(f"{kind}: {figure}", flush=True)
    return TargetCheck(kind, figure, f"at most {TARGET}", ratio <= TARGET)


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--gguf", nargs="+", default=GGUF_TYPES, help="llama-quantize's types")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--threads", type=int, default=find_cores().usable)
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=128, help="tokens in a window")
    parser.add_argument("--folder", type=Path, default=".peers", help="as for benchmarks.peers")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.windows < 2 or not 4 <= args.length <= 512 or args.threads < 1:
        parser.error("it needs at least 2 windows of 4 to 512 tokens, and a thread")
    try:
        files = ModelFiles(args.folder.absolute(), find_model(args.model))
        if args.inside:
            require_no_route()
            conclude([_compare(files, kind, args) for kind in args.gguf])
        PeerEnvironment(files.folder, "llama.cpp").install(print)
        os.environ["HF_HUB_OFFLINE"] = "1"
        sys.exit(run_isolated([sys.executable, "-m", __spec__.name, *sys.argv[1:], "--inside"]))
    except (SplitserveError, Unavailable, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
