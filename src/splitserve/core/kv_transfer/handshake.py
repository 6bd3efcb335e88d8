"""Which other instances' KV this one has shown that it can read.

unknown -> being proved, by a small checked transfer -> proven, or broken for a short while
"""

from splitserve.core.commands import InstanceCommand, PeerLink, Prove, Send
from splitserve.core.timeouts import Timeouts
from splitserve.core.ttl_cache import TTLCache
from splitserve.protocol.instance_info import InstanceInfo
from splitserve.protocol.messages import HandshakeResult

_PROOF_LASTS_S = 24 * 3600.0


class KVHandshakes:
    def __init__(self, timeouts: Timeouts, commands: list[InstanceCommand]) -> None:
        self._commands = commands
        # Each is by the source's incarnation.
        self._askers: dict[int, set[PeerLink]] = {}
        self._proven: TTLCache[int, None] = TTLCache(_PROOF_LASTS_S)
        self._broken: TTLCache[int, str] = TTLCache(timeouts.quiet_s)

    def ask(self, source: InstanceInfo, asker: PeerLink | None = None) -> HandshakeResult | None:
        """The verdict, or None until `settle`. An asker is sent it either way."""
        key = source.incarnation
        if key in self._proven or key in self._broken:
            verdict = HandshakeResult(key, self._broken.get(key))
            if asker is not None:
                self._commands.append(Send(asker, verdict))
            return verdict
        if key not in self._askers:
            self._askers[key] = set()
            self._commands.append(Prove(source))
        if asker is not None:
            self._askers[key].add(asker)
        return None

    def settle(self, verdict: HandshakeResult, now: float) -> None:
        if verdict.error is None:
            self._proven.put(verdict.source, None, now)
        else:
            self._broken.put(verdict.source, verdict.error, now)
        self._commands += (Send(asker, verdict) for asker in self._askers.pop(verdict.source))

    def tick(self, now: float) -> None:
        self._proven.forget_old(now)
        self._broken.forget_old(now)
