"""The KV handshake: an instance pulls from a peer only after a small checked transfer has passed.

unknown -> being verified -> verified, or failed for a short while
"""

from splitserve.core.commands import InstanceCommand, PeerLink, Send
from splitserve.core.timeouts import Timeouts
from splitserve.core.ttl_cache import TTLCache
from splitserve.protocol.instance_info import InstanceInfo
from splitserve.protocol.messages import HandshakeResult
from splitserve.protocol.step import VerifyPeer

_VERIFIED_FOR_S = 24 * 3600.0


class KVHandshakes:
    def __init__(self, timeouts: Timeouts, commands: list[InstanceCommand]) -> None:
        self._commands = commands
        # Each is by the source's incarnation.
        self._askers: dict[int, set[PeerLink]] = {}
        self._verified: TTLCache[int, None] = TTLCache(_VERIFIED_FOR_S)
        self._failed: TTLCache[int, str] = TTLCache(timeouts.quiet_s)

    def ask(self, source: InstanceInfo, asker: PeerLink | None = None) -> HandshakeResult | None:
        """The result, or None until `finish`. An asker is sent it either way."""
        key = source.incarnation
        if key in self._verified or key in self._failed:
            result = HandshakeResult(key, self._failed.get(key))
            if asker is not None:
                self._commands.append(Send(asker, result))
            return result
        if key not in self._askers:
            self._askers[key] = set()
            self._commands.append(VerifyPeer(source))
        if asker is not None:
            self._askers[key].add(asker)
        return None

    def finish(self, result: HandshakeResult, now: float) -> None:
        if result.error is None:
            self._verified.put(result.source, None, now)
        else:
            self._failed.put(result.source, result.error, now)
        self._commands += (Send(asker, result) for asker in self._askers.pop(result.source))

    def tick(self, now: float) -> None:
        self._verified.forget_old(now)
        self._failed.forget_old(now)
