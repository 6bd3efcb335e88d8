"""How busy each part of a simulated deployment was."""

import msgspec

from splitserve.config.kv_store import TierName
from splitserve.config.parallel import Role
from splitserve.protocol.status import TierStats


class RoleUsage(msgspec.Struct, frozen=True, kw_only=True):
    """Shares are from 0 to 1, and those of time are means over the instances."""

    instances: int
    busy: float  # of the time, for the busiest stage
    pulling: float  # of the time, KV was on its way in
    mean_batch: float  # streams in a step that has any
    peak_kv: float  # of the pool, on the fullest instance
    preemptions: int


class TierUsage(msgspec.Struct, frozen=True, kw_only=True):
    """Sums over the instances."""

    hit_tokens: int
    read_bytes: int
    written_bytes: int


class ClusterUsage(msgspec.Struct, frozen=True, kw_only=True):
    roles: dict[Role, RoleUsage]
    front_end_busy: float
    cached: float  # share of prompt tokens that the prefix cache and its tiers supplied
    handoffs: int
    failed_handoffs: int
    handoff_bytes: int
    kv_store: dict[TierName, TierUsage] = {}


def tier_usage(instances: list[dict[TierName, TierStats]]) -> dict[TierName, TierUsage]:
    usage = {}
    for name in dict.fromkeys(name for each in instances for name in each):
        stats = [each[name] for each in instances if name in each]
        usage[name] = TierUsage(
            hit_tokens=sum(each.hit_tokens for each in stats),
            read_bytes=sum(each.read_bytes for each in stats),
            written_bytes=sum(each.written_bytes for each in stats),
        )
    return usage
