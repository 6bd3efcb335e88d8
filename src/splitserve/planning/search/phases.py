"""Every kind of instance that fits, and what is known so far of one replica's goodput."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from splitserve.bench.workloads.requests import Workload
from splitserve.config.parallel import Layout, Role
from splitserve.errors import ConfigError
from splitserve.planning.search.problem import Phase, Problem
from splitserve.planning.simulator.bounds import Replica
from splitserve.planning.simulator.traffic import MOST_SHARERS, excerpt
from splitserve.protocol.step_shape import prefill_shape

_STAGES = (1, 2, 3, 4, 6, 8, 12, 16)
_CPU_STAGES = (1, 2, 4)
_GPU_BUDGETS = tuple(1 << power for power in range(7, 15))
_CPU_BUDGETS = tuple(1 << power for power in range(5, 12))
_SAMPLE_REQUESTS = 300
# A bound may be this much too low, and a budget must gain this much to be believed.
_BOUND_ERROR = 1.05
_NOISE = 1.02
_UNBOUNDED = 1e9
# Steps of unequal length leave a pipeline's stages idle. A guess, for each doubling of them.
_PIPELINE_FILL = 0.95


@dataclass(eq=False)
class Kind:
    """A role, a layout and a thread count, at the best token budget found for them."""

    phase: Phase
    unloaded_scale: float  # over 1: it misses the objectives even with no load
    bound: float
    sharers: int  # replicas that a deployment is expected to have
    measured: dict[int | None, float] = field(default_factory=dict)  # by budget
    estimate: float = 0.0
    requests: int | None = None  # in each of its runs

    @property
    def likeness(self) -> tuple[Role, int, bool]:
        """Kinds that share this fall about equally short of their bounds."""
        role, layout, threads, _ = self.phase
        return role, layout.tp * threads, layout.pp > 1


class Kinds:
    def __init__(self, problem: Problem, roles: list[Role]) -> None:
        self._problem = problem
        self._budgets = _CPU_BUDGETS if problem.site.is_cpu else _GPU_BUDGETS
        self._samples: dict[int, Workload] = {}
        self.refusal: ConfigError | None = None  # of the largest that did not fit
        self.by_role: dict[Role, list[Kind]] = {role: [] for role in roles}
        for role, kinds in self.by_role.items():
            for phase in _phases(problem, role):
                try:
                    kinds.append(self._bound(phase))
                except ConfigError as error:
                    self.refusal = error

    def record(self, kind: Kind, budget: int | None, goodput: float) -> None:
        if not kind.measured or goodput > _NOISE * kind.estimate:
            kind.phase, kind.estimate = kind.phase._replace(budget=budget), goodput
        kind.measured[budget] = goodput
        # The rest are taken to fall as far short of their bounds as the most like them that did.
        kinds = self.by_role[kind.phase.role]
        known = [each for each in kinds if each.measured and each.bound]
        for other in kinds:
            if known and not other.measured:
                alike = [each for each in known if each.likeness == other.likeness]
                ratio = max(each.estimate / each.bound for each in alike or known)
                other.estimate = other.bound * min(1.0, ratio * (1.0 if alike else 1.25))

    def budgets_to_try(self, kind: Kind) -> list[int]:
        """The untried neighbours of its best."""
        role, budget = kind.phase.role, kind.phase.budget
        if budget is None or self._problem.pinned(role, "max_num_batched_tokens"):
            return []
        near = (budget // 2, budget * 2)
        return [each for each in near if each in self._budgets and each not in kind.measured]

    def _bound(self, phase: Phase) -> Kind:
        problem, role, objectives = self._problem, phase.role, self._problem.objectives
        scales: dict[int | None, float] = {}
        replicas: dict[int | None, Replica] = {}
        for budget in self._likely_budgets(phase):
            with contextlib.suppress(ConfigError):  # a long step's rows may not fit
                replicas[budget] = self._replica(phase._replace(budget=budget))
                scales[budget] = replicas[budget].unloaded_scale(role, self._sample(1), objectives)
                if not 1 < scales[budget] < 3:
                    break
        budget = min(scales, key=scales.__getitem__)
        replica, rate = replicas[budget], 0.0
        if scales[budget] <= _BOUND_ERROR:
            rate = min(_UNBOUNDED, replica.ceiling(role, problem.mix, objectives.tpot_s).rate)
        sharers = problem.devices / phase.devices / (1 if role == "both" else 2)
        if problem.rate and rate:
            sharers = problem.rate / rate
        sharers = min(MOST_SHARERS, 1 << int(math.log2(max(1, sharers))))
        if role != "decode":
            ttft_s = objectives.ttft_s * max(1.0, scales[budget])
            rate = replica.queueing_ceiling(self._sample(sharers), ttft_s, rate)
            rate *= _PIPELINE_FILL ** math.log2(phase.layout.pp)
        return Kind(phase._replace(budget=budget), scales[budget], rate, sharers, estimate=rate)

    def _likely_budgets(self, phase: Phase) -> list[int | None]:
        """First the longest step that leaves room within the objective, and then those nearest."""
        problem, objectives = self._problem, self._problem.objectives
        if phase.role == "decode" or problem.pinned(phase.role, "max_num_batched_tokens"):
            self._replica(phase)
            return [None]
        replica = self._replica(phase._replace(budget=self._budgets[0]))
        longest_s = objectives.ttft_s / 3
        if phase.role == "both" and problem.mix.decode_steps:
            # Short steps make up for full ones. But in a burst all are full, and in a pipeline
            # the short ones queue behind them at every stage.
            evens_out = not problem.is_irregular and phase.layout.pp == 1
            longest_s = min(objectives.ttft_s, objectives.tpot_s * (2 if evens_out else 1))
        short = [b for b in self._budgets[:-1] if replica.step_s(prefill_shape(b))[1] <= longest_s]
        first = max(short, default=self._budgets[0])
        return [*sorted(self._budgets, key=lambda each: abs(math.log2(each / first) - 0.25))]

    def _replica(self, phase: Phase) -> Replica:
        return Replica(self._problem.alone(phase), self._problem.site.costs)

    def _sample(self, sharers: int) -> Workload:
        if sharers not in self._samples:
            self._samples[sharers] = excerpt(self._problem.workload, _SAMPLE_REQUESTS, sharers)
        return self._samples[sharers]


def _phases(problem: Problem, role: Role) -> Iterator[Phase]:
    """The smallest first. A tensor parallel group stays within a node."""
    site, devices = problem.site, problem.devices
    node = min(devices, site.devices_per_node)
    widths = [n for n in range(1, node + 1) if node % n == 0 or n.bit_count() == 1]
    tps, pps = [tp for tp in widths if tp <= 8], _CPU_STAGES if site.is_cpu else _STAGES
    tp, pp, threads = problem.pinned(role, "tp"), problem.pinned(role, "pp"), problem.config.threads
    combinations = itertools.product(
        [tp] if tp else tps,
        [pp] if pp else pps,
        ([threads] if threads else widths) if site.is_cpu else [1],
    )
    phases = [Phase(role, Layout(tp, pp), threads) for tp, pp, threads in combinations]
    for phase in sorted(phases, key=lambda each: each.devices):
        is_known = site.costs.supports(phase.layout) or (tp and phase.layout.pp == (pp or 1))
        if phase.devices <= devices and is_known:
            yield phase
