"""How busy each part of a simulated deployment was."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from splitserve.config.parallel import Role
from splitserve.protocol.status import InstanceLoad
from splitserve.protocol.step_shape import StepShape


@dataclass(slots=True)
class InstanceUsage:
    role: Role
    stage_busy_s: list[float]
    steps_with_streams: int = 0
    streams: int = 0
    peak_kv: float = 0.0
    pulling_s: float = 0.0

    def count_step(self, shape: StepShape, kv_share: float) -> None:
        if shape.streams:
            self.steps_with_streams += 1
            self.streams += shape.streams
        if kv_share > self.peak_kv:
            self.peak_kv = kv_share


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


def summarise(
    instances: Sequence[tuple[InstanceUsage, InstanceLoad]],
    span_s: float,
    front_end_s: float,
    cached: float,
) -> ClusterUsage:
    span_s = span_s or 1.0
    roles = {}
    for role in dict.fromkeys(usage.role for usage, _ in instances):
        alike = [usage for usage, _ in instances if usage.role == role]
        steps = sum(each.steps_with_streams for each in alike)
        roles[role] = RoleUsage(
            instances=len(alike),
            busy=min(1.0, statistics.fmean(max(each.stage_busy_s) for each in alike) / span_s),
            pulling=statistics.fmean(each.pulling_s for each in alike) / span_s,
            mean_batch=sum(each.streams for each in alike) / max(1, steps),
            peak_kv=max(each.peak_kv for each in alike),
            preemptions=sum(load.preemptions for usage, load in instances if usage.role == role),
        )
    return ClusterUsage(
        roles=roles,
        front_end_busy=front_end_s / span_s,
        cached=cached,
        handoffs=sum(load.handoffs_completed for _, load in instances),
        failed_handoffs=sum(load.handoffs_failed for _, load in instances),
        handoff_bytes=sum(load.handoff_bytes for _, load in instances),
    )
