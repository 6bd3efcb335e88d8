"""The search itself.

1. Bound every kind of instance by arithmetic.
2. Draft deployments from those figures, simulate one replica of each kind in the leading drafts,
   and draft again. A kind whose bound never puts it in the lead is never simulated.
3. Try other token budgets for the leaders.
4. Simulate the finalists whole. Only those figures are reported.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

from splitserve.config.engine import Mode
from splitserve.config.parallel import Role
from splitserve.errors import ConfigError
from splitserve.planning.search import trials
from splitserve.planning.search.compose import (
    Draft,
    Family,
    compose,
    fewest,
    network_is_slow,
    sizes,
)
from splitserve.planning.search.phases import Kind, Kinds
from splitserve.planning.search.problem import Choice, Problem
from splitserve.planning.search.verdict import Verdict
from splitserve.planning.search.workers import Job, Workers
from splitserve.planning.simulator.bounds import cluster_ceiling

_LAYOUT_ROUNDS, _BUDGET_ROUNDS, _JOBS_IN_A_ROUND = 4, 2, 5
_KINDS_TO_PAIR = 10
_FINALISTS = 2  # of each mode
_SMALL = 2  # devices, on which there is time for twice the finalists
_IDLE_LOAD = 0.02
_NEAR = 0.7  # of the leading draft's merit


class Planner:
    def __init__(
        self, problem: Problem, workers: Workers, on_done: Callable[[str], object]
    ) -> None:
        """`on_done` is told what the search is doing, after each of its jobs."""
        self._problem, self._workers, self._on_done = problem, workers, on_done
        roles: list[Role] = []
        if "split" in problem.modes or problem.config.role_flags():
            roles += ["prefill", "decode"]
        if problem.modes != ("split",) and not problem.config.role_flags():
            roles.append("both")
        self._kinds = Kinds(problem, roles)

    def plan(self) -> list[Verdict]:
        """The best first."""
        for _ in range(_LAYOUT_ROUNDS):
            unalike: dict[object, Kind] = {}
            for kind in self._leading(depth=4):
                if not kind.measured:
                    unalike.setdefault(kind.likeness, kind)
            self._measure([(kind, kind.phase.budget) for kind in unalike.values()], "layouts")
        for _ in range(_BUDGET_ROUNDS):
            leaders = [kind for kind in self._leading(depth=1, measured=True) if kind.estimate]
            budgets = [(kind, b) for kind in leaders for b in self._kinds.budgets_to_try(kind)]
            self._measure(budgets, "token budgets")
        if not (finalists := self._finalists()):
            raise self._kinds.refusal or ConfigError(
                f"the layouts and counts asked for need more than {self._problem.devices} devices; "
                "raise --devices, or leave them to the search"
            )
        estimates = [(draft.choice, draft.estimate) for draft in finalists]
        count = trials.common_count(self._problem, estimates)
        verdicts = self._confirm([(*self._confirmation(draft), count) for draft in finalists])
        verdicts += self._confirm(self._rebalanced(verdicts))
        return sorted({each.choice: each for each in verdicts}.values(), key=self._rank)

    def _measure(self, wanted: Sequence[tuple[Kind, int | None]], note: str) -> None:
        wanted = wanted[:_JOBS_IN_A_ROUND]
        jobs: list[Job] = [
            (
                trials.measure_phase,
                kind.phase._replace(budget=budget),
                kind.sharers,
                kind.estimate,
                kind.requests,
            )
            for kind, budget in wanted
        ]
        results = self._workers(jobs, lambda: self._on_done(f"single replicas: {note}"))
        for (kind, budget), (goodput, requests) in zip(wanted, results, strict=True):
            kind.requests = requests
            self._kinds.record(kind, budget, goodput)

    def _confirm(self, jobs: Sequence[Job]) -> list[Verdict]:
        return self._workers(jobs, lambda: self._on_done("whole deployments"))

    def _leading(self, depth: int, measured: bool = False) -> list[Kind]:
        """The kinds in each contest's first drafts, those of the winners first."""
        contests = [self._drafts(*contest, measured)[:depth] for contest in self._contests()]
        drafts = [each for row in itertools.zip_longest(*contests) for each in row if each]
        kinds = (kind for draft in drafts if draft.estimate for kind in draft.family.kinds)
        return list(dict.fromkeys(kinds))

    def _contests(self) -> list[tuple[Mode, bool]]:
        """Each mode, and whether KV must stay within nodes."""
        problem, roles = self._problem, self._kinds.by_role
        modes = problem.modes
        contests: list[tuple[Mode, bool]] = []
        if "both" in roles:
            contests.append(("colocated" if "colocated" in modes else "auto", False))
        if "prefill" in roles:
            mode: Mode = "split" if "split" in modes else "auto"
            contests += [(mode, False)] + [(mode, True)] * network_is_slow(problem)
        return contests

    def _drafts(self, mode: Mode, keeps_kv_in_nodes: bool, measured: bool) -> list[Draft]:
        """The best first. With `measured`, any that rest on bounds alone come after the others."""
        problem = self._problem
        is_pair = mode == "split" or bool(problem.config.role_flags())
        roles: tuple[Role, ...] = ("prefill", "decode") if is_pair else ("both",)
        families = (
            Family(mode, kinds, keeps_kv_in_nodes)
            for kinds in itertools.product(*map(self._promising, roles))
            if len({kind.phase.threads for kind in kinds}) == 1
        )
        drafts = [draft for family in families if (draft := self._draft(family))]

        def order(draft: Draft) -> tuple[float, ...]:
            kinds = draft.family.kinds
            if not draft.estimate:
                return 2, max(kind.unloaded_scale for kind in kinds), draft.choice.devices
            is_guess = measured and not all(kind.measured for kind in kinds)
            suffices = problem.rate and draft.estimate >= problem.rate
            return is_guess, draft.choice.devices if suffices else math.inf, -draft.merit

        return sorted(drafts, key=order)

    def _promising(self, role: Role) -> list[Kind]:
        """The most efficient, the smallest, and the quickest when nothing meets the objectives."""
        kinds = self._kinds.by_role[role]
        able = [kind for kind in kinds if kind.estimate]
        best = sorted(able, key=lambda kind: -kind.estimate / kind.phase.devices)[:_KINDS_TO_PAIR]
        fitting = [kind for kind in kinds if kind.phase.devices < self._problem.devices]
        quickest = (
            sorted(fitting, key=lambda kind: kind.unloaded_scale)[:3]
            + sorted(kinds, key=lambda kind: kind.unloaded_scale)[:1]
        )
        return list(dict.fromkeys([*best, *able[:3], *kinds[:1], *quickest]))

    def _draft(self, family: Family) -> Draft | None:
        problem = self._problem
        if problem.rate is None:
            return compose(problem, family, problem.devices)
        if not all(kind.estimate for kind in family.kinds):
            # More devices would not help.
            phases = [kind.phase for kind in family.kinds]
            least = sum(each.devices * (problem.pinned_count(each.role) or 1) for each in phases)
            return compose(problem, family, min(least, problem.devices))
        return fewest(problem, family, problem.rate)

    def _finalists(self) -> list[Draft]:
        problem, contests, finalists = self._problem, self._contests(), []
        count = 2 * _FINALISTS if problem.devices <= _SMALL else _FINALISTS
        for mode, keeps_kv_in_nodes in contests:
            drafts = self._drafts(mode, keeps_kv_in_nodes, measured=True)
            if mode == "split" and not drafts and not keeps_kv_in_nodes:
                drafts = self._sharing()
            drafts = _most_pooled_second(drafts)
            few = problem.rate or (mode != "colocated" and len(contests) > 2)
            finalists += self._startable(drafts, 1 if few else count)
            if mode == "colocated" and "auto" in problem.modes:
                # It can't hand off with one instance, so those with several go first.
                drafts.sort(key=lambda each: (not each.estimate, each.choice.groups[0][1] == 1))
                finalists += self._startable(map(_in_auto, drafts), count // 2)
        return list({draft.choice: draft for draft in finalists}.values())

    def _sharing(self) -> list[Draft]:
        """With too few devices for an instance of each role, the two share them."""
        problem, kinds = self._problem, self._kinds.by_role
        is_part = problem.site.is_cpu and problem.devices < problem.site.devices_per_node
        if is_part or problem.pins_a_role or not (kinds["prefill"] and kinds["decode"]):
            return []
        pair = kinds["prefill"][0], kinds["decode"][0]
        choice = Choice("split", tuple((kind.phase, 1) for kind in pair), problem.devices)
        return [Draft(Family("split", pair), choice, min(kind.estimate for kind in pair) / 2)]

    def _startable(self, drafts: Iterable[Draft], count: int) -> list[Draft]:
        """The first that `serve` would take. A hopeless one counts only if all are."""
        found: list[Draft] = []
        for draft in drafts:
            if len(found) == count or (found and not draft.estimate):
                break
            if self._starts(draft.choice):
                found.append(draft)
        return found

    def _starts(self, choice: Choice) -> bool:
        try:
            self._problem.cluster(choice)
        except ConfigError as error:
            self._kinds.refusal = error
            return False
        return True

    def _confirmation(self, draft: Draft) -> Job:
        problem, choice = self._problem, draft.choice
        if not draft.estimate:
            ceiling = cluster_ceiling(problem.cluster(choice), problem.mix)
            return trials.confirm_idle, choice, _IDLE_LOAD * ceiling.rate * choice.copies
        if problem.rate is None:
            return trials.confirm, choice, 0.9 * draft.estimate
        ladder = {choice.devices: choice}
        for devices in sizes(choice.devices // 2, min(problem.devices, 4 * choice.devices + 8)):
            if other := compose(problem, draft.family, devices):
                ladder.setdefault(other.choice.devices, _like(choice, other.choice))
        choices = [ladder[n] for n in sorted(ladder) if self._starts(ladder[n])]
        return trials.confirm_fewest, choices, choices.index(choice)

    def _rebalanced(self, verdicts: Sequence[Verdict]) -> list[Job]:
        """The best split, with devices moved to the role that limits it."""
        problem = self._problem
        splits = [each for each in verdicts if each.choice.mode == "split" and each.goodput]
        if not splits or problem.rate or problem.pins_a_role:
            return []
        best = min(splits, key=self._rank)
        if best.limit.role is None:
            return []
        (short, more), (spare, _) = sorted(
            best.choice.groups, key=lambda group: group[0].role != best.limit.role
        )
        room = best.choice.room
        fewer = (room - (more + 1 + more // 12) * short.devices) // spare.devices
        counts = {spare: fewer, short: (room - fewer * spare.devices) // short.devices}
        choice = best.choice._replace(groups=tuple((p, counts[p]) for p, _ in best.choice.groups))
        is_new = fewer > 0 and self._starts(choice)
        return [(trials.confirm, choice, best.goodput, best.requests)] if is_new else []

    def _rank(self, verdict: Verdict) -> tuple[float, ...]:
        rate = self._problem.rate
        suffices = rate and verdict.goodput >= rate * (1 - 1e-9)
        scale = verdict.report.slo_scale or math.inf
        choice = verdict.choice
        ranks = choice.copies * sum(phase.layout.size * count for phase, count in choice.groups)
        return choice.devices if suffices else math.inf, -verdict.goodput, ranks, scale


def _most_pooled_second(drafts: list[Draft]) -> list[Draft]:
    """Many small replicas share a queue, and so do better than one of them alone would suggest."""
    near = [each for each in drafts[1:] if each.merit > _NEAR * drafts[0].merit]
    if not near:
        return drafts
    pooled = max(near, key=lambda each: each.choice.groups[0][1])
    return [drafts[0], pooled, *(each for each in drafts[1:] if each is not pooled)]


def _in_auto(draft: Draft) -> Draft:
    """Auto mode sizes its own steps."""
    groups = tuple((phase._replace(budget=None), count) for phase, count in draft.choice.groups)
    return draft._replace(choice=draft.choice._replace(mode="auto", groups=groups))


def _like(model: Choice, sized: Choice) -> Choice:
    """`model`'s mode and instances, in the numbers that `sized` has."""
    groups = tuple((a[0], b[1]) for a, b in zip(model.groups, sized.groups, strict=True))
    return sized._replace(mode=model.mode, groups=groups)
