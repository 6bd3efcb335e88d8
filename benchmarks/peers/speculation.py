"""Speculation against --no-speculation and against llama.cpp's, on chats that end by themselves.

Systems take turns on each prompt. Ours must all write the same text, and each request has a salt
of its own, so that no earlier answer drafts for it.
"""

import argparse
import contextlib
import json
import os
import secrets
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks.peers.install import PeerEnvironment, Unavailable
from benchmarks.peers.isolation import free_port, require_no_route, run_isolated
from benchmarks.peers.model_files import ModelFiles
from benchmarks.peers.speculation_prompts import CHATS, EDITS, LOAD, UNREPEATING
from benchmarks.peers.systems import HostCpu
from benchmarks.probe import cpu_name
from benchmarks.targets import TargetCheck, conclude
from splitserve.errors import SplitserveError
from splitserve.models.loader.source import find_model
from testkit.checkpoints import SMOLLM
from testkit.server import COMMAND, Program, wait_until

PEER_TARGET = 1.4
_TIMEOUT_S = 600


class Row(NamedTuple):
    prompts: tuple[str, ...]
    ours: str
    target: float
    fields: dict[str, float]
    peers: tuple[str, ...] = ()


_FROM_TEXT, _FROM_MODEL = ("llama.cpp ngram", "llama.cpp ngram 4"), ("llama.cpp 3", "llama.cpp 8")
ROWS = {
    "edit": Row(EDITS, "default", 4.0, {"temperature": 0}, _FROM_TEXT),
    "chat": Row(CHATS[::2], "draft", 1.7, {"temperature": 0}, _FROM_MODEL),
    "sampled": Row(CHATS[1::2], "draft", 1.5, {"temperature": 0.7}, _FROM_MODEL),
    "unrepeating": Row(UNREPEATING, "default", 0.98, {"temperature": 1, "frequency_penalty": 2}),
    "load": Row(LOAD, "default", 0.98, {"temperature": 0.7}),
}


class Answer(NamedTuple):
    text: str
    tokens: int
    seconds: float


def ask(url: str, prompt: str, fields: dict[str, float]) -> Answer:
    """Counted and timed from its first token."""
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "stream": True,
        "stream_options": {"include_usage": True},
        "seed": 1,
        "top_p": 1,
        "top_k": 0,
        "min_p": 0,
        "cache_salt": secrets.token_hex(8),
    }
    route, events, times = f"{url}/v1/chat/completions", [], []
    with httpx.stream("POST", route, json=body | fields, timeout=_TIMEOUT_S) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                events.append(json.loads(line[6:]))
                times.append(time.perf_counter())
    pieces = [each["choices"] and each["choices"][0]["delta"].get("content") for each in events]
    began = next(at for at, piece in zip(times, pieces, strict=True) if piece)
    tokens = events[-1]["usage"]["completion_tokens"] - 1
    return Answer("".join(filter(None, pieces)), tokens, times[-1] - began)


def ask_together(url: str, prompts: tuple[str, ...], fields: dict[str, float]) -> Answer:
    began = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as clients:
        texts, tokens, _ = zip(*clients.map(partial(ask, url, fields=fields), prompts), strict=True)
    return Answer("".join(texts), sum(tokens), time.perf_counter() - began)


def measure(name: str, urls: dict[str, str], args: argparse.Namespace) -> Iterator[TargetCheck]:
    row, fields = ROWS[name], ROWS[name].fields | {"max_tokens": args.max_tokens}
    systems = [each for each in ("plain", row.ours, *row.peers) if each in urls]
    speeds: dict[str, list[float]] = {each: [] for each in systems}
    for turn, prompt in enumerate(row.prompts[: args.prompts]):
        send = partial(ask_together, prompts=row.prompts) if name == "load" else None
        send = send or partial(ask, prompt=prompt)
        order = systems[:: -1 if turn % 2 else 1]
        answers = {system: send(urls[system], fields=fields) for system in order}
        if answers["plain"].text != answers[row.ours].text:
            sys.exit(f"error: speculation changed the answer to {prompt!r}")
        for system, answer in answers.items():
            speeds[system].append(answer.tokens / answer.seconds)
        figures = ", ".join(f"{system} {each[-1]:.1f}" for system, each in speeds.items())
        print(f"{name}, {answers['plain'].tokens} tokens; tokens/s: {figures}", flush=True)
    peers = [each for each in row.peers if each in speeds]
    best = max(peers, key=lambda each: statistics.geometric_mean(speeds[each]), default=None)
    for other, target in (("plain", row.target), *([(best, PEER_TARGET)] if best else [])):
        ratios = [a / b for a, b in zip(speeds[row.ours], speeds[other], strict=True)]
        mean = statistics.geometric_mean(ratios)
        figure = f"{mean:.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"
        yield TargetCheck(f"{name} against {other}", figure, f"{target:g}", mean >= target)


