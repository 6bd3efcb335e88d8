"""A deployment's status, as data and as one line for the log."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from msgspec.structs import asdict, replace

from splitserve.config.kv_store import TierName
from splitserve.core.router.instances import InstanceView
from splitserve.protocol.instance_info import InstanceInfo
from splitserve.protocol.status import (
    TIER_COUNTERS,
    HandoffStatus,
    InstanceLoad,
    InstanceState,
    InstanceStatus,
    SpeculationStatus,
    Stall,
    TierStats,
)
from splitserve.runtime.supervisor.instance_state import SupervisedInstance

_MOST_INSTANCES_IN_A_LINE = 8


@dataclass
class HandoffTotals:
    """Totals that outlast the instances that counted them."""

    transport: str = "none"  # expected, until one has been used
    used: set[str] = field(default_factory=set)
    completed: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    size_bytes: int = 0

    def count(self, before: InstanceLoad, now: InstanceLoad) -> None:
        self.used.update(now.handoff_transports)
        self.completed += now.handoffs_completed - before.handoffs_completed
        self.failures += Counter(now.handoff_failures) - Counter(before.handoff_failures)
        self.size_bytes += now.handoff_bytes - before.handoff_bytes

    def status(self) -> HandoffStatus:
        return HandoffStatus(
            transport="+".join(sorted(self.used)) or self.transport,
            completed=self.completed,
            failed=self.failures.total(),
            failures=dict(self.failures),
            bytes=self.size_bytes,
        )


def with_new_drafts(
    total: SpeculationStatus, before: InstanceLoad, now: InstanceLoad
) -> SpeculationStatus:
    return SpeculationStatus(
        drafted=total.drafted + now.tokens_drafted - before.tokens_drafted,
        accepted=total.accepted + now.tokens_accepted - before.tokens_accepted,
    )


class TierTotals:
    """Counts that outlast their instances, beside what the present ones hold."""

    def __init__(self) -> None:
        self._counts: dict[TierName, Counter[str]] = defaultdict(Counter)

    def count(self, before: InstanceLoad, now: InstanceLoad) -> None:
        for tier, stats in now.kv_store.items():
            counts, earlier = self._counts[tier], before.kv_store.get(tier, TierStats())
            for name in TIER_COUNTERS:
                counts[name] += getattr(stats, name) - getattr(earlier, name)

    def status(self, instances: list[InstanceStatus]) -> dict[TierName, TierStats]:
        totals = {}
        for tier, counts in self._counts.items():
            present = [each.kv_store[tier] for each in instances if tier in each.kv_store]
            sizes = [each.used_bytes for each in present]
            totals[tier] = replace(
                TierStats(is_backing_off=any(each.is_backing_off for each in present)),
                # Instances share a store, and each has its own RAM.
                used_bytes=sum(sizes) if tier == "ram" else max(sizes, default=0),
                **counts,
            )
        return totals


def supervised_status(instance: SupervisedInstance, view: InstanceView | None) -> InstanceStatus:
    config = instance.config
    load = view.load if view and view.info is instance.info else None
    return InstanceStatus(
        id=config.id,
        role=view.role if view else config.role,
        # It is of no use until the router has reached it.
        state="starting" if instance.state == "ready" and load is None else instance.state,
        pids=instance.pids,
        backend=instance.info.backend if instance.info else config.backend,
        tp=config.layout.tp,
        pp=config.layout.pp,
        dp=config.layout.dp,
        expert_parallel=config.layout.expert_parallel,
        restarts=instance.restarts,
        error=instance.error,
        **asdict(
            load or InstanceLoad(kv_blocks_total=(config.cache.num_blocks or 0) * config.layout.dp)
        ),
    )


def joined_status(
    info: InstanceInfo,
    state: InstanceState,
    load: InstanceLoad | None = None,
    error: str | None = None,
) -> InstanceStatus:
    return InstanceStatus(
        id=info.id,
        role=info.role,
        state=state,
        pids=info.pids,
        backend=info.backend,
        tp=info.layout.tp,
        pp=info.layout.pp,
        dp=info.layout.dp,
        expert_parallel=info.layout.expert_parallel,
        error=error,
        **asdict(
            load or InstanceLoad(kv_blocks_total=info.all_kv_tokens // info.fingerprint.block_size)
        ),
    )


def view_status(view: InstanceView) -> InstanceStatus:
    state: InstanceState = "draining" if view.stats.draining else "ready"
    return replace(joined_status(view.info, state, view.load), role=view.role)


def stall_line(stall: Stall, others: int) -> str:
    deadline = "--step-timeout" if stall.instance else "--failover-timeout"
    recovery = {
        "resubmit": "resubmitting",
        "restart": f"restarting {stall.instance}",
        "fail": "giving up",
        "wait": f"with nowhere else to go, waiting until {deadline}",
    }[stall.recovery]
    more = f" and {others} more" if others else ""
    return f"stall: request {stall.request}{more} {stall.symptom}; {recovery}"


def status_line(now: list[InstanceStatus], before: list[InstanceStatus], elapsed_s: float) -> str:
    """What each instance holds and how fast it goes. If none moves, what each is waiting for."""
    earlier: dict[tuple[object, ...], InstanceLoad] = {
        (each.id, *each.pids): each for each in before
    }
    rates = []
    for each in now:
        then = earlier.get((each.id, *each.pids), InstanceLoad())
        prompt = each.prompt_tokens_computed - then.prompt_tokens_computed
        output = each.tokens_generated - then.tokens_generated
        rates.append((max(prompt, 0) / elapsed_s, max(output, 0) / elapsed_s))
    moves = any(map(any, rates))
    parts = [
        _describe(each, rate if moves else None) for each, rate in zip(now, rates, strict=True)
    ]
    if len(parts) > _MOST_INSTANCES_IN_A_LINE:
        more = len(parts) - _MOST_INSTANCES_IN_A_LINE
        parts[_MOST_INSTANCES_IN_A_LINE:] = [f"{more} more in /status"]
    return " | ".join(parts) or "requests are waiting for an instance to join"


def _describe(each: InstanceStatus, rates: tuple[float, float] | None) -> str:
    if each.state not in ("ready", "draining"):
        return f"{each.id}: {each.state}"
    if rates:
        doing = f"{rates[0]:.0f} prompt and {rates[1]:.0f} output tokens/s"
    else:
        doing = (
            f"waiting for {each.waiting_for or ('a step to finish' if each.running else 'work')}"
        )
    return (
        f"{each.id}: {each.waiting + each.importing} waiting, {each.running} running, "
        f"{each.leased} on lease, {each.swapped} swapped, "
        f"KV {each.kv_blocks_in_use / each.kv_blocks_total:.1%}, {doing}"
    )
