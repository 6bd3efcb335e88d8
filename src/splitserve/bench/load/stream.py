"""Reads one streamed completion, and notes when each token came."""

from array import array
from typing import Any

import msgspec

from splitserve.bench.load.http import MAX_BODY_BYTES, error_message
from splitserve.errors import PeerError


class _ChunkDelta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _ChunkChoice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _ChunkDelta | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None


class _CachedTokens(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class ReportedUsage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _CachedTokens | None = None
    phase_seconds: dict[str, float] | None = None

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class _StreamEvent(msgspec.Struct, gc=False):
    choices: list[_ChunkChoice] | None = None
    usage: ReportedUsage | None = None
    error: Any = None
    object: str | None = None


_decode = msgspec.json.Decoder(_StreamEvent).decode


class CompletionStream:
    def __init__(self, max_tokens: int) -> None:
        self.usage = ReportedUsage()
        self.times = array("d")  # of every event that has a choice
        self.token_ids: list[int] = []  # if they were asked for
        self.texts: list[str] = []
        self._max_tokens = max_tokens
        self._textless: list[int] = []  # indices into `times`
        self._partial_line = b""
        self._finish_reason: str | None = None
        self._is_done = False

    def feed(self, received: bytes, now: float) -> bool | None:
        """An `http.BodyReader`. Keep-alive comments are not progress."""
        *lines, self._partial_line = (self._partial_line + received).split(b"\n")
        if len(self._partial_line) > MAX_BODY_BYTES:
            raise PeerError(f"an event is over {MAX_BODY_BYTES >> 20} MiB")
        before = len(self.times)
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()):
                if data == b"[DONE]":
                    self._is_done = True
                    return None
                self._add(data, now)
        return len(self.times) > before

    def tokens(self) -> tuple[int, "array[float]"]:
        """Once it has ended: how many tokens came, and when each chunk of them did."""
        if not self.times:
            raise PeerError("the reply held no streamed token")
        if not (self._is_done or self._finish_reason):
            raise PeerError("the stream ended before its last token")
        count = max(0, self.usage.completion_tokens or 0)
        if not count and self._finish_reason == "length":
            count = self._max_tokens
        if not count and len(self._textless) == len(self.times):
            raise PeerError("the reply held no streamed token")
        times = self._token_times(count)
        return count or len(times), times

    def _add(self, data: bytes, now: float) -> None:
        try:
            event = _decode(data)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            raise PeerError("an event is not the JSON of a completion") from None
        if event.error or event.object == "error":
            raise PeerError(f"in the stream: {error_message(data)}")
        if event.usage is not None:
            self.usage = event.usage
        if not event.choices:
            return
        choice = event.choices[0]
        delta = choice.delta
        self.token_ids += choice.token_ids or ()
        if text := choice.text or (delta and delta.content):
            self.texts.append(text)
        elif not (delta and (delta.reasoning or delta.reasoning_content)):
            self._textless.append(len(self.times))
        self.times.append(now)
        if choice.finish_reason:
            if choice.finish_reason in ("abort", "error"):
                raise PeerError(f"the server ended it with finish_reason {choice.finish_reason}")
            self._finish_reason = choice.finish_reason
        if len(self.times) > 2 * self._max_tokens + 64:
            raise PeerError("the stream ran far past max_tokens")

    def _token_times(self, count: int) -> "array[float]":
        """Drops the events with no text that `count` shows were not tokens.

        Such an event is either a token that is part of a character, or only opens or ends a reply.
        """
        surplus, last = len(self.times) - count, len(self.times) - 1
        if surplus == 0 or len(self._textless) == len(self.times):
            return self.times[-count:]
        closing_first = sorted(self._textless, key=lambda index: index != last)
        dropped = set(closing_first[:surplus] if surplus > 0 else closing_first)
        return array("d", (time for index, time in enumerate(self.times) if index not in dropped))
