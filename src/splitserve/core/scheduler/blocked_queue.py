"""Requests that are here, but should not queue yet.

One waits while its grammar is compiled. And of the choices of one prompt, only the first to come
computes or imports it: the rest wait for that, and then find all of it in the pool.
"""

from splitserve.core.commands import InstanceCommand
from splitserve.core.scheduler.sequence import Sequence
from splitserve.protocol.messages import Submit
from splitserve.protocol.step import CompileGrammar, ReleaseGrammar


class BlockedQueue:
    def __init__(self, commands: list[InstanceCommand]) -> None:
        self._commands = commands
        self._waiting: dict[Sequence, Submit] = {}  # in order of arrival
        self._compiling: dict[int, Sequence] = {}
        self._pioneers: dict[int, Sequence] = {}  # by family
        self._lexicons: set[str] = set()

    def __len__(self) -> int:
        return len(self._waiting)

    def understands(self, submit: Submit) -> bool:
        """False if it counts on a tokenizer_info that went to an earlier run of this instance."""
        if (grammar := submit.request.grammar) is None:
            return True
        return (
            grammar.tokenizer_info.packed is not None
            or grammar.tokenizer_info.digest in self._lexicons
        )

    def enter(self, sequence: Sequence, submit: Submit) -> bool:
        """Whether it has to wait. If so, `take_ready` gives it back."""
        family, grammar = submit.request.family, submit.request.grammar
        if family is not None and not submit.hand_off:
            pioneer = self._pioneers.setdefault(family, sequence)
            sequence.follows = pioneer is not sequence and submit.source is None
        if grammar:
            self._lexicons.add(grammar.tokenizer_info.digest)
            self._compiling[sequence.id] = sequence
            self._commands.append(CompileGrammar(sequence.id, grammar, submit.output))
        if grammar or sequence.follows:
            self._waiting[sequence] = submit
        return sequence in self._waiting

    def compiled(self, sequence_id: int) -> Sequence | None:
        """None if the request has ended meanwhile."""
        sequence = self._compiling.pop(sequence_id, None)
        if sequence is None:
            self._commands.append(ReleaseGrammar(sequence_id))
        return sequence

    def take_ready(self) -> list[tuple[Sequence, Submit]]:
        ready = [sequence for sequence in self._waiting if self._is_ready(sequence)]
        return [(sequence, self._waiting.pop(sequence)) for sequence in ready]

    def ended(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence, None)
        if sequence.request.grammar and self._compiling.pop(sequence.id, None) is None:
            self._commands.append(ReleaseGrammar(sequence.id))
        family = sequence.request.family
        if family is None or self._pioneers.get(family) is not sequence:
            return
        del self._pioneers[family]
        heir = next((each for each in self._waiting if each.request.family == family), None)
        if heir and not sequence.has_shared_prompt:
            self._pioneers[family], heir.follows = heir, False

    def _is_ready(self, sequence: Sequence) -> bool:
        if sequence.id in self._compiling:
            return False
        family = sequence.request.family
        pioneer = self._pioneers.get(family) if family is not None and sequence.follows else None
        return pioneer is None or pioneer.has_shared_prompt
