"""One request as the front end holds it, and its claim on the instances that serve it."""

from dataclasses import dataclass, field

from splitserve.core.router.instances import InstanceView
from splitserve.core.router.policies import Route
from splitserve.protocol.messages import Attempt, Wait
from splitserve.protocol.request import Request, Timeline, Token
from splitserve.protocol.status import Stall

# Losses with no progress between. A request may be the cause, or may only have shared the batch.
LOSSES_TO_SUSPECT = 2
LOSSES_TO_CONVICT = 4
_TOKENS_TO_ACQUIT = 16


@dataclass(slots=True)
class StallTimer:
    """What one end of a leg has been saying that the request waits for."""

    wait: Wait | None
    tokens: int  # that the client had then
    since: float  # on that member's `watched_s`


@dataclass(slots=True, eq=False)
class AttemptState:
    """One attempt. It books its work on the members of its route, and `close` takes that back."""

    route: Route
    length: int
    next_index: int  # of the token that the decode instance sends next
    heard_at: float
    is_trial: bool
    early: dict[int, Token] = field(default_factory=dict)
    vigils: dict[InstanceView, StallTimer] = field(default_factory=dict)
    is_sent: bool = False
    needs_prefill: bool = True  # until the decode instance has spoken
    _queued_tokens: int = 0

    def __post_init__(self) -> None:
        prefill, decode = self.route.prefill, self.route.decode
        self._queued_tokens = self.route.uncached_tokens
        prefill.queued_tokens += self._queued_tokens
        prefill.recent_tokens += self._queued_tokens
        decode.streams += 1
        decode.stream_tokens += self.length
        decode.is_trying_a_suspect |= self.is_trial

    def depends_on(self, member: InstanceView) -> bool:
        return member is self.route.decode or (self.needs_prefill and member is self.route.prefill)

    def grow(self) -> None:
        """A token has come, so the prompt has been computed."""
        if self._queued_tokens:
            self._unqueue()
        self.length += 1
        self.route.decode.stream_tokens += 1

    def end_trial(self) -> None:
        if self.is_trial:
            self.is_trial = self.route.decode.is_trying_a_suspect = False

    def close(self) -> None:
        self._unqueue()
        self.end_trial()
        self.early.clear()
        self.route.decode.streams -= 1
        self.route.decode.stream_tokens -= self.length

    def _unqueue(self) -> None:
        self.route.prefill.queued_tokens -= self._queued_tokens
        self._queued_tokens = 0


@dataclass(slots=True, eq=False)
class RequestState:
    attempt: Attempt
    request: Request
    timeline: Timeline
    output: list[int] = field(default_factory=list)
    leg: AttemptState | None = None  # None while it waits for an instance
    stranded_at: float | None = None  # since when no instance has been able to take it
    last_loss: str = ""
    last_loss_at: float | None = None
    losses: int = 0
    tokens_since_loss: int = 0
    fruitless_attempts: int = 0
    stalls: list[Stall] = field(default_factory=list)  # since its last token
    avoids: InstanceView | None = None  # where it last stalled

    @property
    def is_suspect(self) -> bool:
        return self.losses >= LOSSES_TO_SUSPECT

    @property
    def is_movable(self) -> bool:
        """It only queues, and nothing ties it to its instance."""
        request = self.request
        is_tied = request.parent_id is not None or request.kv_source is not None
        return self.timeline.prefill_began is None and not (self.output or is_tied)

    def advance(self, token: Token, now: float) -> None:
        assert self.leg is not None
        self.output.append(token.token_id)
        self.leg.heard_at, self.fruitless_attempts = now, 0
        self.leg.grow()
        if self.stalls:
            self.stalls, self.avoids = [], None
        self.tokens_since_loss += 1
        if self.tokens_since_loss == _TOKENS_TO_ACQUIT:
            self.losses = 0
            self.leg.end_trial()
