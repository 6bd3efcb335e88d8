"""Who gives way when an instance has no room: tenants share it evenly, and so do a tenant's calls.

A share is a count of sequences. Room is taken only from a client that holds at least two more than
the one that gets it, so the two never swap back and forth.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from splitserve.core.kv_cache.manager import KVCacheManager
from splitserve.core.sequence import Sequence

# A call that holds less of the room than this is left whole. Otherwise a queue of requests with a
# few choices each would run one choice at a time, and keep preempting the rest.
_LEAST_CALL_SHARE = 1 / 16
_CLAIMS_A_STEP = 8


class Room(NamedTuple):
    """What is free in each of an instance's data-parallel groups."""

    slots: list[int]
    blocks: list[int]  # beyond one for each stream to grow into
    kv: KVCacheManager


class FairShares:
    def __init__(self, holders: list[Sequence]) -> None:
        self._tenants = Counter([each.request.tenant for each in holders])
        self._calls = Counter([each.call for each in holders])
        self._least_call = _LEAST_CALL_SHARE * len(holders)

    def held(self, sequence: Sequence) -> tuple[int, int]:
        """By its tenant, and by its call."""
        return self._tenants.get(sequence.request.tenant, 0), self._calls.get(sequence.call, 0)

    def _count(self, sequence: Sequence, change: int) -> None:
        self._tenants[sequence.request.tenant] += change
        self._calls[sequence.call] += change

    def victim(self, claimant: Sequence, candidates: Iterable[Sequence]) -> Sequence | None:
        """The youngest of the least urgent sequences of the client that holds the most."""
        return max(
            (each for each in candidates if self._gives_way(each, claimant)),
            key=lambda each: (self.held(each), each.priority, each.id),
            default=None,
        )

    def resolve_claims(
        self, waiting: list[Sequence], streams: list[Sequence], leased: list[Sequence], room: Room
    ) -> tuple[list[Sequence], list[Sequence]]:
        """The waiting sequences with a better claim to the room, and the holders that give way.

        `waiting` is in the fair order. A stream holds a slot and blocks, and a lease only blocks.
        """
        claimants: list[Sequence] = []
        victims: list[Sequence] = []
        slots, blocks, kv = room.slots.copy(), room.blocks.copy(), room.kv
        while waiting and len(claimants) < _CLAIMS_A_STEP:
            candidates = dict.fromkeys((min(waiting, key=self.held), waiting[0]))
            claimant = next((c for c in candidates if self.victim(c, streams + leased)), None)
            if claimant is None:
                break
            claimants.append(claimant)
            waiting = [each for each in waiting if each is not claimant]
            needed = kv.blocks_for([len(claimant.tokens) + 1])
            groups = [claimant.dp_rank] if claimant.is_swapped else range(kv.dp)
            while not any(slots[n] > 0 and blocks[n] >= needed for n in groups):
                holders = [each for each in streams if each.dp_rank in groups]
                holders += [s for s in leased if s.dp_rank in groups and slots[s.dp_rank] > 0]
                if not (victim := self.victim(claimant, holders)):
                    break
                victims.append(victim)
                self._count(victim, -1)
                slots[victim.dp_rank] += not victim.hands_off
                spare = 0 if victim.hands_off else len(kv.groups)
                blocks[victim.dp_rank] += kv.blocks_for([len(victim.tokens)]) + spare
                streams = [each for each in streams if each is not victim]
                leased = [each for each in leased if each is not victim]
            best = max(groups, key=lambda n: (slots[n] > 0, blocks[n]))
            slots[best] -= 1
            blocks[best] -= needed
            self._count(claimant, 1)
        return claimants, victims

    def _gives_way(self, holder: Sequence, claimant: Sequence) -> bool:
        theirs, ours = holder.request.tenant, claimant.request.tenant
        if theirs != ours:
            excess, is_large = self._tenants[theirs] - self._tenants[ours], True
        else:
            held = self._calls[holder.call]
            excess, is_large = held - self._calls[claimant.call], held >= self._least_call
        # In order of arrival, an overdue sequence would have had the room of one that passed it.
        if claimant.is_overdue and holder.has_overtaken and holder.id > claimant.id:
            return excess >= 1
        return excess >= 2 and is_large
