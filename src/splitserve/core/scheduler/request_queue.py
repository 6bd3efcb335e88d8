"""The sequences that wait for room or for their prompt to be computed, and the order they go in.

The *fair order* is the order of arrival, except that tenants take turns, and so do the API calls of
one tenant. So only a client's own backlog ever gives way in it. The scheduler may depart from it,
for a priority or a deadline, until a sequence is overdue (see `delay_bound`).
"""

import heapq
from bisect import insort
from collections.abc import Collection
from operator import attrgetter

from splitserve.core.scheduler.fair_share import Room
from splitserve.core.sequence import DeadlineClass, Sequence, SequenceStatus

_ID = attrgetter("id")


class RequestQueue:
    def __init__(self) -> None:
        # By tenant, and then by call. Whoever has just had a turn moves to the back.
        self._new: dict[bytes, dict[int, dict[Sequence, None]]] = {}
        self._resumed: list[Sequence] = []
        self._members: set[Sequence] = set()
        self.is_crowded = False  # there is no room for all of it
        self._fair_order: list[Sequence] | None = None
        self._order: list[Sequence] | None = None

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._members

    @property
    def fair_order(self) -> list[Sequence]:
        if self._fair_order is None:
            order = _in_turns([_in_turns(calls.values()) for calls in self._new.values()])
            if self._resumed:
                order = list(heapq.merge(self._resumed, order, key=_ID))
            self._fair_order = order
        return self._fair_order

    @property
    def order(self) -> list[Sequence]:
        """The order to serve in. A later change makes a new list, and leaves this one as it is."""
        if self._order is None:
            self._order = sorted(self.fair_order, key=self._urgency)
        return self._order

    @property
    def waiting(self) -> list[Sequence]:
        """Those that have no room yet."""
        return [each for each in self.order if each.status is SequenceStatus.WAITING]

    def add(self, sequence: Sequence, *, has_had_turn: bool) -> None:
        """One that `has_had_turn` goes back among those that arrived with it."""
        if has_had_turn:
            insort(self._resumed, sequence, key=_ID)
        else:
            calls = self._new.setdefault(sequence.request.tenant, {})
            calls.setdefault(sequence.call, {})[sequence] = None
        self._members.add(sequence)
        self._fair_order = self._order = None

    def discard(self, sequence: Sequence) -> None:
        if sequence not in self._members:
            return
        self._members.remove(sequence)
        self._fair_order = self._order = None
        sequence.is_overdue = sequence.has_claim = sequence.gave_way = False
        tenant, call = sequence.request.tenant, sequence.call
        calls = self._new.get(tenant, {})
        if sequence not in (backlog := calls.get(call, {})):
            self._resumed.remove(sequence)
            return
        was_calls_turn = next(iter(backlog)) is sequence
        was_tenants_turn = was_calls_turn and next(iter(calls)) == call
        del backlog[sequence]
        if was_calls_turn:
            del calls[call]
            if backlog:
                calls[call] = backlog
        if was_tenants_turn:
            del self._new[tenant]
            if calls:
                self._new[tenant] = calls

    def reorder(self) -> None:
        """Call after changing anything that a sequence's urgency depends on."""
        self._order = None

    def check_fit(self, room: Room) -> None:
        waiting = self.waiting
        blocks = room.kv.blocks_for([len(each.tokens) - each.likely_cached + 1 for each in waiting])
        is_crowded = bool(waiting) and (len(waiting) > sum(room.slots) or blocks > sum(room.blocks))
        if is_crowded != self.is_crowded:
            self.is_crowded, self._order = is_crowded, None

    def _urgency(self, sequence: Sequence) -> tuple[int, ...]:
        if sequence.has_claim:
            return (0,)
        if sequence.is_overdue:
            return (1,)
        # Whoever took a late prompt's room could keep it for a whole answer.
        deadline_class = min(
            sequence.deadline_class,
            DeadlineClass.ON_TIME if self.is_crowded else DeadlineClass.LATE,
        )
        return (2, sequence.priority, deadline_class)


def _in_turns(groups: Collection[Collection[Sequence]]) -> list[Sequence]:
    """The first of each group, then the second of each, and so on."""
    order = [sequence for group in groups for sequence in group]
    if len(groups) in (1, len(order)):
        return order
    turns = {sequence: turn for group in groups for turn, sequence in enumerate(group)}
    return sorted(order, key=turns.__getitem__)
