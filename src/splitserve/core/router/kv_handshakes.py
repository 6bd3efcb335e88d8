"""The router's side of proving paths: it introduces each new pair, and routes around broken ones.

A request that is sent meanwhile waits for the verdict in its decode instance.
"""

from dataclasses import dataclass

from splitserve.core.commands import Send
from splitserve.core.router.instances import InstanceView
from splitserve.protocol.instance_info import InstanceInfo
from splitserve.protocol.messages import HandshakeResult, StartHandshake

_ASK_AGAIN_S = 5.0


@dataclass(slots=True)
class _Unproven:
    source: InstanceView
    reader: InstanceView
    asked_at: float
    error: str | None = None


class HandshakeTracker:
    def __init__(self, *, roles_change: bool = False) -> None:
        self._roles_change = roles_change
        self._unproven: dict[
            tuple[InstanceView, int], _Unproven
        ] = {}  # by reader and source incarnation

    @property
    def unproven(self) -> int:
        return len(self._unproven)

    @property
    def errors(self) -> list[str]:
        return [pair.error for pair in self._unproven.values() if pair.error]

    def joined(self, member: InstanceView, others: list[InstanceView], now: float) -> list[Send]:
        pairs = [
            _Unproven(source, reader, now)
            for other in others
            for source, reader in ((member, other), (other, member))
            if source is not reader and may_hand_off(source.info, reader.info, self._roles_change)
        ]
        self._unproven |= {(pair.reader, pair.source.info.incarnation): pair for pair in pairs}
        return [_introduce(pair, now) for pair in pairs]

    def left(self, member: InstanceView) -> None:
        for key, pair in list(self._unproven.items()):
            if member in (pair.source, pair.reader):
                pair.reader.unreachable.discard(pair.source)
                del self._unproven[key]

    def met(self, reader: InstanceView, verdict: HandshakeResult) -> None:
        pair = self._unproven.get((reader, verdict.source))
        if pair and verdict.error:
            pair.error = verdict.error
            reader.unreachable.add(pair.source)
        elif pair:
            reader.unreachable.discard(pair.source)
            del self._unproven[reader, verdict.source]

    def tick(self, now: float) -> list[Send]:
        due = [pair for pair in self._unproven.values() if now - pair.asked_at >= _ASK_AGAIN_S]
        return [_introduce(pair, now) for pair in due]


def may_hand_off(source: InstanceInfo, reader: InstanceInfo, roles_change: bool) -> bool:
    first, second = source.role, reader.role
    if first == second == "both":
        return roles_change and bool(source.transports and reader.transports)
    return first != second and first != "decode" and second != "prefill"


def _introduce(pair: _Unproven, now: float) -> Send:
    pair.asked_at = now
    return Send(pair.reader.info.address, StartHandshake(pair.source.info))
