"""The simulator's speed and linearity, the time of a plan for 32 GPUs, and a 256-instance run.

The model has Llama 3.1 8B's shape, and the costs are estimated for an A100.
"""

import argparse
import dataclasses
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from benchmarks.probe import cpu_name
from splitserve.bench.traces.reader import read_trace
from splitserve.bench.workloads.synthetic import synthetic
from splitserve.config.engine import EngineConfig
from splitserve.models.loader.source import find_model
from splitserve.planning.costs.loading import load_costs
from splitserve.planning.simulator.bounds import ReplicaBounds, largest
from splitserve.planning.simulator.placement import SimulationEnv, build_cluster
from splitserve.planning.simulator.run import simulate
from splitserve.planning.simulator.traffic import mean_request

SHAPE = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}
BATCH = 32
UTILISATION = 0.8
CHECKS = ("speed", "plan", "cluster")


def timed(cluster, workload):
    began = time.perf_counter()
    run = simulate(cluster, workload)
    return run, time.perf_counter() - began


def mean_batch(run):
    return max(role.mean_batch for role in run.usage.roles.values())


def rate_for_batch(cluster, workload):
    def is_small(rate):
        return mean_batch(simulate(cluster, workload.at_rate(rate))) <= BATCH

    return largest(is_small, 200.0)


def speed(env, requests):
    for options in ({"mode": "colocated"}, {"mode": "split", "prefill": 2}, {"mode": "auto"}):
        cluster = build_cluster(env, EngineConfig(env.model.name, **options))
        rate = rate_for_batch(cluster, synthetic("chat", requests))
        for count in (requests, 4 * requests, 16 * requests):
            run, wall_s = timed(cluster, synthetic("chat", count).at_rate(rate))
            print(
                f"{options['mode']:9} {count:7,} requests at a mean batch of "
                f"{mean_batch(run):.0f}: {count / wall_s:,.0f} requests/s of wall time"
            )


def plan(folder, traces, effort):
    for source in (["--workload", "chat"], *(["--trace", trace] for trace in traces)):
        command = [sys.executable, "-m", "splitserve", "plan", folder, "--profile", "A100"]
        command += ["--devices", "32", "--effort", str(effort), "--json", *source]
        began = time.perf_counter()
        result = subprocess.run(command, capture_output=True, text=True)
        wall_s = time.perf_counter() - began
        if not result.stdout:
            sys.exit(result.stderr)
        best = json.loads(result.stdout)["best"]
        print(
            f"32 GPUs, {Path(source[1]).name}: {wall_s:.0f} s; {best['mode']}, "
            f"{best['description']}, {best['goodput']:.3g} requests/s"
        )


def large_cluster(env, trace, instances, laps):
    """One front end could not take this rate, so its costs are left out."""
    host = msgspec.structs.replace(
        env.costs.host, request_s=0.0, prompt_token_s=0.0, output_token_s=0.0
    )
    env = dataclasses.replace(env, costs=dataclasses.replace(env.costs, host=host))
    workload = read_trace(trace)[0]
    workload = workload.resized(round(laps * len(workload.requests)))
    decode = max(1, instances // 8)
    counts = {"prefill": instances - decode, "decode": decode}
    cluster = build_cluster(
        env, EngineConfig(env.model.name, max_waiting_requests=1 << 20, **counts)
    )
    one = ReplicaBounds(cluster.instances[0], env.costs).rate_bound(
        "prefill", mean_request(workload, True)
    )
    rate = UTILISATION * one.rate * counts["prefill"]
    run, wall_s = timed(cluster, workload.at_rate(rate))
    report = run.report()
    busy = run.usage.roles["prefill"].busy * report.duration / (report.requests / rate)
    print(
        f"{instances} instances, {report.requests:,} requests at {rate:,.0f} a second: "
        f"{report.completed:,} completed in {wall_s:.0f} s of wall time; prefill "
        f"{busy:.0%} busy while they arrive, {run.usage.failed_handoffs} failed "
        f"hand-offs, attainment {report.attainment:.1%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", help="to plan for; the large cluster runs the first")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--requests", type=int, default=1000, help="in the shortest timed run")
    parser.add_argument("--effort", type=float, default=1.0)
    parser.add_argument("--instances", type=int, default=256)
    parser.add_argument("--laps", type=float, default=2.0)
    arguments = parser.parse_args()
    print(cpu_name())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPE))
        model = find_model(folder, dummy_weights=True)
        env = SimulationEnv(model, load_costs("A100", EngineConfig(folder), model))
        if "speed" in arguments.checks:
            speed(env, arguments.requests)
        if "plan" in arguments.checks:
            plan(folder, arguments.traces, arguments.effort)
        if "cluster" in arguments.checks and arguments.traces:
            large_cluster(env, arguments.traces[0], arguments.instances, arguments.laps)


if __name__ == "__main__":
    main()
