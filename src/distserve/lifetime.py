"""A request's lifetime events, as objects and as `/generate` writes them."""

import enum
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any


class LifetimeEventType(enum.StrEnum):
    Issued = "issued"
    ContextBegin = "context_begin"
    ContextEnd = "context_end"
    MigrationBegin = "migration_begin"
    MigrationEnd = "migration_end"
    DecodingBegin = "decoding_begin"
    DecodingEnd = "decoding_end"


@dataclass
class LifetimeEvent:
    event_type: LifetimeEventType
    timestamp: float = field(default_factory=time.perf_counter)


def json_encode_lifetime_events(events: Iterable[LifetimeEvent]) -> list[dict[str, Any]]:
    return [{"timestamp": each.timestamp, "event_type": each.event_type.value} for each in events]


def json_decode_lifetime_events(json_list: Iterable[Mapping[str, Any]]) -> list[LifetimeEvent]:
    return [
        LifetimeEvent(LifetimeEventType(each["event_type"]), each["timestamp"])
        for each in json_list
    ]
