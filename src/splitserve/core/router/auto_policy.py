"""Auto mode's routing: prefill where the first token comes soonest, and stay unless that harms.

Roles are preferences. A long prompt goes to a prefill instance, and a short one to where it will
decode, but either goes elsewhere once the wait would cost a good part of its TTFT. With round-robin
routing, the instances of the preferred role take turns instead.
"""

import math
from dataclasses import replace

from splitserve.config.slo import SLOConfig
from splitserve.core.router.core_allocation import core_pools
from splitserve.core.router.instances import InstanceView
from splitserve.core.router.kv_handshakes import may_hand_off
from splitserve.core.router.policies import (
    RECENT_WEIGHT,
    CacheAware,
    Hits,
    Policy,
    RoundRobin,
    Route,
    RoutingRequest,
)
from splitserve.core.router.prefix_index import PrefixIndex
from splitserve.core.router.roles import Roles
from splitserve.core.scheduler.slo import MEAN_GAP, USUAL_GAP
from splitserve.protocol.step_costs import LearnedCosts

_LONG_PROMPT = 0.5  # in TPOTs: a shorter one slips into a step or two
_OUT_OF_ROLE = 0.2  # in TTFTs
_OVERLOADED = 3.0  # in TTFTs
_SPREADING_MUST_GAIN = 0.8
_TRUSTED_TOKENS = 48


