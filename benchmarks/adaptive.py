"""Auto mode against the best fixed deployments, in the simulator. Nothing here is a timing.

    python -m benchmarks.adaptive --model FOLDER --devices 8

FOLDER needs only a config.json. The traffic `alternating` is 4,000 tokens in and 50 out for one
phase, and then 200 in and 800 out. On GPUs the front end takes no time, as if there were routers
enough: a single one would set the limit for every mode alike.
"""

import argparse
import functools
import random
from collections.abc import Callable, Iterable
from typing import Any

from splitserve.bench.goodput import search_goodput
from splitserve.bench.report import TARGET_ATTAINMENT, BenchReport, score
from splitserve.bench.workloads.requests import Workload, WorkloadRequest
from splitserve.bench.workloads.synthetic import PRESETS, synthetic
from splitserve.config.engine import EngineConfig
from splitserve.planning.simulator.placement import SimulationEnv, build_cluster
from splitserve.planning.simulator.run import simulate
from testkit.simulation import make_env

PHASES = ((4000, 50), (200, 800))
GPU_BUDGETS = (1536, 1280, 2048, 1024, 512)
CPU_BUDGETS = (128, 64, 256, 512)

Options = dict[str, Any]


def alternating(rate: float, phase_s: float, phases: int) -> Workload:
    draw, requests, now_s = random.Random(0), [], 0.0
    while now_s < phase_s * phases:
        requests.append(WorkloadRequest(len(requests), now_s, *PHASES[int(now_s / phase_s) % 2]))
        now_s += draw.expovariate(rate)
    return Workload("alternating", tuple(requests), rate)


def run(args: argparse.Namespace, env: SimulationEnv, options: Options, rate: float) -> BenchReport:
    # These prompts share nothing, so a prefix cache would only slow the simulation.
    common = {"ttft_slo": args.ttft_slo, "tpot_slo": args.tpot_slo, "enable_prefix_caching": False}
    config = EngineConfig(
        args.model, max_num_seqs=args.max_num_seqs, speculation=False, **common, **options
    )
    cluster = build_cluster(env, config, args.devices)
    if args.traffic == "alternating":
        workload = alternating(rate, args.phase, args.phases)
    else:
        workload = synthetic(args.traffic, args.requests, args.arrivals).at_rate(rate)
    done = simulate(cluster, workload)
    report, by_phase = done.report(), ""
    for shape in PHASES if args.traffic == "alternating" else ():
        if part := [each for each in done.results if each.request.prompt_tokens == shape[0]]:
            attainment = score(part, done.objectives, None).attainment
            by_phase += f"; {attainment:.1%} of those with {shape[0]} in"
    print(
        f"  {describe(options)} at {rate:.4g}/s: {report.attainment:.1%} meet both "
        f"(TTFT {report.ttft_attainment:.1%}, TPOT {report.tpot_attainment:.1%}), "
        f"{done.usage.handoffs} hand-offs{by_phase}",
        flush=True,
    )
    return report


def best_of(
    candidates: Iterable[Options],
    measure: Callable[[Options, float], BenchReport],
    start_rate: float,
    tolerance: float,
) -> tuple[float, Options]:
    """A candidate gets a search only if it passes at the best goodput so far."""
    best: tuple[float, Options] = (0.0, {})
    for options in candidates:
        at = functools.cache(functools.partial(measure, options))
        if not best[0] or at(best[0]).attainment >= TARGET_ATTAINMENT:
            found = search_goodput(at, best[0] or start_rate, tolerance=tolerance)
            best = max(best, (found.rate, options), key=lambda each: each[0])
    return best


def deployments(args: argparse.Namespace, env: SimulationEnv) -> dict[str, list[Options]]:
    size = 2 if env.is_cpu else args.devices
    # From the likeliest outwards, which spares the rest their searches.
    prefills = args.prefills or sorted(range(1, size), key=lambda count: abs(count - 0.7 * size))
    budgets = args.budgets or (CPU_BUDGETS if env.is_cpu else GPU_BUDGETS)
    colocated = {"mode": "colocated", "instances": 1 if env.is_cpu else size}
    return {
        "auto": [{"mode": "auto", "instances": size}],
        "split": [{"prefill": count, "decode": size - count} for count in prefills],
        "colocated": [colocated | {"max_num_batched_tokens": budget} for budget in budgets],
    }


def describe(options: Options) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", required=True)
    parser.add_argument("--profile", default="H100", help="a GPU's name, or a saved profile")
    parser.add_argument("--devices", type=int, default=8)
    parser.add_argument("--traffic", choices=["alternating", *PRESETS], default="alternating")
    parser.add_argument("--phase", type=float, default=120, help="seconds, for alternating")
    parser.add_argument("--phases", type=int, default=2)
    parser.add_argument("--requests", type=int, default=5000, help="for the other traffic")
    parser.add_argument("--arrivals", choices=["poisson", "bursty"], default="poisson")
    parser.add_argument("--ttft-slo", type=float, default=2.0)
    parser.add_argument("--tpot-slo", type=float, default=0.05)
    parser.add_argument("--max-num-seqs", type=int, default=1024, help="so that only memory binds")
    parser.add_argument("--modes", nargs="+", default=["auto", "split", "colocated"])
    parser.add_argument("--prefills", type=int, nargs="+", help="the splits to try; by default all")
    parser.add_argument("--budgets", type=int, nargs="+", help="the token budgets for colocated")
    parser.add_argument("--start", type=float, help="the rate that each search begins at")
    parser.add_argument("--tolerance", type=float, default=0.03)
    parser.add_argument("--rates", type=float, nargs="+", help="run just these, with no search")
    args = parser.parse_args()
    env = make_env(args.model, args.profile)
    measure, candidates = functools.partial(run, args, env), deployments(args, env)
    start_rate = args.start or args.devices * (1 if env.is_cpu else 7)
    for mode in args.modes:
        if args.rates:
            for options in candidates[mode]:
                for rate in args.rates:
                    measure(options, rate)
        else:
            goodput, options = best_of(candidates[mode], measure, start_rate, args.tolerance)
            print(f"{mode}: goodput {goodput:.4g} requests/s, with {describe(options)}", flush=True)


if __name__ == "__main__":
    main()
