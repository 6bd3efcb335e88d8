"""Notices a request that nothing moves, whatever the reason, and chooses how to recover.

    quiet -> its instances say what it waits for -> the same answer for too long
    -> resubmit it -> restart the instance -> fail it

Time is counted only while an instance answers polls, so a frozen process is not taken for a stall.
"""

from collections import deque
from dataclasses import dataclass

from msgspec.structs import replace

from splitserve.core.commands import Stalled
from splitserve.core.router.instances import InstanceView
from splitserve.core.router.request_state import RequestState, StallTimer
from splitserve.protocol.messages import Wait
from splitserve.protocol.status import Recovery, Stall

_ESCALATION: tuple[Recovery, ...] = ("resubmit", "restart", "fail")
_REPEAT_TIMEOUTS = 10  # an instance that stalls again within this many is restarted
_LISTED_S = 60.0  # after it is over
_MOST_LISTED = 64


@dataclass(slots=True, eq=False)
class _ListedStall:
    stall: Stall
    state: RequestState | None  # None once the stall is over
    open_at: float


class Watchdog:
    def __init__(self, timeout_s: float) -> None:
        self.count = 0
        self._timeout_s = timeout_s
        self._listed: deque[_ListedStall] = deque(maxlen=_MOST_LISTED)
        self._unlogged: list[Stall] = []

    @property
    def stalls(self) -> list[Stall]:
        return [entry.stall for entry in self._listed]

    def is_stalled(self, state: RequestState, instance: InstanceView, wait: Wait | None) -> bool:
        """Takes one instance's word on what the request waits for."""
        assert state.active is not None
        timers, tokens = state.active.stall_timers, len(state.output)
        timer = timers.get(instance)
        if timer is None or timer.wait != wait or timer.tokens != tokens:
            timers[instance] = StallTimer(wait, tokens, instance.responsive_s)
            return False
        if wait is None:
            return False
        if wait.what == "handoff":
            # The other instance is to blame, unless each only waits for the other.
            is_mutual = all(each.wait and each.wait.what == "handoff" for each in timers.values())
            if not (is_mutual and instance is state.active.route.decode):
                timer.since = instance.responsive_s
        return instance.responsive_s - timer.since >= max(self._timeout_s, wait.patience_s)

    def choose_recovery(
        self, state: RequestState, instance: InstanceView, others: list[InstanceView], now: float
    ) -> Stall:
        """For a request that `is_stalled`. The `others` could take it."""
        assert state.active is not None
        timer = state.active.stall_timers[instance]
        assert timer.wait is not None
        recovery: Recovery
        if timer.wait.what == "step":
            # It may only be slow, so a restart is left to --step-timeout.
            instance.stuck_step = timer.wait.mark
            recovery = "wait" if all(each.is_stuck for each in others) else "resubmit"
        else:
            recovery = self._escalate(state, instance, timer)
        stall = Stall(
            request=state.timeline.name,
            instance=instance.info.id,
            waits_for=timer.wait.what,
            waited_s=round(instance.responsive_s - timer.since, 1),
            recovery=recovery,
        )
        timer.since, state.avoids = instance.responsive_s, instance
        self._report(state, stall, now)
        return stall

    def no_instance(self, state: RequestState, for_s: float, now: float) -> None:
        """No instance can take it. --failover-timeout ends that."""
        if for_s >= self._timeout_s:
            stall = Stall(
                request=state.timeline.name,
                instance=None,
                waits_for="instance",
                waited_s=round(for_s, 1),
                recovery="wait",
            )
            self._report(state, stall, now)

    def tick(self, now: float) -> None:
        for entry in self._listed:
            if (state := entry.state) is None:
                continue
            entry.open_at = now
            if state.timeline.ended or not any(each is entry.stall for each in state.stalls):
                entry.stall, entry.state = replace(entry.stall, is_over=True), None
        for entry in [each for each in self._listed if now - each.open_at > _LISTED_S]:
            self._listed.remove(entry)

    def take_unlogged(self) -> list[Stalled]:
        """Requests that stalled together, and alike, share one line in the log."""
        alike: dict[object, list[Stall]] = {}
        for stall in self._unlogged:
            alike.setdefault(_group_key(stall), []).append(stall)
        self._unlogged.clear()
        return [Stalled(first, len(others)) for first, *others in alike.values()]

    def _escalate(self, state: RequestState, instance: InstanceView, timer: StallTimer) -> Recovery:
        level = sum(each.waits_for not in ("step", "instance") for each in state.stalls)
        if instance.responsive_s - instance.stalled_at > _REPEAT_TIMEOUTS * self._timeout_s:
            instance.stalled_at = instance.responsive_s
        elif timer.since > instance.stalled_at:  # so resubmitting has not cured the instance
            level = max(level, _ESCALATION.index("restart"))
        return _ESCALATION[level]

    def _report(self, state: RequestState, stall: Stall, now: float) -> None:
        is_repeat = state.stalls and _group_key(state.stalls[-1]) == _group_key(stall)
        if is_repeat and stall.recovery == "wait":
            return
        state.stalls.append(stall)
        self.count += 1
        self._unlogged.append(stall)
        self._listed.append(_ListedStall(stall, state, now))


def _group_key(stall: Stall) -> object:
    return stall.instance, stall.waits_for, stall.recovery