class AutoPolicy(Policy):
    def __init__(self, objectives: SLOConfig, *, round_robin: bool = False) -> None:
        self._ttft_s = objectives.ttft_s
        self._tpot_s = max(objectives.tpot_s, 1e-6)
        self._by_cache = CacheAware()
        self._by_turn = RoundRobin() if round_robin else None
        self._roles = Roles(self._tpot_s)
        self._generated: dict[InstanceView, int] = {}
        # For instances that have learned nothing yet: a peer's, and until then any that balance.
        self._usual = LearnedCosts(floor_s=self._tpot_s / 10, token_s=self._tpot_s / 2000)

    def route(
        self, job: RoutingRequest, members: list[InstanceView], prefixes: PrefixIndex
    ) -> Route:
        if _have_set_roles(members):
            return (self._by_turn or self._by_cache).route(job, members, prefixes)
        length = len(job.token_ids)
        hits = self._by_cache.hits(job, members, members, prefixes)
        if self._by_turn is None:
            members = self._worth_using(members, hits, length)
        work_s = self._usual.prompt_s(hits.best, length - hits.best)
        is_long = work_s > _LONG_PROMPT * self._tpot_s
        demand = self._roles.demand
        demand.requests += 1
        demand.long_prompts_s += work_s * is_long
        demand.rest_s += work_s * (not is_long)
        out_of_role = "decode" if is_long else "prefill"

        def cost_s(member: InstanceView) -> float:
            penalty = _OUT_OF_ROLE * (member.role == out_of_role) + (not member.has_room(length))
            return self._first_token_s(member, hits, length) + penalty * self._ttft_s

        if self._by_turn:
            prefill = self._by_turn.next([m for m in members if m.role != out_of_role] or members)
        else:
            prefill = min(members, key=cost_s)
            if not prefill.has_room(length) or cost_s(prefill) > _OVERLOADED * self._ttft_s:
                # No choice can save it, so balance the queues as colocated instances would.
                return self._by_cache.place(replace(job, in_place=True), members, hits)
        decode = prefill if job.in_place else self._decoder(prefill, members, length)
        return Route(prefill, decode, length - hits.cached(prefill), hits.keys)

    def tick(self, members: list[InstanceView], now: float) -> None:
        if known := list(filter(None, map(_trusted_costs, members))):
            self._usual = sorted(known, key=lambda costs: costs.token_s)[len(known) // 2]
        generated = {member: member.load.tokens_generated for member in members if member.load}
        for member, count in generated.items():
            tokens = count - self._generated.get(member, count)
            context = member.all_stream_tokens / max(member.all_streams, 1)
            self._roles.demand.rest_s += tokens * self._costs(member).streams_s(1, context)
        self._generated = generated
        # Where two instances on one CPU do no more than one, the second is no use in any role.
        shares_cores = any(self._gathers(pool, self._tpot_s) for pool in core_pools(members))
        if shares_cores or _have_set_roles(members):
            for member in members:
                member.role = member.info.role
        else:
            self._roles.review(members, self._usual, now)

    def _costs(self, member: InstanceView) -> LearnedCosts:
        return _trusted_costs(member) or self._usual

    def _first_token_s(self, member: InstanceView, hits: Hits, length: int) -> float:
        costs = self._costs(member)
        tokens = member.all_queued_tokens + RECENT_WEIGHT * member.recent_tokens
        tokens += length - hits.best + (hits.best - hits.cached(member)) * hits.weight
        slowdown = prefill_slowdown(member, costs, self._tpot_s)
        return tokens * costs.prompt_s(0, length) / length * slowdown

    def _decoder(
        self, prefill: InstanceView, members: list[InstanceView], length: int
    ) -> InstanceView:
        def step_s(member: InstanceView) -> float:
            if not member.has_room(length):
                return math.inf
            context = member.all_stream_tokens + length
            return self._costs(member).step_s(member.all_streams + 1, context)

        usual_s, here_s = USUAL_GAP * self._tpot_s, step_s(prefill)
        if prefill.role != "prefill" and here_s <= usual_s:
            return prefill
        readers = [
            member
            for member in members
            if member.role != "prefill"
            and member is not prefill
            and prefill not in member.unreachable
            and may_hand_off(prefill.info, member.info, roles_change=True)
        ]
        best = min(readers, key=lambda each: (step_s(each), each.all_streams), default=prefill)
        there_s = step_s(best)
        return best if there_s <= usual_s or there_s < USUAL_GAP * here_s else prefill

    def _worth_using(
        self, members: list[InstanceView], hits: Hits, length: int
    ) -> list[InstanceView]:
        """Of instances that share cores, just one, unless it is full or two would do more."""
        for pool in core_pools(members):
            roomy = [member for member in pool if member.has_room(length)]
            busy = [member for member in pool if member.is_busy]
            if len(busy) == 1 and self._has_long_queue(busy[0]):
                roomy = busy  # a later request on another would take cores from that queue
            elif not roomy:
                continue
            home = max(roomy, key=lambda m: (m.streams, hits.cached(m), m.recent_tokens))
            prompts_s = self._costs(home).prompt_s(0, home.queued_tokens + length)
            if home.role == "both" and self._gathers(pool, prompts_s):
                members = [member for member in members if member is home or member not in pool]
        return members

    def _has_long_queue(self, member: InstanceView) -> bool:
        return member.queued_tokens * self._costs(member).token_s > self._ttft_s

    def _gathers(self, pool: list[InstanceView], prompts_s: float) -> bool:
        """Whether one batch on all the cores beats a batch for each instance on its share."""
        home, ways = max(pool, key=lambda member: member.streams), len(pool)
        assert home.info.cores is not None
        costs = self._costs(home).on(home.info.cores.threads)
        work_s = costs.streams_s(home.streams, home.stream_tokens) + min(prompts_s, self._tpot_s)
        together_s = max(costs.floor_s, costs.overhead_s + work_s)
        # Each would read all the weights, through the same memory.
        apart_s = max(
            ways * costs.floor_s, (costs.overhead_s + work_s / ways) * ways**costs.scaling
        )
        return apart_s > _SPREADING_MUST_GAIN * together_s


def prefill_slowdown(member: InstanceView, costs: LearnedCosts, tpot_s: float) -> float:
    """How many times longer prompts take there, since they get what the streams leave of a TPOT."""
    overhead_s = costs.overhead_s + costs.streams_s(member.all_streams, member.all_stream_tokens)
    taken = overhead_s / (MEAN_GAP * max(tpot_s, 1e-6))
    # Past nine tenths it stays finite, and still rises with the streams.
    return 1 / (1 - taken) if taken < 0.9 else 10 * taken / 0.9


def _trusted_costs(member: InstanceView) -> LearnedCosts | None:
    """Only once there has been a step long enough to show what a token costs."""
    costs = member.stats.costs
    return costs if costs and costs.token_s and costs.most_tokens >= _TRUSTED_TOKENS else None


def _have_set_roles(members: list[InstanceView]) -> bool:
    """Whoever starts an instance with a role has chosen its layout for that, so the role stands."""
    return any(member.info.role != "both" for member in members)
