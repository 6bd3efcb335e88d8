"""What the scheduler keeps of a step, from planning it until it is done, and of all so far."""

from dataclasses import dataclass, field

from splitserve.core.kv_cache.manager import StepWork
from splitserve.core.scheduler.slo import PrefillBudget
from splitserve.core.sequence import Sequence
from splitserve.protocol.step import StepPlan


@dataclass(slots=True)
class Counters:
    prompt_tokens_computed: int = 0
    prompt_tokens_cached: int = 0
    tokens_generated: int = 0
    tokens_drafted: int = 0
    tokens_accepted: int = 0
    preemptions: int = 0


@dataclass(slots=True)
class PlannedStep:
    number: int
    plan: StepPlan
    work: StepWork
    budget: int
    rows: list[int]  # of logits in each data-parallel group, with at least one for each chunk
    context: int = 0  # known tokens of its sequences
    is_scoring: bool = False  # some chunk has several rows
    speculates: bool = False  # some chunk has drafts, or asks for a proposal
    sequences: list[Sequence] = field(default_factory=list)  # one for each chunk
    time_budget: PrefillBudget | None = None
    full_groups: set[int] = field(default_factory=set)  # data-parallel ones that admit no more
    to_preempt: set[Sequence] = field(default_factory=set)  # left out until no step holds them
