"""Shows a plan: as text, as one JSON object, or as a plot."""

from collections.abc import Sequence

from splitserve.cli.output.printing import figure, milliseconds, print_json, print_text, table
from splitserve.cli.output.reports import describe_reuse
from splitserve.frontend.progress import progress_bar
from splitserve.planning.search import evaluate
from splitserve.planning.search.problem import DeploymentPlan, Problem
from splitserve.planning.search.results import PlanResult, shortfall
from splitserve.planning.search.workers import Workers
from splitserve.planning.simulator.reuse import find_reuse

_PLOTTED_LOADS = (0.25, 0.5, 0.7, 0.85, 1.0, 1.15, 1.4)
_NOISE = 0.05  # of a simulated goodput


def print_plan(
    problem: Problem, results: Sequence[PlanResult], unmet: str | None, *, as_json: bool
) -> None:
    leaders = best_of_each_mode(results)
    notes = _notes(problem, results)
    reuse = find_reuse(problem.workload, problem.cluster(results[0].plan).instances[0].config)
    if as_json:
        print_json(
            {
                "best": _fields(problem, results[0]),
                "best_by_mode": {each.plan.mode: _fields(problem, each) for each in leaders},
                "candidates": [_fields(problem, each) for each in results],
                "unmet": unmet,
                "objectives": problem.objectives,
                "costs": problem.env.costs.summary(),
                "reuse": reuse,
                "notes": notes,
            }
        )
        return
    sections = [_heading(problem), _candidates(problem, results)]
    sections += [
        _recommendation(problem, each, each is results[0] and not unmet) for each in leaders
    ]
    closing = [*_comparison(problem, leaders), *describe_reuse(reuse)]
    sections.append("\n".join([*closing, *(f"note: {note}" for note in notes)]))
    print_text("\n\n".join(sections))


def plot_plan(path: str, problem: Problem, workers: Workers, results: Sequence[PlanResult]) -> None:
    from splitserve.cli.output import plots

    def reach(result: PlanResult) -> float:
        return result.goodput or (result.report.rate or 1.0) * result.plan.copies

    shown = best_of_each_mode(results)
    common = problem.rate or reach(shown[0])
    rates = [sorted({common, *(load * reach(each) for load in _PLOTTED_LOADS)}) for each in shown]
    with progress_bar("plotting", len(shown)) as advance:
        jobs = [
            (evaluate.sweep, each.plan, r, each.requests)
            for each, r in zip(shown, rates, strict=True)
        ]
        sweeps = workers(jobs, advance)
    labels = [f"{each.plan.mode}: {describe(problem, each.plan)}" for each in shown]
    runs = dict(zip(labels, sweeps, strict=True))
    at_scale = {label: next(r for r in runs[label] if r.rate == common) for label in labels}
    plots.plot_attainment(path, runs, at_scale=at_scale, title=problem.workload.name)


def best_of_each_mode(results: Sequence[PlanResult]) -> list[PlanResult]:
    leaders: dict[str, PlanResult] = {}
    for result in results:
        leaders.setdefault(result.plan.mode, result)
    return list(leaders.values())


def unmet(problem: Problem, best: PlanResult) -> str | None:
    """Why even the best deployment misses the request, if it does."""
    closest = f"{best.plan.mode}, {describe(problem, best.plan)}"
    if not best.goodput:
        rate = figure((best.report.rate or 0.0) * best.plan.copies)
        return (
            f"no deployment meets the objectives. On the closest ({closest}), even at {rate} "
            f"requests/s, {', and '.join(shortfall(best.report))}"
        )
    if problem.rate and best.goodput < problem.rate * (1 - 1e-9):
        return (
            f"no deployment on {problem.devices} devices or fewer serves {figure(problem.rate)} "
            f"requests/s. The closest ({closest}) serves {figure(best.goodput)}, which is "
            f"{1 - best.goodput / problem.rate:.0%} short; its limit is {best.limit.text}"
        )
    return None


