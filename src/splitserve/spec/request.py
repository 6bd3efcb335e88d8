"""A request as the engine sees it: token ids in, token ids out."""

from dataclasses import dataclass
from typing import Literal

import msgspec

FinishReason = Literal["stop", "length"]


class Sampling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How to pick a token. Already validated; see `backends.base.Backend.sample` for the maths."""

    temperature: float = 0.0  # 0: greedy
    top_k: int = 0  # 0: no limit
    top_p: float = 1.0
    seed: int = 0  # unsigned, 64 bits
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0

    @property
    def needs_history(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Request(msgspec.Struct, frozen=True, kw_only=True):
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_token_ids: tuple[int, ...] = ()  # with the model's end of sequence, unless it is ignored


class Token(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One generated token. A stop token is delivered too, as the last."""

    index: int  # 0 for the first token after the prompt
    token_id: int
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0  # on the first token: prompt tokens that the prefix cache supplied


@dataclass(slots=True)
class Timeline:
    """When the front end learned of each phase, on its monotonic clock. None: not reached."""

    submitted: float
    prefill_began: float | None = None
    first_token: float | None = None
    transfer_began: float | None = None
    transfer_ended: float | None = None
    ended: float | None = None
