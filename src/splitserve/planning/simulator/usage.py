"""How busy each part of a simulated deployment was."""

import msgspec

from splitserve.config.parallel import Role


class RoleUsage(msgspec.Struct, frozen=True, kw_only=True):
    """Shares are from 0 to 1, and those of time are means over the instances."""

    instances: int
    busy: float  # of the time, for the busiest stage
    pulling: float  # of the time, KV was on its way in
    mean_batch: float  # streams in a step that has any
    peak_kv: float  # of the pool, on the fullest instance
    preemptions: int


class ClusterUsage(msgspec.Struct, frozen=True, kw_only=True):
    roles: dict[Role, RoleUsage]
    front_end_busy: float
    cached: float  # share of prompt tokens that the prefix cache supplied
    handoffs: int
    failed_handoffs: int
    handoff_bytes: int
