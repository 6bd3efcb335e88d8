"""Where a request should go."""

from collections import deque
from dataclasses import dataclass
from typing import Protocol

from splitserve.core.router.instances import InstanceView
from splitserve.core.router.prefix_index import PrefixIndex, prefix_keys

# A token computed again delays the requests behind it too, so it counts for more than one queued.
_RECOMPUTED_WEIGHT = 3.0
# Just enough to spread work among instances that are otherwise alike.
RECENT_WEIGHT = 0.05
_RECENT_MATCHES = 256
_FEWEST_SHARERS_TO_SPREAD = 8
_FEWEST_STEPS_TO_COMPARE = 8


@dataclass(frozen=True, slots=True)
class RoutingRequest:
    token_ids: list[int]
    in_place: bool  # no hand-off, whatever the roles
    cache_salt: bytes = b""


@dataclass(frozen=True, slots=True)
class Route:
    prefill: InstanceView
    decode: InstanceView  # the same, for no hand-off
    uncached_tokens: int
    keys: list[int]  # of the prompt's blocks, if the policy worked them out


@dataclass(frozen=True, slots=True)
class Hits:
    """How much of a prompt each instance has cached."""

    keys: list[int]
    tokens: dict[int, int]  # by the instance's bit
    best: int  # among those that could prefill it
    weight: float  # of a token that one of those has, if it is computed again on another

    def cached(self, member: InstanceView) -> int:
        return self.tokens.get(member.bit, 0)


class Policy(Protocol):
    def route(
        self, job: RoutingRequest, members: list[InstanceView], prefixes: PrefixIndex
    ) -> Route:
        """Choose among members, of which there is at least one."""

    def tick(self, members: list[InstanceView], now: float) -> None:
        """A chance to give the members other roles."""
        return


def prefill_choices(members: list[InstanceView]) -> list[InstanceView]:
    """With no instance of a role, the other role does both jobs."""
    return [member for member in members if member.info.role != "decode"] or members


def decode_choices(prefill: InstanceView, members: list[InstanceView]) -> list[InstanceView]:
    members = [member for member in members if prefill not in member.unreachable]
    if prefill.info.role == "prefill":
        return [member for member in members if member.info.role != "prefill"] or [prefill]
    if prefill.info.role == "both":
        return [prefill, *(member for member in members if member.info.role == "decode")]
    return [prefill]


class RoundRobin(Policy):
    def __init__(self) -> None:
        self._turn = 0

    def route(
        self, job: RoutingRequest, members: list[InstanceView], prefixes: PrefixIndex
    ) -> Route:
        prefill = self.next(prefill_choices(members))
        choices = [prefill] if job.in_place else decode_choices(prefill, members)
        return Route(prefill, choices[self._turn % len(choices)], len(job.token_ids), [])

    def next(self, choices: list[InstanceView]) -> InstanceView:
        self._turn += 1
        return choices[self._turn % len(choices)]


class CacheAware(Policy):
    """Prefill where the first token should come soonest, and decode where there is most room."""

    def __init__(self) -> None:
        # Where each recent prompt's cached prefix ended. A conversation's moves on at every turn.
        self._matches: deque[int | None] = deque(maxlen=_RECENT_MATCHES)

    def route(
        self, job: RoutingRequest, members: list[InstanceView], prefixes: PrefixIndex
    ) -> Route:
        return self.place(job, members, self.hits(job, members, prefill_choices(members), prefixes))

    def place(self, job: RoutingRequest, members: list[InstanceView], hits: Hits) -> Route:
        choices, length = prefill_choices(members), len(job.token_ids)
        cached, best, weight = hits.cached, hits.best, hits.weight
        slowness = _relative_token_times(choices)
        decodes_too = job.in_place or not any(m.info.role == "decode" for m in members)

        def prefill_cost(member: InstanceView) -> float:
            tokens = member.all_queued_tokens + length - best + (best - cached(member)) * weight
            if decodes_too or member.info.role == "decode":
                tokens += length * _decode_cost(member, length)
            # Recent work only breaks ties, so a slow spell must not magnify it.
            recent = RECENT_WEIGHT * member.recent_tokens
            return tokens * slowness.get(member, 1.0) + recent

        prefill = min(choices, key=prefill_cost)
        choices = [prefill] if job.in_place else decode_choices(prefill, members)
        # A cached prefix saves only a copy, so it decides between near equals.
        decode = min(choices, key=lambda m: _decode_cost(m, length) - 1.5 * cached(m) / length)
        return Route(prefill, decode, length - cached(prefill), hits.keys)

    def hits(
        self,
        job: RoutingRequest,
        members: list[InstanceView],
        choices: list[InstanceView],
        prefixes: PrefixIndex,
    ) -> Hits:
        size = members[0].info.fingerprint.block_size
        keys = prefix_keys(job.token_ids, size, job.cache_salt) if len(members) > 1 else []
        tokens = {bit: depth * size for bit, depth in prefixes.depths(keys).items()}
        best = max(tokens.get(member.bit, 0) for member in choices) if tokens else 0
        weight = self._copy_weight(keys[best // size - 1] if best else None, len(choices))
        return Hits(keys, tokens, best, weight)

    def _copy_weight(self, match: int | None, instances: int) -> float:
        """What it costs, a token, to compute a cached prefix again on another instance.

        The prompts that share it share that cost. It is free once they are more than one
        instance's fair part of the traffic, so that a system prompt does not pile them up.
        """
        self._matches.append(match)
        sharers = self._matches.count(match)
        if sharers >= max(_FEWEST_SHARERS_TO_SPREAD, len(self._matches) / instances):
            return 0.0
        return _RECOMPUTED_WEIGHT / sharers


def _relative_token_times(members: list[InstanceView]) -> dict[InstanceView, float]:
    """Each one's time for a prompt token, over the mean, where that is more than noise."""
    times = {
        member: costs.prefill_token_s
        for member in members
        if (costs := member.costs) and costs.prefill_steps >= _FEWEST_STEPS_TO_COMPARE
    }
    total_s = sum(times.values())
    ratios = {member: token_s * len(times) / total_s for member, token_s in times.items()}
    return {member: ratio for member, ratio in ratios.items() if not 0.6 < ratio < 1.6}


def _decode_cost(member: InstanceView, length: int) -> float:
    """In streams. The share of the pool in use breaks ties, and no room at all is a last resort."""
    crowding = member.all_stream_tokens / member.info.kv_tokens
    return member.all_streams + crowding + (0 if member.has_room(length) else 1000)
