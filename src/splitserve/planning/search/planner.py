"""The search itself.

1. Compute an analytic bound on the goodput of every replica spec.
2. Build candidate deployments from those figures, simulate one replica of each spec in the leading
   candidates, and repeat. A spec whose bound never puts it in the lead is never simulated.
3. Try other token budgets for the leaders.
4. Simulate the finalists whole. Only those figures are reported.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

from splitserve.config.engine import Mode
from splitserve.config.parallel import Role
from splitserve.errors import ConfigError
from splitserve.planning.search import evaluate
from splitserve.planning.search.candidates import CandidatePlan, Topology
from splitserve.planning.search.problem import DeploymentPlan, Problem
from splitserve.planning.search.replicas import ReplicaEstimate, ReplicaEstimates
from splitserve.planning.search.results import PlanResult
from splitserve.planning.search.workers import SearchJob, Workers
from splitserve.planning.simulator.bounds import cluster_bound

_LAYOUT_ROUNDS, _BUDGET_ROUNDS, _JOBS_IN_A_ROUND = 4, 2, 5
_REPLICAS_TO_PAIR = 10
_FINALISTS = 2  # of each mode
_SMALL = 2  # devices, on which there is time for twice the finalists
_IDLE_LOAD = 0.02
_NEAR = 0.7  # of the leading candidate's score


class Planner:
    def __init__(
        self, problem: Problem, workers: Workers, on_done: Callable[[str], object]
    ) -> None:
        """`on_done` is told what the search is doing, after each of its jobs."""
        self._problem, self._workers, self._on_done = problem, workers, on_done
        modes, has_role_flags = problem.modes, bool(problem.config.role_flags())
        # Each mode to search, and whether KV must stay within nodes.
        self._variants: list[tuple[Mode, bool]] = []
        roles: list[Role] = []
        if modes != ("split",) and not has_role_flags:
            self._variants.append(("colocated" if "colocated" in modes else "auto", False))
            roles = ["both"]
        if "split" in modes or has_role_flags:
            mode: Mode = "split" if "split" in modes else "auto"
            self._variants += [(mode, False)] + [(mode, True)] * problem.network_is_slow
            roles = ["prefill", "decode", *roles]
        self._replicas = ReplicaEstimates(problem, roles)

    def search(self) -> list[PlanResult]:
        """The best first."""
        for _ in range(_LAYOUT_ROUNDS):
            dissimilar: dict[object, ReplicaEstimate] = {}
            for replica in self._leading(depth=4):
                if not replica.measured:
                    dissimilar.setdefault(replica.similarity_key, replica)
            self._measure([(each, each.spec.budget) for each in dissimilar.values()], "layouts")
        for _ in range(_BUDGET_ROUNDS):
            leaders = [each for each in self._leading(depth=1, measured=True) if each.estimate]
            budgets = [(r, b) for r in leaders for b in self._replicas.budgets_to_try(r)]
            self._measure(budgets, "token budgets")
        if not (finalists := self._finalists()):
            raise self._replicas.refusal or ConfigError(
                f"the layouts and counts asked for need more than {self._problem.devices} devices; "
                "raise --devices, or leave them to the search"
            )
        estimates = [(each.plan, each.estimate) for each in finalists]
        count = evaluate.common_count(self._problem, estimates)
        results = self._confirm([(*self._confirmation(each), count) for each in finalists])
        results += self._confirm(self._rebalanced(results))
        return sorted({each.plan: each for each in results}.values(), key=self._rank)

    def _measure(self, wanted: Sequence[tuple[ReplicaEstimate, int | None]], note: str) -> None:
        wanted = wanted[:_JOBS_IN_A_ROUND]
        jobs = [(evaluate.measure_replica, replica, budget) for replica, budget in wanted]
        measured = self._workers(jobs, lambda: self._on_done(f"single replicas: {note}"))
        for (replica, budget), (goodput, requests) in zip(wanted, measured, strict=True):
            replica.requests = requests
            self._replicas.record(replica, budget, goodput)

    def _confirm(self, jobs: Sequence[SearchJob]) -> list[PlanResult]:
        return self._workers(jobs, lambda: self._on_done("whole deployments"))

    def _leading(self, depth: int, measured: bool = False) -> list[ReplicaEstimate]:
        """The replicas in each variant's top `depth` candidates, those of the best first."""
        variants = [self._candidates(*variant, measured)[:depth] for variant in self._variants]
        candidates = [each for row in itertools.zip_longest(*variants) for each in row if each]
        replicas = (r for each in candidates if each.estimate for r in each.topology.replicas)
        return list(dict.fromkeys(replicas))

    def _candidates(
        self, mode: Mode, keeps_kv_in_nodes: bool, measured: bool
    ) -> list[CandidatePlan]:
        """The best first. With `measured`, any that rest on bounds alone come after the others."""
        problem = self._problem
        is_pair = mode == "split" or bool(problem.config.role_flags())
        roles: tuple[Role, ...] = ("prefill", "decode") if is_pair else ("both",)
        bests = (
            Topology(problem, mode, replicas, keeps_kv_in_nodes).best()
            for replicas in itertools.product(*map(self._promising, roles))
            if _can_pair(replicas)
        )

        def order(candidate: CandidatePlan) -> tuple[float, ...]:
            replicas = candidate.topology.replicas
            if not candidate.estimate:
                return 2, max(each.unloaded_scale for each in replicas), candidate.plan.devices
            is_guess = measured and not all(each.measured for each in replicas)
            suffices = problem.rate and candidate.estimate >= problem.rate
            return is_guess, candidate.plan.devices if suffices else math.inf, -candidate.score

        return sorted(filter(None, bests), key=order)

    def _promising(self, role: Role) -> list[ReplicaEstimate]:
        """The most efficient, the smallest, and the quickest when nothing meets the objectives."""
        replicas = self._replicas.by_role[role]
        able = [each for each in replicas if each.estimate]
        best = sorted(able, key=lambda each: -each.estimate / each.spec.devices)[:_REPLICAS_TO_PAIR]
        fitting = [each for each in replicas if each.spec.devices < self._problem.devices]
        quickest = (
            sorted(fitting, key=lambda each: each.unloaded_scale)[:3]
            + sorted(replicas, key=lambda each: each.unloaded_scale)[:1]
        )
        return list(dict.fromkeys([*best, *able[:3], *replicas[:1], *quickest]))

    def _finalists(self) -> list[CandidatePlan]:
        problem, variants, finalists = self._problem, self._variants, []
        count = 2 * _FINALISTS if problem.devices <= _SMALL else _FINALISTS
        for mode, keeps_kv_in_nodes in variants:
            candidates = self._candidates(mode, keeps_kv_in_nodes, measured=True)
            if mode == "split" and not candidates and not keeps_kv_in_nodes:
                candidates = self._sharing()
            candidates = _most_pooled_second(candidates)
            few = problem.rate or (mode != "colocated" and len(variants) > 2)
            finalists += self._startable(candidates, 1 if few else count)
            if mode == "colocated" and "auto" in problem.modes:
                # It can't hand off with one instance, so those with several go first.
                candidates.sort(key=lambda each: (not each.estimate, each.plan.groups[0][1] == 1))
                finalists += self._startable(map(_in_auto, candidates), count // 2)
        return list({each.plan: each for each in finalists}.values())

    def _sharing(self) -> list[CandidatePlan]:
        """With too few devices for an instance of each role, the two share them."""
        problem, replicas = self._problem, self._replicas.by_role
        is_part = problem.env.is_cpu and problem.devices < problem.env.devices_per_node
        if is_part or problem.pins_a_role or not (replicas["prefill"] and replicas["decode"]):
            return []
        pair = replicas["prefill"][0], replicas["decode"][0]
        plan = DeploymentPlan("split", tuple((each.spec, 1) for each in pair), problem.devices)
        estimate = min(each.estimate for each in pair) / 2
        return [CandidatePlan(Topology(problem, "split", pair), plan, estimate)]

    def _startable(self, candidates: Iterable[CandidatePlan], count: int) -> list[CandidatePlan]:
        """The first `count` that `serve` accepts. One with no goodput counts only if none has."""
        found: list[CandidatePlan] = []
        for candidate in candidates:
            if len(found) == count or (found and not candidate.estimate):
                break
            if self._starts(candidate.plan):
                found.append(candidate)
        return found

    def _starts(self, plan: DeploymentPlan) -> bool:
        try:
            self._problem.cluster(plan)
        except ConfigError as error:
            self._replicas.refusal = error
            return False
        return True

    def _confirmation(self, candidate: CandidatePlan) -> SearchJob:
        problem, plan = self._problem, candidate.plan
        if not candidate.estimate:
            bound = cluster_bound(problem.cluster(plan), problem.mean)
            return evaluate.confirm_idle, plan, _IDLE_LOAD * bound.rate * plan.copies
        if problem.rate is None:
            return evaluate.confirm, plan, 0.9 * candidate.estimate
        by_size = {plan.devices: plan}
        most = min(problem.devices, 4 * plan.devices + 8)
        for other in candidate.topology.growing(plan.devices // 2, most):
            sized = (other if other.plan.mode == plan.mode else _in_auto(other)).plan
            by_size.setdefault(sized.devices, sized)
        plans = [by_size[n] for n in sorted(by_size) if self._starts(by_size[n])]
        return evaluate.confirm_fewest, plans, plans.index(plan)

    def _rebalanced(self, results: Sequence[PlanResult]) -> list[SearchJob]:
        """The best split, with devices moved to the role that limits it."""
        problem = self._problem
        splits = [each for each in results if each.plan.mode == "split" and each.goodput]
        if not splits or problem.rate or problem.pins_a_role:
            return []
        best = min(splits, key=self._rank)
        if best.limit.role is None:
            return []
        (short, more), (spare, _) = sorted(
            best.plan.groups, key=lambda group: group[0].role != best.limit.role
        )
        copy_size = best.plan.copy_size
        fewer = (copy_size - (more + 1 + more // 12) * short.devices) // spare.devices
        counts = {spare: fewer, short: (copy_size - fewer * spare.devices) // short.devices}
        plan = best.plan._replace(groups=tuple((p, counts[p]) for p, _ in best.plan.groups))
        is_new = fewer > 0 and self._starts(plan)
        return [(evaluate.confirm, plan, best.goodput, best.requests)] if is_new else []

    def _rank(self, result: PlanResult) -> tuple[float, ...]:
        rate = self._problem.rate
        suffices = rate and result.goodput >= rate * (1 - 1e-9)
        scale = result.report.slo_scale or math.inf
        plan = result.plan
        ranks = plan.copies * sum(spec.layout.size * count for spec, count in plan.groups)
        return plan.devices if suffices else math.inf, -result.goodput, ranks, scale


def _can_pair(replicas: Sequence[ReplicaEstimate]) -> bool:
    """One flag sets the threads for every role, and one sets expert parallelism."""
    specs = [each.spec for each in replicas]
    choices = {spec.layout.expert_parallel for spec in specs if spec.layout.stage_size > 1}
    return len({spec.threads for spec in specs}) == 1 and len(choices) <= 1


def _most_pooled_second(candidates: list[CandidatePlan]) -> list[CandidatePlan]:
    """Moves the near-best candidate with the most replicas to second place.

    Replicas that share a queue do better than a single one's goodput suggests.
    """
    near = [each for each in candidates[1:] if each.score > _NEAR * candidates[0].score]
    if not near:
        return candidates
    pooled = max(near, key=lambda each: each.plan.groups[0][1])
    return [candidates[0], pooled, *(each for each in candidates[1:] if each is not pooled)]


def _in_auto(candidate: CandidatePlan) -> CandidatePlan:
    """Auto mode sizes its own steps."""
    groups = tuple((spec._replace(budget=None), count) for spec, count in candidate.plan.groups)
    return candidate._replace(plan=candidate.plan._replace(mode="auto", groups=groups))
