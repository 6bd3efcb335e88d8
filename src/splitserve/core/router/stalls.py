"""Notices a request that nothing moves, whatever the reason, and chooses the cure.

    quiet -> its instances say what it waits for -> the same answer for too long
    -> resubmit it -> restart the instance -> fail it

Time is counted only while an instance answers polls, so no freeze, its own or ours, makes a stall.
"""

from collections import deque
from dataclasses import dataclass

from msgspec.structs import replace

from splitserve.core.commands import Stalled
from splitserve.core.router.instances import InstanceView
from splitserve.core.router.request_state import RequestState, StallTimer
from splitserve.protocol.messages import Wait
from splitserve.protocol.status import Recovery, Stall

_LADDER: tuple[Recovery, ...] = ("resubmit", "restart", "fail")
_PROBATION = 10  # timeouts, for which an instance's stall is held against it
_LISTED_S = 60.0  # after it is over
_MOST_LISTED = 64


@dataclass(slots=True, eq=False)
class _Entry:
    stall: Stall
    flight: RequestState | None  # None once the stall is over
    open_at: float


class Watchdog:
    def __init__(self, timeout_s: float) -> None:
        self.count = 0
        self._timeout_s = timeout_s
        self._listed: deque[_Entry] = deque(maxlen=_MOST_LISTED)
        self._news: list[Stall] = []

    @property
    def stalls(self) -> list[Stall]:
        return [entry.stall for entry in self._listed]

    def is_stalled(self, flight: RequestState, member: InstanceView, wait: Wait | None) -> bool:
        """Takes one end's answer."""
        assert flight.leg is not None
        vigils, tokens = flight.leg.vigils, len(flight.output)
        vigil = vigils.get(member)
        if vigil is None or vigil.wait != wait or vigil.tokens != tokens:
            vigils[member] = StallTimer(wait, tokens, member.watched_s)
            return False
        if wait is None:
            return False
        if wait.what == "handoff":
            # The other end is to blame, unless each only waits for the other.
            is_mutual = all(each.wait and each.wait.what == "handoff" for each in vigils.values())
            if not (is_mutual and member is flight.leg.route.decode):
                vigil.since = member.watched_s
        return member.watched_s - vigil.since >= max(self._timeout_s, wait.patience_s)

    def prescribe(
        self, flight: RequestState, member: InstanceView, others: list[InstanceView], now: float
    ) -> Stall:
        """For a request that `is_stalled`. The `others` could take it."""
        assert flight.leg is not None
        vigil = flight.leg.vigils[member]
        assert vigil.wait is not None
        recovery: Recovery
        if vigil.wait.what == "step":
            # Only time can tell it from a slow one, and --step-timeout says how much.
            member.stuck_step = vigil.wait.mark
            recovery = "wait" if all(each.is_stuck for each in others) else "resubmit"
        else:
            recovery = self._escalate(flight, member, vigil)
        stall = Stall(
            request=flight.timeline.name,
            instance=member.info.id,
            waits_for=vigil.wait.what,
            waited_s=round(member.watched_s - vigil.since, 1),
            recovery=recovery,
        )
        vigil.since, flight.avoids = member.watched_s, member
        self._report(flight, stall, now)
        return stall

    def stranded(self, flight: RequestState, for_s: float, now: float) -> None:
        """No instance can take it. --failover-timeout ends that."""
        if for_s >= self._timeout_s:
            stall = Stall(
                request=flight.timeline.name,
                instance=None,
                waits_for="instance",
                waited_s=round(for_s, 1),
                recovery="wait",
            )
            self._report(flight, stall, now)

    def tick(self, now: float) -> None:
        for entry in self._listed:
            if (flight := entry.flight) is None:
                continue
            entry.open_at = now
            if flight.timeline.ended or not any(each is entry.stall for each in flight.stalls):
                entry.stall, entry.flight = replace(entry.stall, is_over=True), None
        for entry in [each for each in self._listed if now - each.open_at > _LISTED_S]:
            self._listed.remove(entry)

    def take_news(self) -> list[Stalled]:
        """Requests that stalled together, and alike, are one piece of news."""
        alike: dict[object, list[Stall]] = {}
        for stall in self._news:
            alike.setdefault(_kind(stall), []).append(stall)
        self._news.clear()
        return [Stalled(first, len(others)) for first, *others in alike.values()]

    def _escalate(self, flight: RequestState, member: InstanceView, vigil: StallTimer) -> Recovery:
        rung = sum(each.waits_for not in ("step", "instance") for each in flight.stalls)
        if member.watched_s - member.stalled_at > _PROBATION * self._timeout_s:
            member.stalled_at = member.watched_s
        elif vigil.since > member.stalled_at:  # so resubmitting has not cured the instance
            rung = max(rung, _LADDER.index("restart"))
        return _LADDER[rung]

    def _report(self, flight: RequestState, stall: Stall, now: float) -> None:
        if stall.recovery == "wait" and flight.stalls and _kind(flight.stalls[-1]) == _kind(stall):
            return
        flight.stalls.append(stall)
        self.count += 1
        self._news.append(stall)
        self._listed.append(_Entry(stall, flight, now))


def _kind(stall: Stall) -> object:
    return stall.instance, stall.waits_for, stall.recovery
