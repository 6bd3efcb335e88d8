"""`splitserve serve` with its default flags, under a closed loop of clients, beside measured runs.

Only each client's second request is scored. The first ones all arrive at once, and the last ones
would decode with no prompts in their way. A measured run's mean includes both, among many more.
"""

import asyncio
import contextlib
import csv
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import uvloop

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.results import Figure
from splitserve.bench.load.http import Endpoint
from splitserve.bench.load.run import LoadRun
from splitserve.bench.load.target import Target, find_target
from splitserve.bench.report import RequestResult
from splitserve.bench.workloads.requests import Workload, WorkloadRequest
from splitserve.config.slo import SLOConfig
from splitserve.errors import SplitserveError
from splitserve.models.loader.threads import in_background
from testkit.checkpoints import write_word_tokenizer

_MEASURED = {"system": "h100_sxm", "mode": "agg", "precision": "", "tp_size": "1", "pp_size": "1"}
_MEASURED_MODEL = "Llama-3.1-8B"


class _Load(NamedTuple):
    clients: int
    prompt_tokens: int
    output_tokens: int

    @property
    def name(self) -> str:
        return "x".join(map(str, self))


class _Latency(NamedTuple):
    tpot_ms: float
    ttft_ms: float


_USUAL = (
    _Load(8, 1024, 256),
    _Load(128, 1024, 256),
    _Load(16, 4096, 128),
    _Load(32, 2048, 256),
    _Load(64, 1024, 256),
)


def run(bench: Bench) -> None:
    measured = _measured_runs(Path(bench.settings.data)) if bench.settings.data else {}
    loads = dict.fromkeys([*_USUAL, *measured])
    if wanted := [load for load in loads if bench.wants(load.name, is_usual=load in _USUAL)]:
        with _server(bench) as url:
            uvloop.run(_measure_all(bench, url, {load: measured.get(load) for load in wanted}))


def _measured_runs(data: Path) -> dict[_Load, _Latency]:
    """For each load, the run with the best TPOT."""
    runs: dict[_Load, _Latency] = {}
    with (data / "measured_runs.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            if _MEASURED_MODEL in row["model_path"] and _MEASURED.items() <= row.items():
                load = _Load(int(row["concurrency"]), int(row["isl"]), int(row["osl"]))
                latency = _Latency(float(row["silicon_tpot_ms"]), float(row["silicon_ttft_ms"]))
                runs[load] = min(latency, runs.get(load, latency))
    return runs


@contextlib.contextmanager
def _server(bench: Bench) -> Iterator[str]:
    """Gives its URL once it is ready. The runner ends it, which is quicker than a shutdown."""
    write_word_tokenizer(bench.model_folder, bench.source.spec.vocab_size)
    flags = ["--load-format", "dummy", "--port", "0", "--device", bench.settings.device]
    if not bench.on_gpu:
        flags += ["--backend", "triton", "--mode", "colocated"]
    command = [
        sys.executable,
        "-m",
        "splitserve",
        "serve",
        bench.model_folder,
        "--no-speculation",
        *flags,
    ]
    log = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout
    for line in log:
        bench.log(line.rstrip())
        if ready := re.search(r"ready in .* at (http://[\d.:]+)", line):
            break
    else:
        raise SplitserveError("the server ended before it was ready")
    later: list[str] = []
    in_background(lambda: later.extend(log), "server log")
    try:
        yield ready[1]
    except Exception:
        print(*later[-40:], sep="")
        raise


async def _measure_all(bench: Bench, url: str, loads: dict[_Load, _Latency | None]) -> None:
    target = await find_target(Endpoint.parse(url))
    for seed, (load, theirs) in enumerate(loads.items()):
        ours = await _measure(target, _Load(*map(bench.scaled, load)), seed)
        note, limit = f"TTFT {ours.ttft_ms:.0f} ms", None
        if theirs:
            note, limit = f"{note}; theirs {theirs.ttft_ms:.0f}", round(theirs.tpot_ms, 2)
        bench.record(Figure(f"TPOT, {load.name}", ours.tpot_ms, "ms", at_most=limit, note=note))


async def _measure(target: Target, load: _Load, seed: int) -> _Latency:
    """Means. It stops once the requests that are scored have ended."""
    scored: list[RequestResult] = []
    faults: list[str] = []

    def on_result(result: RequestResult) -> None:
        request = result.request
        if len(scored) == load.clients:
            return  # one of those that were cut off
        if result.error or request.output_tokens != load.output_tokens:
            faults.append(result.error or f"it had {request.output_tokens} tokens")
        elif request.index // load.clients == 1:
            scored.append(result)
        if faults or len(scored) == load.clients:
            sending.cancel()

    lengths = load.prompt_tokens, load.output_tokens
    requests = tuple(WorkloadRequest(index, 0.0, *lengths) for index in range(4 * load.clients))
    workload = Workload(load.name, requests, None)
    run = LoadRun(target, workload, SLOConfig(60, 60), seed, on_result, load.clients)
    sending = asyncio.create_task(run.send_all())
    with contextlib.suppress(asyncio.CancelledError):
        await sending
    if faults:
        raise SplitserveError(f"a request failed: {faults[0]}")
    return _Latency(
        tpot_ms=1e3 * statistics.mean(result.tpot_s for result in scored),
        ttft_ms=1e3 * statistics.mean(result.ttft_s for result in scored),
    )
