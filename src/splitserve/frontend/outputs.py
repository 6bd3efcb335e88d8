"""What generation gives back: a token at a time, or gathered under vLLM's names."""

from dataclasses import dataclass
from typing import Literal

import msgspec

from splitserve.frontend.prompts import Prompt
from splitserve.spec.request import Timeline

Finish = Literal["stop", "length", "abort"]


class Delta(msgspec.Struct, frozen=True, gc=False):
    """One token, and the text that became safe to show with it."""

    token_id: int
    text: str
    finish_reason: Finish | None = None
    stop_reason: str | int | None = None


@dataclass(frozen=True, kw_only=True)
class CompletionOutput:
    index: int
    text: str  # without the stop string or stop token
    token_ids: list[int]  # with them
    token_texts: list[str]  # what each token added to `text`
    finish_reason: Finish | None
    stop_reason: str | int | None  # the caller's stop string or stop token id, if one ended it


@dataclass(frozen=True, kw_only=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    timeline: Timeline | None  # None for a request that was aborted before it was submitted


class Transcript:
    """One request's output so far."""

    def __init__(self, request_id: str, prompt: Prompt) -> None:
        self._request_id = request_id
        self._prompt = prompt
        self._token_ids: list[int] = []
        self._texts: list[str] = []
        self._finish_reason: Finish | None = None
        self._stop_reason: str | int | None = None

    def add(self, delta: Delta) -> None:
        self._token_ids.append(delta.token_id)
        self._texts.append(delta.text)
        self._finish_reason, self._stop_reason = delta.finish_reason, delta.stop_reason

    def abort(self) -> None:
        self._finish_reason = "abort"

    def output(self, cached_tokens: int, timeline: Timeline | None) -> RequestOutput:
        completion = CompletionOutput(
            index=0,
            text="".join(self._texts),
            token_ids=self._token_ids.copy(),
            token_texts=self._texts.copy(),
            finish_reason=self._finish_reason,
            stop_reason=self._stop_reason,
        )
        return RequestOutput(
            request_id=self._request_id,
            prompt=self._prompt.text,
            prompt_token_ids=self._prompt.token_ids,
            outputs=[completion],
            finished=self._finish_reason is not None,
            num_cached_tokens=cached_tokens,
            timeline=timeline,
        )
