"""Time and memory as a job grows tenfold: to 1,000 streams, and to a prompt of 32,000 tokens."""

import argparse
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import uvloop

from benchmarks.client import time_streams
from benchmarks.deployed import plain_server
from benchmarks.probe import cpu_name
from benchmarks.targets import TargetCheck, conclude
from testkit.checkpoints import make_llama, random_prompt
from testkit.oracle import oracle
from testkit.server import Server

GROWTH = 10
STREAMS, PROMPT_TOKENS = 1000, 32_000
NOISE = 1.2

_FLAGS = ("--dtype=float32", "--max-model-len=32768", "--max-num-seqs=1024", "--mode=split")


class Cost(NamedTuple):
    seconds: float
    memory_mb: float  # the growth of every process's peak


def many_streams(server: Server, model: str, count: int) -> float:
    return uvloop.run(time_streams(server.url, count, 64, 64))


def long_prompt(server: Server, model: str, length: int) -> float:
    prompt, began = random_prompt(length, 0), time.monotonic()
    body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    reply = server.http.post("/v1/completions", json=body | {"return_token_ids": True}, timeout=600)
    seconds = time.monotonic() - began
    output = reply.raise_for_status().json()["choices"][0]["token_ids"]
    logits = oracle(model).logits(prompt + output[:-1])[-len(output) :]
    if (logits.max(axis=1) - logits[np.arange(len(output)), output]).max() > 1e-3:
        raise SystemExit(f"after {length} tokens, transformers has another answer than {output}")
    return seconds


def cost_of(job: Callable[[Server, str, int], float], model: str, size: int) -> Cost:
    """On a fresh server, so that no earlier job's memory is there to be used again."""
    with plain_server(model, *_FLAGS) as server:
        job(server, model, 2)
        pids = [server.process.pid, *(each.pid for each in server.descendants())]
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # the peak begins again from here
        before_mb = _peak_mb(pids)
        seconds = job(server, model, size)
        cost = Cost(seconds, _peak_mb(pids) - before_mb)
        server.wait_until_idle()
    return cost


def checks(name: str, costs: list[tuple[Cost, Cost]], work_growth: float) -> list[TargetCheck]:
    found = []
    for field, growth in zip(Cost._fields, (work_growth, GROWTH), strict=True):
        small, large = (statistics.median(getattr(c[i], field) for c in costs) for i in (0, 1))
        figure = f"{small:.3g} to {large:.3g}, or {large / small:.1f} times"
        target = f"{growth:.0f} times, and a fifth for noise"
        found.append(
            TargetCheck(f"{name}: {field}", figure, target, large <= NOISE * growth * small)
        )
    return found


def prompt_flops(model: str, tokens: int) -> float:
    """Attention's share grows with the square of the length."""
    from transformers import AutoModel

    decoder = AutoModel.from_pretrained(model)
    config, layers = decoder.config, decoder.layers
    pair = 4 * len(layers) * config.num_attention_heads * config.head_dim
    return 2 * tokens * sum(each.numel() for each in layers.parameters()) + pair * tokens**2 / 2


def _peak_mb(pids: list[int]) -> float:
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return sum(int(text.partition("VmHWM:")[2].split()[0]) for text in statuses) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = range(parser.parse_args().rounds)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch's spinning threads would starve workers
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    print(f"{cpu_name()}: a two-layer model with random weights, split", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        model = make_llama(folder, num_hidden_layers=2, max_position_embeddings=32768)
        flops = prompt_flops(model, PROMPT_TOKENS) / prompt_flops(model, PROMPT_TOKENS // GROWTH)
        found = []
        for name, job, size, work_growth in (
            (f"to {STREAMS:,} streams", many_streams, STREAMS, GROWTH),
            (f"to {PROMPT_TOKENS:,} tokens", long_prompt, PROMPT_TOKENS, flops),
        ):
            costs = [
                (cost_of(job, model, size // GROWTH), cost_of(job, model, size)) for _ in rounds
            ]
            found += checks(name, costs, work_growth)
    conclude(found)


if __name__ == "__main__":
    main()
