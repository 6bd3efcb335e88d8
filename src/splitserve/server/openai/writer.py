"""One call's reply as bytes. `Writer.event` runs once a token, so it encodes only the choice."""

import time
from collections.abc import Sequence
from typing import Any

import msgspec

from splitserve.frontend.generation import Generation
from splitserve.frontend.outputs import Delta
from splitserve.frontend.tokenization.tokenizer import Tokenizer
from splitserve.server.http.errors import error_json
from splitserve.server.openai.calls import Call
from splitserve.server.openai.choices import ChatWriter, Subject, TextWriter
from splitserve.server.openai.request_types import ChatRequest, StreamOptions
from splitserve.server.openai.response_types import (
    ChatCompletion,
    Completion,
    PhaseSeconds,
    PromptDetails,
    Usage,
)

DONE = b"data: [DONE]\n\n"

_encode = msgspec.json.Encoder().encode


class Writer:
    """Writes one call's reply, whole or as server-sent events."""

    def __init__(
        self, call: Call, tokenizer: Tokenizer, generations: Sequence[Generation], model: str
    ) -> None:
        self._chat = chat = isinstance(call.fields, ChatRequest)
        self._firsts = [each for each in generations if each.choice == 0]
        self._subjects = [Subject(call, tokenizer, first) for first in self._firsts]
        kind = ChatWriter if chat else TextWriter
        self._choices = [
            kind(each.index, self._subjects[each.prompt_index]) for each in generations
        ]
        self._prompt_tokens = sum(len(subject.token_ids) for subject in self._subjects)
        self._completion_tokens = 0
        self._makes_tokens = call.orders[0].params.max_tokens != 0

        self._head: dict[str, Any] = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{call.fields.request_id}",
            "created": int(time.time()),
            "model": model,
        }
        chunk = {"object": "chat.completion.chunk" if chat else "text_completion"}
        self._before_choice = b'data: %b,"choices":[' % _encode(self._head | chunk)[:-1]
        options = call.fields.stream_options or StreamOptions()
        self._returns_phases = call.fields.return_phases
        self._ends_with_usage = options.include_usage or self._returns_phases
        self._after_choice = b'],"usage":null}\n\n' if options.include_usage else b"]}\n\n"
        self._always_usage = options.include_usage and options.continuous_usage_stats
        self._owes_prompt_logprobs = chat and call.fields.prompt_logprobs is not None

    def event(self, generation: Generation, delta: Delta) -> bytes:
        self._completion_tokens += 1
        choice = self._choices[generation.index].write(delta.text, (delta,))
        after = self._after_choice
        if self._always_usage:
            after = b'],"usage":%b}\n\n' % _encode(self._usage())
        if self._owes_prompt_logprobs:
            self._owes_prompt_logprobs = False
            scores = _encode(self._subjects[0].prompt_logprobs)
            after = b'],"prompt_logprobs":%b%b' % (scores, after[1:])
        return self._before_choice + _encode(choice) + after

    def last_events(self) -> bytes:
        if not self._ends_with_usage:
            return DONE
        return b'%b],"usage":%b}\n\n%b' % (self._before_choice, _encode(self._last_usage()), DONE)

    def whole(self, outputs: Sequence[list[Delta]]) -> bytes:
        self._completion_tokens = sum(map(len, outputs))
        choices = [
            writer.write("".join(delta.text for delta in deltas), deltas)
            for writer, deltas in zip(self._choices, outputs, strict=True)
        ]
        common: dict[str, Any] = self._head | {"choices": choices, "usage": self._last_usage()}
        if not self._chat:
            return _encode(Completion(object="text_completion", **common))
        scores = self._subjects[0].prompt_logprobs
        return _encode(ChatCompletion(object="chat.completion", prompt_logprobs=scores, **common))

    def _last_usage(self) -> Usage:
        usage = self._usage()
        if self._returns_phases and (timeline := self._firsts[0].timeline):
            usage.phase_seconds = PhaseSeconds(*timeline.phases())
        return usage

    def _usage(self) -> Usage:
        made = self._completion_tokens if self._makes_tokens else 0
        cached = PromptDetails(sum(first.cached_tokens for first in self._firsts))
        return Usage(self._prompt_tokens, made, self._prompt_tokens + made, cached)


def error_events(error: Exception) -> bytes:
    return b"data: %b\n\n%b" % (error_json(error), DONE)
