"""The router's side of the KV handshake: it starts one for each new pair of instances.

Hand-offs avoid a pair whose handshake failed, until a retry succeeds. A request that is sent
meanwhile waits for the result in its decode instance.
"""

from dataclasses import dataclass

from splitserve.core.commands import Send
from splitserve.core.router.instances import InstanceView
from splitserve.protocol.instance_info import InstanceInfo
from splitserve.protocol.messages import HandshakeResult, StartHandshake

_RETRY_S = 5.0


@dataclass(slots=True)
class _PendingHandshake:
    source: InstanceView
    reader: InstanceView
    started_at: float
    error: str | None = None


class HandshakeTracker:
    def __init__(self, *, roles_change: bool = False) -> None:
        self._roles_change = roles_change
        # By the reader, and the source's incarnation.
        self._pending: dict[tuple[InstanceView, int], _PendingHandshake] = {}

    @property
    def pending(self) -> int:
        return len(self._pending)

    @property
    def errors(self) -> list[str]:
        return [pair.error for pair in self._pending.values() if pair.error]

    def joined(self, instance: InstanceView, others: list[InstanceView], now: float) -> list[Send]:
        pairs = [
            _PendingHandshake(source, reader, now)
            for other in others
            for source, reader in ((instance, other), (other, instance))
            if source is not reader and may_hand_off(source.info, reader.info, self._roles_change)
        ]
        self._pending |= {(pair.reader, pair.source.info.incarnation): pair for pair in pairs}
        return [_start(pair, now) for pair in pairs]

    def left(self, instance: InstanceView) -> None:
        for key, pair in list(self._pending.items()):
            if instance in (pair.source, pair.reader):
                pair.reader.unreachable.discard(pair.source)
                del self._pending[key]

    def finished(self, reader: InstanceView, result: HandshakeResult) -> None:
        pair = self._pending.get((reader, result.source))
        if pair and result.error:
            pair.error = result.error
            reader.unreachable.add(pair.source)
        elif pair:
            reader.unreachable.discard(pair.source)
            del self._pending[reader, result.source]

    def tick(self, now: float) -> list[Send]:
        due = [pair for pair in self._pending.values() if now - pair.started_at >= _RETRY_S]
        return [_start(pair, now) for pair in due]


def may_hand_off(source: InstanceInfo, reader: InstanceInfo, roles_change: bool) -> bool:
    first, second = source.role, reader.role
    if first == second == "both":
        return roles_change and bool(source.transports and reader.transports)
    return first != second and first != "decode" and second != "prefill"


def _start(pair: _PendingHandshake, now: float) -> Send:
    pair.started_at = now
    return Send(pair.reader.info.address, StartHandshake(pair.source.info))
