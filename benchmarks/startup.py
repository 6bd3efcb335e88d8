"""The time from `splitserve serve MODEL` to its first token, and the memory that it then holds.

Memory is PSS, which counts a shared page once. Only the few KV blocks that one short request
wrote are in it. One start before those that count fills the page cache and Python's bytecode cache.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from splitserve.models.loader.source import find_model
from testkit.server import Server

TARGET = "for a 1 GB GGUF file: 5 s, and workers within 1.2 times the file"


class Start(NamedTuple):
    seconds: float
    cpu_seconds: float
    front_end_bytes: float
    workers_bytes: float


def measure(model: str, *flags: str) -> Start:
    began = time.monotonic()
    with Server(model, *flags, env={"PYTHONDONTWRITEBYTECODE": ""}) as server:
        _complete(server, "A", 1)
        seconds = time.monotonic() - began
        processes = [psutil.Process(server.process.pid), *server.descendants()]
        cpu_seconds = sum(sum(each.cpu_times()[:2]) for each in processes)
        # A longer prompt reaches more of a model's experts.
        _complete(server, " ".join(map(str, range(0, 4000, 97))), 8)
        front_end, *workers = (each.memory_full_info().pss for each in processes)
        return Start(seconds, cpu_seconds, front_end, sum(workers))


def _complete(server: Server, prompt: str, tokens: int) -> None:
    body = {"model": server.model, "prompt": prompt, "max_tokens": tokens}
    server.http.post("/v1/completions", json=body).raise_for_status()


def weights_bytes(model: str) -> int:
    source = find_model(model)
    pattern = (source.gguf_file or "*.safetensors").replace("-00001-of-", "-*-of-")
    return sum(file.stat().st_size for file in Path(source.folder).glob(pattern))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=3, help="other flags go to the server")
    args, flags = parser.parse_known_args()
    size = weights_bytes(args.model)
    _, *starts = (measure(args.model, *flags) for _ in range(args.runs + 1))
    start = Start(*map(statistics.median, zip(*starts, strict=True)))
    print(f"{args.model}: {size / 1e6:.0f} MB; medians of {args.runs}; the target {TARGET}")
    print(f"first token after {start.seconds:.2f} s, and {start.cpu_seconds:.2f} s of CPU")
    print(f"front end: {start.front_end_bytes / 1e6:.0f} MB")
    ratio = start.workers_bytes / size
    print(f"workers: {start.workers_bytes / 1e6:.0f} MB, {ratio:.2f} times the weights' files")


if __name__ == "__main__":
    main()
