"""Search for the deployment with the most goodput per device, or the fewest devices for a rate."""

import argparse
import logging
import math
from typing import TYPE_CHECKING

from splitserve.cli.arguments import flags, hardware_flags, workload_flags
from splitserve.errors import ConfigError
from splitserve.frontend.progress import progress_bar

if TYPE_CHECKING:
    from splitserve.planning.search.problem import Problem

_PRESET_REQUESTS = 20_000
_MOST_REQUESTS = 100_000  # of a trace, from which the search takes its excerpts
_MOST_WORKERS = 8
_MOST_EFFORT = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --profile FILE (--devices N | --rate X) [flags]"
    parser.epilog = "The search keeps any engine flag that is given, such as --mode or --decode-tp."
    hardware_flags.add_arguments(parser, "GPUs to use, or a CPU's cores (default: all of a CPU)")
    workload_flags.add_workload_arguments(
        parser,
        preset_requests=_PRESET_REQUESTS,
        rate_help="find the fewest devices for this many requests a second, within any --devices",
    )
    parser.set_defaults(goodput=True)  # a plan always searches for it
    help = f"multiplies the length of each simulation, by up to {_MOST_EFFORT}"
    flags.FlagGroup(parser).add("--effort X", help, flags.positive_number, 1)
    flags.add_engine_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from splitserve.cli.output import plan_report
    from splitserve.planning.search.planner import Planner
    from splitserve.planning.search.workers import start_workers
    from splitserve.runtime.resources.cpu_placement import find_cores

    problem = _read_problem(arguments)
    logging.getLogger("splitserve").setLevel(logging.ERROR)  # or each candidate repeats warnings
    with start_workers(problem, min(_MOST_WORKERS, find_cores().usable)) as workers:
        with progress_bar("planning", None) as advance:
            results = Planner(problem, workers, lambda note: advance(note=note)).search()
        unmet = plan_report.unmet(problem, results[0])
        plan_report.print_plan(problem, results, unmet, as_json=arguments.json)
        if arguments.plot:
            plan_report.plot_plan(arguments.plot, problem, workers, results)
    if unmet:
        raise ConfigError(unmet)


def _read_problem(arguments: argparse.Namespace) -> "Problem":
    from splitserve.planning.search.problem import Problem
    from splitserve.planning.simulator.traffic import excerpt
    from splitserve.runtime.resolve_config import fitted_to_model, length_limit

    config = flags.engine_config(arguments)
    if arguments.effort > _MOST_EFFORT:
        raise ConfigError(f"--effort is at most {_MOST_EFFORT}, not {arguments.effort:g}")
    if arguments.rate == math.inf:
        raise ConfigError("no deployment serves --rate inf; give a number, or --devices alone")
    workload = workload_flags.load_workload(arguments)
    env = hardware_flags.read_env(arguments, config)
    if env.is_cpu:
        env.check_cores(arguments.devices)
    elif not (arguments.devices or arguments.rate):
        raise ConfigError(
            "give --devices for the best use of so many GPUs, or --rate for the fewest"
        )
    limit = length_limit(config, env.model)
    workload = workload_flags.fit_workload(workload, arguments, limit)
    if len(workload.requests) > _MOST_REQUESTS:
        workload = excerpt(workload, _MOST_REQUESTS)
    given = flags.given(arguments, flags.OPTION_NAMES - {"seed"})  # it seeds prompts here
    if (fitted := fitted_to_model(config, env.model)) is not config:
        # A dense model's data-parallel groups are instances, so the flags pin their number.
        groups = ("data_parallel_size", "prefill_dp", "decode_dp")
        given = {name: value for name, value in given.items() if name not in groups}
        counts = {name: getattr(fitted, name) for name in ("instances", "prefill", "decode")}
        given |= {name: count for name, count in counts.items() if count}
    most = env.devices_per_node if env.is_cpu else hardware_flags.MAX_DEVICES
    return Problem(
        env, given, workload, arguments.devices or most, arguments.rate, arguments.effort
    )
