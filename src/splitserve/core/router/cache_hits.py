"""What a cached prefix is worth at each instance: in its pool, its tiers, or a peer's pool.

The unit is a token that need not be computed. A token that must be loaded counts for less, by the
time to load it against the time to compute it.
"""

from dataclasses import dataclass, field
from typing import get_args

from splitserve.config.kv_store import TierName
from splitserve.core.router.instances import InstanceView
from splitserve.core.router.prefix_index import PrefixIndex
from splitserve.protocol.messages import PeerPrefix

# A load costs at least this share of computing. A second copy of a prefix also evicts another.
_LEAST_TIER_COST = 0.05
_LEAST_PEER_COST = 0.25
_PULL_OVERHEAD_S = 0.002  # three round trips
_UNTIMED_PULL_TOKENS = 64


@dataclass(slots=True)
class PrefixReach:
    """Each is by the instance's bit, and leaves out those that have nothing."""

    pooled: dict[int, int] = field(default_factory=dict)  # tokens in its own pool
    worth: dict[int, float] = field(default_factory=dict)
    sources: dict[int, PeerPrefix] = field(default_factory=dict)  # where it should pull from
    deepest: int = 0  # in blocks, anywhere


def prefix_reach(
    keys: list[int], instances: list[InstanceView], prefixes: PrefixIndex, *, may_pull: bool
) -> PrefixReach:
    size, has_state = instances[0].info.fingerprint.block_size, instances[0].info.has_state
    depths = prefixes.depths(keys)
    reported = prefixes.reported_depths(keys, has_state=has_state) if depths else {}
    if has_state:  # a prompt that was just sent there will leave a snapshot near its end
        assumed = prefixes.assumed_depths(keys)
        depths = {bit: max(reported.get(bit, 0), assumed.get(bit, 0)) for bit in depths}
    pooled = {bit: depth * size for bit, depth in depths.items()}
    reach = PrefixReach(pooled, dict(pooled), deepest=max(depths.values(), default=0))
    _add_tiers(reach, keys, instances, prefixes)
    if may_pull and reported:
        _add_peers(reach, {bit: depth * size for bit, depth in reported.items()}, instances)
    return reach


def _add_tiers(
    reach: PrefixReach, keys: list[int], instances: list[InstanceView], prefixes: PrefixIndex
) -> None:
    """Each tier supplies what the faster ones lack."""
    size, reached = instances[0].info.fingerprint.block_size, reach.pooled.copy()
    tiers: list[TierName] = []
    for tier in get_args(TierName):
        if not (users := [each for each in instances if tier in each.stats.tier_token_s]):
            continue
        tiers.append(tier)
        depths = prefixes.tier_depths(keys, tiers, sum(each.bit for each in instances))
        for instance in users:
            bit, token_s = instance.bit, instance.stats.tier_token_s[tier]
            if (more := depths.get(bit, 0) * size - reached.get(bit, 0)) > 0:
                saving = _saving(instance, token_s, _LEAST_TIER_COST)
                reached[bit] = depths[bit] * size
                reach.worth[bit] = reach.worth.get(bit, 0) + more * saving
                reach.deepest = max(reach.deepest, depths[bit])


def _add_peers(reach: PrefixReach, tokens: dict[int, int], instances: list[InstanceView]) -> None:
    ends = [each for each in instances if each.info.transports]
    holders = [each for each in ends if each.bit in tokens and not each.is_stuck]
    holders.sort(key=lambda each: (-tokens[each.bit], each.all_streams))
    for reader in ends:
        readable = (e for e in holders if e is not reader and e not in reader.unreachable)
        if (source := next(readable, None)) is None:
            continue
        own, token_s = reach.pooled.get(reader.bit, 0), reader.prefill_token_s
        saving = _saving(reader, reader.stats.peer_token_s, _LEAST_PEER_COST)
        worth = own + (tokens[source.bit] - own) * saving
        gain = worth - reach.worth.get(reader.bit, 0)
        if gain * token_s > _PULL_OVERHEAD_S if token_s else gain >= _UNTIMED_PULL_TOKENS:
            reach.worth[reader.bit] = worth
            reach.sources[reader.bit] = PeerPrefix(source.info, tokens[source.bit])


def _saving(instance: InstanceView, load_token_s: float, least_cost: float) -> float:
    compute_token_s = instance.prefill_token_s
    cost = load_token_s / compute_token_s if compute_token_s else 0.0
    return max(0.0, 1 - max(cost, least_cost))
