"""Predict how one deployment serves a workload, from a profile and the model's config."""

import argparse
from typing import TYPE_CHECKING

from splitserve.cli import flags, site_flags, workload_flags
from splitserve.cli.progress import progress_bar

if TYPE_CHECKING:
    from splitserve.planning.usage import Usage

_PRESET_REQUESTS = 2000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --profile FILE [flags]"
    site_flags.add_site_arguments(
        parser,
        "GPUs, which ranks share if there are too few, or a CPU's cores "
        "(default: a GPU for each rank, or all of the CPU)",
    )
    workload_flags.add_workload_arguments(parser, preset_requests=_PRESET_REQUESTS)
    parser.add_argument(
        "--goodput", action="store_true", help="search for the highest rate at 90%% attainment"
    )
    flags.add_engine_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from splitserve.cli import plots, reports
    from splitserve.planning.assembly import assemble
    from splitserve.planning.simulator import simulate
    from splitserve.workload.goodput import search_goodput
    from splitserve.workload.report import Report

    config = flags.engine_config(arguments)
    workload = workload_flags.load_workload(arguments)
    site = site_flags.read_site(arguments, config)
    cluster = assemble(site, config, arguments.devices)
    workload = workload_flags.fit_workload(workload, arguments, cluster.max_model_len)
    usages: dict[float | None, Usage] = {}

    def run_at(rate: float | None) -> Report:
        offered = workload.at_rate(rate) if rate else workload
        label = f"simulating {reports.figure(rate)} requests/s" if rate else "simulating"
        with progress_bar(label, len(offered.requests)) as advance:
            result = simulate(cluster, offered, advance)
        usages[result.rate] = result.usage
        return result.report()

    goodput = search_goodput(run_at, workload.rate or 1.0) if arguments.goodput else None
    report = goodput.report if goodput else run_at(None)
    extra = {"costs": site_flags.describe_costs(site), "usage": usages[report.rate]}
    if not arguments.json:
        print(f"simulated, with costs {site.costs.label}\n\n{_usage(usages[report.rate])}\n")
    reports.print_report(report, as_json=arguments.json, goodput=goodput, extra=extra)
    if arguments.plot:
        runs = [trial.report for trial in goodput.trials] if goodput else [report]
        plots.plot_attainment(arguments.plot, {"simulated": runs}, title=workload.name)


def _usage(usage: "Usage") -> str:
    from splitserve.cli.reports import table

    rows = [["role", "instances", "busy", "pulling KV", "mean batch", "peak KV", "preemptions"]]
    for role, each in usage.roles.items():
        shares = f"{each.busy:.0%}", f"{each.pulling:.0%}"
        batch = f"{each.mean_batch:.1f}", f"{each.peak_kv:.0%}", f"{each.preemptions:,}"
        rows.append([role, str(each.instances), *shares, *batch])
    rows.append(["front end", "1", f"{usage.front_end_busy:.0%}", "", "", "", ""])
    return table(rows)
