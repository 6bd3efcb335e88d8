"""One attempt at a request, as an instance holds it.

A sequence has tokens *known* and tokens *computed*. Chunked prefill, prefix hits, imported KV and
preemption all just move the second number.

    NEW -> WAITING -> RUNNING -> ENDED        a preempted sequence goes back to WAITING
              `-> IMPORTING -^                and so does one whose import fails
"""

import math
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto

from splitserve.core.commands import PeerLink
from splitserve.core.kv_cache.hashing import hash_blocks
from splitserve.core.timeouts import Limits
from splitserve.protocol.messages import Attempt
from splitserve.protocol.request import FinishReason, Request, Sampling, Token, TokenLogprobs
from splitserve.protocol.step import PENDING_TOKEN, Chunk, SamplingMetadata


class SequenceStatus(Enum):
    NEW = auto()
    WAITING = auto()
    IMPORTING = auto()
    RUNNING = auto()
    ENDED = auto()


class DeadlineClass(IntEnum):
    """Its place in the queue, among those of its priority."""

    DUE = auto()  # has begun already, or has waited long enough
    ON_TIME = auto()
    LATE = auto()


@dataclass(slots=True, eq=False)
class Sequence:
    id: int
    attempt: Attempt
    origin: PeerLink
    request: Request
    tokens: list[int]
    hands_off: bool = False
    imports: bool = False
    follows: bool = False  # another choice of the same prompt brings that prompt here
    has_shared_prompt: bool = False
    fetches: bool = False  # its import is from a producer's shelf
    state: SequenceStatus = SequenceStatus.NEW
    standing: DeadlineClass = DeadlineClass.DUE
    priority: int = field(init=False)  # its request's, until waiting raises it
    call: int = field(init=False)
    delay_s: float = 0.0  # against the fair order
    is_overdue: bool = False  # that delay has reached the bound
    has_claim: bool = False  # others have been preempted to make room for it
    gave_way: bool = False  # it was preempted for another's claim, and has yet to catch up
    has_overtaken: bool = False  # it got its room out of the fair order
    deadline: float = -math.inf  # for its first token
    first_token_at: float | None = None
    likely_cached: int = 0  # tokens that the pool had when it came
    computed: int = 0
    scheduled: int = 0  # computed, or in a step in flight
    draws_in_flight: int = 0
    last_step: int = -1
    blocks: list[int] = field(default_factory=list)
    published: int = 0  # leading blocks that the prefix cache has been told of
    swap_slots: list[int] = field(default_factory=list)
    cached_tokens: int | None = None  # None until it is first admitted
    stub: int | None = None  # a block that it holds, for its next step to copy
    prompt_scores: list[TokenLogprobs] = field(default_factory=list)
    _hashes: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.priority = self.request.priority
        self.call = self.request.call or -self.id

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def prompt_start(self) -> int:
        """Where computing it will go on from."""
        return self.scheduled if self.blocks else max(self.computed, self.likely_cached)

    @property
    def prompt_left(self) -> int:
        """Tokens to compute here before its next one is sampled."""
        return 0 if self.imports else len(self.tokens) - self.prompt_start

    @property
    def will_decode(self) -> bool:
        """Here, after the step that ends its prompt."""
        return not self.hands_off and self.request.max_tokens - self.generated > 1

    @property
    def is_scoring(self) -> bool:
        """If so, it is scheduled a token a chunk, since a chunk has one row of logits."""
        return self.request.prompt_logprobs is not None and not self.generated and not self.imports

    @property
    def awaits_token(self) -> bool:
        """An import brings the first token with it, unless it is from a producer."""
        return self.imports and not self.fetches

    def gap(self, look_ahead: bool) -> int:
        """Tokens that a step could compute now."""
        known = len(self.tokens)
        if look_ahead and self.draws_in_flight and not self.hands_off:
            known += known - len(self.request.prompt) + 1 < self.request.max_tokens
        return known - self.scheduled

    def hashes(self, tokens: int, limits: Limits) -> list[bytes]:
        """Of the full blocks in its first `tokens` tokens."""
        if (root := self._root(limits)) is None:
            return []
        size, blocks = limits.block_size, tokens // limits.block_size
        unhashed = self.tokens[len(self._hashes) * size : blocks * size]
        self._hashes += hash_blocks(self._hashes[-1] if self._hashes else root, unhashed, size)
        return self._hashes[:blocks]

    def stub_hash(self, limits: Limits) -> bytes | None:
        """Of the prompt's tokens past its full blocks, leaving out the last, as any hit does."""
        prompt = self.request.prompt
        rest = (len(prompt) - 1) % limits.block_size
        if self.request.family is None or not rest:
            return None
        parent = [self._root(limits) or b"", *self.hashes(len(prompt) - 1, limits)][-1]
        return hash_blocks(parent, prompt[-1 - rest : -1], rest)[0]

    def schedule(self, count: int) -> Chunk:
        start = self.scheduled
        self.scheduled += count
        pending = [PENDING_TOKEN] if self.scheduled > len(self.tokens) else []
        draw = None
        if self.scheduled >= len(self.tokens):
            draw = self._draw(pending)
            self.draws_in_flight += 1
        elif self.is_scoring and start >= len(self.prompt_scores):
            likeliest, given = self.request.prompt_logprobs, self.tokens[self.scheduled]
            draw = SamplingMetadata(
                Sampling(), self.scheduled, 0, [], logprobs=likeliest, given=given
            )
        token_ids = self.tokens[start : self.scheduled] + pending
        return Chunk(self.id, start, token_ids, self.blocks, draw)

    def append(self, pick: int | TokenLogprobs) -> Token:
        request = self.request
        index = len(self.tokens) - len(request.prompt)
        token_id, score = (pick, None) if isinstance(pick, int) else (pick.token_id, pick)
        self.tokens.append(token_id)
        reason: FinishReason | None = None
        if token_id in request.stop_token_ids:
            reason = "stop"
        elif index + 1 >= request.max_tokens:
            reason = "length"
        if index:
            return Token(index, token_id, reason, 0, score)
        prompt_scores = None if self.request.prompt_logprobs is None else self.prompt_scores
        return Token(index, token_id, reason, self.cached_tokens or 0, score, prompt_scores)

    def _draw(self, pending: list[int]) -> SamplingMetadata:
        request, prompt_length = self.request, len(self.request.prompt)
        is_too_soon = self.scheduled - prompt_length < request.min_tokens
        return SamplingMetadata(  # by position, which is quicker
            request.sampling,
            self.scheduled,
            prompt_length,
            self.tokens + pending if request.sampling.needs_history else [],
            request.stop_token_ids if is_too_soon else (),
            request.logprobs,
            None,
            self.tokens[prompt_length:] + pending if request.grammar else None,
        )

    def _root(self, limits: Limits) -> bytes | None:
        """With prefix caching off, the choices of one prompt still share a cache of their own."""
        if limits.prefix_caching:
            return self.request.cache_salt
        return None if self.request.family is None else self.request.family.to_bytes(16)
