"""Which other instances' KV this one has shown that it can read.

unknown -> being proved, by a small checked transfer -> proven, or broken for a short while
"""

from splitserve.core.commands import InstanceCommand, Link, Prove, Send
from splitserve.core.recent import Recent
from splitserve.core.settings import Timeouts
from splitserve.spec.messages import Met
from splitserve.spec.peers import InstanceInfo

_PROOF_LASTS_S = 24 * 3600.0


class Paths:
    def __init__(self, timeouts: Timeouts, commands: list[InstanceCommand]) -> None:
        self._commands = commands
        # Each is by the source's incarnation.
        self._askers: dict[int, set[Link]] = {}
        self._proven: Recent[int, None] = Recent(_PROOF_LASTS_S)
        self._broken: Recent[int, str] = Recent(timeouts.quiet_s)

    def ask(self, source: InstanceInfo, asker: Link | None = None) -> Met | None:
        """The verdict, or None until `settle`. An asker is sent it either way."""
        key = source.incarnation
        if key in self._proven or key in self._broken:
            verdict = Met(key, self._broken.get(key))
            if asker is not None:
                self._commands.append(Send(asker, verdict))
            return verdict
        if key not in self._askers:
            self._askers[key] = set()
            self._commands.append(Prove(source))
        if asker is not None:
            self._askers[key].add(asker)
        return None

    def settle(self, verdict: Met, now: float) -> None:
        if verdict.error is None:
            self._proven.put(verdict.source, None, now)
        else:
            self._broken.put(verdict.source, verdict.error, now)
        self._commands += (Send(asker, verdict) for asker in self._askers.pop(verdict.source))

    def tick(self, now: float) -> None:
        self._proven.forget_old(now)
        self._broken.forget_old(now)
