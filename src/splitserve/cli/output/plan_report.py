"""Prints a plan, as text or as one JSON object."""

from collections.abc import Sequence

from splitserve.cli.arguments import hardware_flags
from splitserve.cli.output.printing import figure, milliseconds, print_json, print_text, table
from splitserve.planning.search.problem import Choice, Problem
from splitserve.planning.search.verdict import Verdict, shortfall

_NOISE = 0.05  # of a simulated goodput


def print_plan(
    problem: Problem, verdicts: Sequence[Verdict], unmet: str | None, *, as_json: bool
) -> None:
    leaders = best_of_each_mode(verdicts)
    notes = _notes(problem, verdicts)
    if as_json:
        print_json(
            {
                "best": _fields(problem, verdicts[0]),
                "best_by_mode": {each.choice.mode: _fields(problem, each) for each in leaders},
                "candidates": [_fields(problem, each) for each in verdicts],
                "unmet": unmet,
                "objectives": problem.objectives,
                "costs": hardware_flags.describe_costs(problem.site),
                "notes": notes,
            }
        )
        return
    sections = [_heading(problem), _candidates(problem, verdicts)]
    sections += [_offer(problem, each, each is verdicts[0] and not unmet) for each in leaders]
    sections.append("\n".join([*_comparison(problem, leaders), *(f"note: {n}" for n in notes)]))
    print_text("\n\n".join(sections))


def best_of_each_mode(verdicts: Sequence[Verdict]) -> list[Verdict]:
    leaders: dict[str, Verdict] = {}
    for verdict in verdicts:
        leaders.setdefault(verdict.choice.mode, verdict)
    return list(leaders.values())


def unmet(problem: Problem, best: Verdict) -> str | None:
    """Why even the best will not do."""
    closest = f"{best.choice.mode}, {describe(problem, best.choice)}"
    if not best.goodput:
        rate = figure((best.report.rate or 0.0) * best.choice.copies)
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


def describe(problem: Problem, choice: Choice) -> str:
    parts = []
    for phase, count in choice.groups:
        words: list[str] = [] if phase.role == "both" else [phase.role]
        words.append(f"TP{phase.layout.tp}" + f" PP{phase.layout.pp}" * (phase.layout.pp > 1))
        if problem.site.is_cpu:
            words.append(f"on {phase.devices} core{'s' * (phase.devices > 1)}")
        parts.append(f"{count} x {' '.join(words)}")
    text = " + ".join(parts)
    if sum(phase.devices * count for phase, count in choice.groups) > choice.room:
        text += ", sharing"
    return f"{choice.copies} copies of ({text})" if choice.copies > 1 else text


def _per_device(problem: Problem, verdict: Verdict) -> float:
    """Of a given number of devices, those left idle count too."""
    return verdict.goodput / (verdict.choice.devices if problem.rate else problem.devices)


def _fields(problem: Problem, verdict: Verdict) -> dict[str, object]:
    choice = verdict.choice
    return {
        "goodput": verdict.goodput,
        "goodput_per_device": _per_device(problem, verdict),
        "command": problem.command(choice),
        "mode": choice.mode,
        "description": describe(problem, choice),
        "devices": choice.devices,
        "copies": choice.copies,
        "options": problem.options(choice),
        "limit": verdict.limit.text,
        "ttft": verdict.report.ttft,
        "tpot": verdict.report.tpot,
        "simulated_requests": verdict.requests,
    }


def _heading(problem: Problem) -> str:
    mix, objectives = problem.mix, problem.objectives
    return (
        f"workload    {problem.workload.name}: {figure(mix.prompt)} tokens in and "
        f"{figure(mix.decode_steps + 1)} out, on average\n"
        f"objectives  TTFT {objectives.ttft_s:g} s and TPOT {objectives.tpot_s:g} s, "
        "for 90% of requests\n"
        f"costs       {problem.site.costs.label}"
    )


def _candidates(problem: Problem, verdicts: Sequence[Verdict]) -> str:
    rows = [["mode", "instances", "budget", "devices", "goodput", "per device", "limited by"]]
    for each in verdicts:
        choice = each.choice
        phase = choice.groups[0][0]
        budget = problem.pinned(phase.role, "max_num_batched_tokens") or phase.budget or "-"
        figures = str(budget), str(choice.devices), figure(each.goodput)
        per_device = figure(_per_device(problem, each))
        rows.append([choice.mode, describe(problem, choice), *figures, per_device, each.limit.text])
    return table(rows, left=(0, 1, 6))


def _offer(problem: Problem, verdict: Verdict, is_best: bool) -> str:
    choice, report = verdict.choice, verdict.report
    title = f"best, {choice.mode}" if is_best else f"best {choice.mode}"
    lines = [
        f"{title}: {figure(verdict.goodput)} requests/s; p90 TTFT {milliseconds(report.ttft.p90)} "
        f"ms and TPOT {milliseconds(report.tpot.p90)} ms at "
        f"{figure((report.rate or 0.0) * choice.copies)}",
        f"  {problem.command(choice)}",
    ]
    if choice.copies > 1:
        lines.append(
            f"  Run {choice.copies} copies behind a load balancer, each with its own port and "
            f"{choice.room} GPU{'s' * (choice.room > 1)}"
            + (" of one node." if choice.room <= problem.site.devices_per_node else ".")
        )
    return "\n".join(lines)


def _comparison(problem: Problem, leaders: Sequence[Verdict]) -> list[str]:
    rates = {each.choice.mode: _per_device(problem, each) for each in leaders}
    if not (rates.get("split") and rates.get("colocated")):
        return []
    ratio = rates["split"] / rates["colocated"]
    close = ", which is within the simulation's noise" if abs(ratio - 1) < _NOISE else ""
    return [f"Splitting gives {ratio:.2f} times the goodput per device of colocating{close}."]


def _notes(problem: Problem, verdicts: Sequence[Verdict]) -> list[str]:
    found = {each.choice.mode for each in verdicts}
    notes = [f"no {mode} deployment fits" for mode in problem.modes if mode not in found]
    counts = sorted({each.requests for each in verdicts})
    span = f"{counts[0]:,}" + f" to {counts[-1]:,}" * (len(counts) > 1)
    notes.append(f"each run had {span} requests; `splitserve simulate` runs a whole trace")
    if any(each.is_short for each in verdicts):
        notes.append("some runs ended before they were steady, and may flatter; raise --effort")
    return [*notes, *problem.site.costs.notes]