def commands(files: ModelFiles, draft: ModelFiles, has_peer: bool) -> dict[str, list[object]]:
    ours = [*COMMAND, "serve", files.model.folder]
    found: dict[str, list[object]] = {
        "plain": [*ours, "--no-speculation"],
        "default": ours,
        "draft": [*ours, "--speculative-config", json.dumps({"model": draft.model.folder})],
    }
    if not has_peer:
        return found
    cpu = HostCpu.here()
    kind = "BF16" if cpu.has_bf16 else "F16"
    llama = [PeerEnvironment(files.folder, "llama.cpp").program("llama-server")]
    llama += ["--model", files.gguf(kind), "--threads", len(cpu.cores), "--ctx-size", 2048]
    llama += ["--parallel", 1, "--offline", "--no-ui", "--flash-attn", "on", "--fit", "off"]
    text = [*llama, "--spec-type", "ngram-simple"]
    model = [*llama, "--spec-type", "draft-simple", "--model-draft", draft.gguf(kind)]
    model += ["--spec-draft-sampling", "probabilistic"]
    return found | {
        "llama.cpp ngram": text,
        "llama.cpp ngram 4": [
            *text,
            "--spec-ngram-simple-size-n",
            4,
            "--spec-ngram-simple-size-m",
            24,
        ],
        "llama.cpp 3": model,
        "llama.cpp 8": [*model, "--spec-draft-n-max", 8, "--spec-draft-p-min", 0.5],
    }


def _is_up(url: str) -> bool:
    with contextlib.suppress(httpx.HTTPError):
        return httpx.get(f"{url}/health").is_success
    return False


def _run(files: ModelFiles, draft: ModelFiles, args: argparse.Namespace) -> list[TargetCheck]:
    rows, urls = [ROWS[name] for name in args.rows], {}
    wanted = {"plain", *(system for row in rows for system in (row.ours, *row.peers))}
    with contextlib.ExitStack() as stack:
        for name, command in commands(files, draft, not args.no_peer).items():
            if name in wanted:
                urls[name] = url = f"http://127.0.0.1:{(port := free_port())}"
                stack.enter_context(Program(*command, "--port", port))
                wait_until(partial(_is_up, url), f"{name} to start", _TIMEOUT_S)
                ask(url, "Count from one to ten in words.", {"max_tokens": 12})
        print(f"{cpu_name()}: {args.model}, with {args.draft} drafting", flush=True)
        return [check for name in args.rows for check in measure(name, urls, args)]


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default=SMOLLM)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--prompts", type=int, default=4, help="for each row, at most")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--no-peer", action="store_true", help="leave llama.cpp out")
    parser.add_argument("--folder", type=Path, default=".peers", help="as for benchmarks.peers")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    try:
        folder = args.folder.absolute()
        files, draft = (ModelFiles(folder, find_model(name)) for name in (args.model, args.draft))
        if args.inside:
            require_no_route()
            conclude(_run(files, draft, args))
        if not args.no_peer:
            PeerEnvironment(folder, "llama.cpp").install(print)
        os.environ["HF_HUB_OFFLINE"] = "1"
        sys.exit(run_isolated([sys.executable, "-m", __spec__.name, *sys.argv[1:], "--inside"]))
    except (SplitserveError, Unavailable, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
