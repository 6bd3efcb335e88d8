"""One attempt at a request, as an instance holds it.

A sequence has tokens *known* and tokens *computed*. Chunked prefill, prefix hits, imported KV and
preemption all just move the second number.

    NEW -> WAITING -> RUNNING -> ENDED        a preempted sequence goes back to WAITING
              `-> IMPORTING -^                and so does one whose import fails
"""

from dataclasses import dataclass, field
from enum import Enum, auto

from splitserve.core.commands import Link
from splitserve.core.hashing import hash_blocks
from splitserve.spec.messages import Attempt
from splitserve.spec.plan import PENDING_TOKEN, Chunk, Draw
from splitserve.spec.request import FinishReason, Request, Token


class State(Enum):
    NEW = auto()
    WAITING = auto()
    IMPORTING = auto()
    RUNNING = auto()
    ENDED = auto()


@dataclass(slots=True, eq=False)
class Sequence:
    id: int
    attempt: Attempt
    origin: Link
    request: Request
    tokens: list[int]
    hands_off: bool = False
    imports: bool = False
    fetches: bool = False  # its import is from a producer's shelf
    state: State = State.NEW
    computed: int = 0
    scheduled: int = 0  # computed, or in a step in flight
    draws_in_flight: int = 0
    last_step: int = -1
    blocks: list[int] = field(default_factory=list)
    published: int = 0  # leading blocks that the prefix cache has been told of
    swap_slots: list[int] = field(default_factory=list)
    cached_tokens: int | None = None  # None until it is first admitted
    _hashes: list[bytes] = field(default_factory=list)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def awaits_token(self) -> bool:
        """An import brings the first token with it, unless it is from a producer."""
        return self.imports and not self.fetches

    def gap(self, look_ahead: bool) -> int:
        """Tokens that a step could compute now."""
        known = len(self.tokens)
        if look_ahead and self.draws_in_flight and not self.hands_off:
            known += self.generated + 1 < self.request.max_tokens
        return known - self.scheduled

    def hashes(self, blocks: int, block_size: int) -> list[bytes]:
        """Of the first `blocks` blocks, which must be full."""
        unhashed = self.tokens[len(self._hashes) * block_size : blocks * block_size]
        self._hashes += hash_blocks(self._hashes[-1] if self._hashes else b"", unhashed, block_size)
        return self._hashes[:blocks]

    def schedule(self, count: int) -> Chunk:
        start = self.scheduled
        self.scheduled += count
        pending = [PENDING_TOKEN] if self.scheduled > len(self.tokens) else []
        draw = None
        if self.scheduled >= len(self.tokens):
            sampling = self.request.sampling
            history = self.tokens + pending if sampling.needs_history else []
            draw = Draw(sampling, self.scheduled, len(self.request.prompt), history)
            self.draws_in_flight += 1
        token_ids = self.tokens[start : self.scheduled] + pending
        return Chunk(self.id, start, token_ids, self.blocks.copy(), draw)

    def append(self, token_id: int) -> Token:
        index = self.generated
        self.tokens.append(token_id)
        reason: FinishReason | None = None
        if token_id in self.request.stop_token_ids:
            reason = "stop"
        elif self.generated >= self.request.max_tokens:
            reason = "length"
        return Token(index, token_id, reason, (self.cached_tokens or 0) if index == 0 else 0)
