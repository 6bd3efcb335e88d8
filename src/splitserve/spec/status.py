"""What a deployment reports about itself. `/status` is `Status` as JSON."""

from typing import Literal

import msgspec

Role = Literal["prefill", "decode", "both"]
InstanceState = Literal["starting", "ready", "draining", "failed", "stopped"]


class Load(msgspec.Struct, frozen=True, kw_only=True):
    """One instance's queues now, and its counters since it started."""

    waiting: int = 0
    running: int = 0
    swapped: int = 0
    leased: int = 0  # prompts whose KV waits here for a decode instance
    importing: int = 0  # requests whose KV has yet to arrive here
    kv_blocks_total: int = 0
    kv_blocks_in_use: int = 0
    kv_blocks_quarantined: int = 0  # of those in use: a failed transfer may still write them
    prompt_tokens_computed: int = 0
    prompt_tokens_cached: int = 0
    tokens_generated: int = 0
    preemptions: int = 0
    handoffs_completed: int = 0
    handoffs_failed: int = 0
    handoff_failures: dict[str, int] = msgspec.field(default_factory=dict)  # by reason
    handoff_bytes: int = 0
    handoff_transports: tuple[str, ...] = ()  # that have brought KV here
    waiting_for: str = ""  # in words, when there is work and none of it can run


class InstanceStatus(Load, frozen=True, kw_only=True):
    id: str
    role: Role
    state: InstanceState
    pids: list[int]
    backend: str
    tp: int
    pp: int
    restarts: int = 0
    error: str | None = None


class HandoffStatus(msgspec.Struct, frozen=True, kw_only=True):
    transport: str
    completed: int
    failed: int
    bytes: int
    failures: dict[str, int] = msgspec.field(default_factory=dict)  # `failed`, by reason


class Status(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    mode: str
    dtype: str
    max_model_len: int
    requests_in_flight: int
    failovers: int  # times that a request has moved from a lost instance
    handoffs: HandoffStatus
    instances: list[InstanceStatus]