def describe(problem: Problem, plan: DeploymentPlan) -> str:
    parts = []
    for spec, count in plan.groups:
        words: list[str] = [] if spec.role == "both" else [spec.role]
        layout = spec.layout
        words.append(f"TP{layout.tp}")
        words += [f"PP{layout.pp}"] * (layout.pp > 1) + [f"DP{layout.dp}"] * (layout.dp > 1)
        words += [f"EP{layout.stage_size}"] * (layout.expert_parallel and layout.stage_size > 1)
        if problem.env.is_cpu:
            words.append(f"on {spec.devices} core{'s' * (spec.devices > 1)}")
        parts.append(f"{count} x {' '.join(words)}")
    text = " + ".join(parts)
    if sum(spec.devices * count for spec, count in plan.groups) > plan.copy_size:
        text += ", sharing"
    return f"{plan.copies} copies of ({text})" if plan.copies > 1 else text


def _per_device(problem: Problem, result: PlanResult) -> float:
    """With a fixed number of devices, those left idle count too."""
    return result.goodput / (result.plan.devices if problem.rate else problem.devices)


def _fields(problem: Problem, result: PlanResult) -> dict[str, object]:
    plan = result.plan
    return {
        "goodput": result.goodput,
        "goodput_per_device": _per_device(problem, result),
        "command": problem.command(plan),
        "mode": plan.mode,
        "description": describe(problem, plan),
        "devices": plan.devices,
        "copies": plan.copies,
        "options": problem.options(plan),
        "limit": result.limit.text,
        "ttft": result.report.ttft,
        "tpot": result.report.tpot,
        "simulated_requests": result.requests,
    }


def _heading(problem: Problem) -> str:
    mean, objectives = problem.mean, problem.objectives
    return (
        f"workload    {problem.workload.name}: {figure(mean.prompt)} tokens in and "
        f"{figure(mean.decode_steps + 1)} out, on average\n"
        f"objectives  TTFT {objectives.ttft_s:g} s and TPOT {objectives.tpot_s:g} s, "
        "for 90% of requests\n"
        f"costs       {problem.env.costs.label}"
    )


def _candidates(problem: Problem, results: Sequence[PlanResult]) -> str:
    rows = [["mode", "instances", "budget", "devices", "goodput", "per device", "limited by"]]
    for each in results:
        plan = each.plan
        spec = plan.groups[0][0]
        budget = problem.pinned(spec.role, "max_num_batched_tokens") or spec.budget or "-"
        figures = str(budget), str(plan.devices), figure(each.goodput)
        per_device = figure(_per_device(problem, each))
        rows.append([plan.mode, describe(problem, plan), *figures, per_device, each.limit.text])
    return table(rows, left=(0, 1, 6))


def _recommendation(problem: Problem, result: PlanResult, is_best: bool) -> str:
    plan, report = result.plan, result.report
    title = f"best, {plan.mode}" if is_best else f"best {plan.mode}"
    lines = [
        f"{title}: {figure(result.goodput)} requests/s; p90 TTFT {milliseconds(report.ttft.p90)} "
        f"ms and TPOT {milliseconds(report.tpot.p90)} ms at "
        f"{figure((report.rate or 0.0) * plan.copies)}",
        f"  {problem.command(plan)}",
    ]
    if plan.copies > 1:
        lines.append(
            f"  Run {plan.copies} copies behind a load balancer, each with its own port and "
            f"{plan.copy_size} GPU{'s' * (plan.copy_size > 1)}"
            + (" of one node." if plan.copy_size <= problem.env.devices_per_node else ".")
        )
    return "\n".join(lines)


def _comparison(problem: Problem, leaders: Sequence[PlanResult]) -> list[str]:
    rates = {each.plan.mode: _per_device(problem, each) for each in leaders}
    if not (rates.get("split") and rates.get("colocated")):
        return []
    ratio = rates["split"] / rates["colocated"]
    close = ", which is within the simulation's noise" if abs(ratio - 1) < _NOISE else ""
    return [f"Splitting gives {ratio:.2f} times the goodput per device of colocating{close}."]


def _notes(problem: Problem, results: Sequence[PlanResult]) -> list[str]:
    found = {each.plan.mode for each in results}
    notes = [f"no {mode} deployment fits" for mode in problem.modes if mode not in found]
    counts = sorted({each.requests for each in results})
    span = f"{counts[0]:,}" + f" to {counts[-1]:,}" * (len(counts) > 1)
    notes.append(f"each run had {span} requests; `splitserve simulate` runs a whole trace")
    if any(each.is_short for each in results):
        notes.append("some runs ended before they were steady, and may flatter; raise --effort")
    return [*notes, *problem.env.costs.notes]
