"""OpenAI's reply formats. `Writer.event` runs once a token, so it encodes only the choice."""

import time
import uuid
from collections.abc import Sequence

import msgspec

from splitserve.frontend.generation import Generation
from splitserve.frontend.outputs import Delta, Finish
from splitserve.server.calls import Call
from splitserve.server.errors import error_json

DONE = b"data: [DONE]\n\n"

_encode = msgspec.json.Encoder().encode


class _Message(msgspec.Struct, omit_defaults=True, gc=False):
    content: str
    role: str | None = None


class _Choice(msgspec.Struct, omit_defaults=True, gc=False):
    """Has one of `text`, `message` and `delta`."""

    index: int
    logprobs: None
    finish_reason: Finish | None
    stop_reason: str | int | None = None
    text: str | None = None
    message: _Message | None = None
    delta: _Message | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: _PromptDetails


class Writer:
    """Writes one call's reply, whole or as server-sent events."""

    def __init__(self, call: Call) -> None:
        self._call = call
        if call.chat:
            prefix, kind = "chatcmpl", "chat.completion.chunk" if call.stream else "chat.completion"
        else:
            prefix, kind = "cmpl", "text_completion"
        self.id = f"{prefix}-{uuid.uuid4().hex}"
        head = {"id": self.id, "object": kind, "created": int(time.time()), "model": call.model}
        self._head = _encode(head)[:-1]
        self._before_choice = b"data: " + self._head + b',"choices":['
        self._after_choice = b'],"usage":null}\n\n' if call.include_usage else b"]}\n\n"

    def event(self, generation: Generation, delta: Delta, *, first: bool) -> bytes:
        choice = _Choice(generation.index, None, delta.finish_reason, delta.stop_reason)
        if self._call.chat:
            choice.delta = _Message(delta.text, "assistant" if first else None)
        else:
            choice.text = delta.text
        if self._call.return_token_ids:
            choice.token_ids = [delta.token_id]
            choice.prompt_token_ids = generation.request.prompt if first else None
        return self._before_choice + _encode(choice) + self._after_choice

    def last_events(self, generations: Sequence[Generation], completion_tokens: int) -> bytes:
        if not self._call.include_usage:
            return DONE
        return b"data: %b\n\n%b" % (self._with_usage([], generations, completion_tokens), DONE)

    def whole(self, generations: Sequence[Generation], outputs: Sequence[list[Delta]]) -> bytes:
        choices = [self._whole_choice(*pair) for pair in zip(generations, outputs, strict=True)]
        return self._with_usage(choices, generations, sum(map(len, outputs)))

    def _whole_choice(self, generation: Generation, deltas: list[Delta]) -> _Choice:
        choice = _Choice(generation.index, None, deltas[-1].finish_reason, deltas[-1].stop_reason)
        text = "".join(delta.text for delta in deltas)
        if self._call.chat:
            choice.message = _Message(text, "assistant")
        else:
            choice.text = text
        if self._call.return_token_ids:
            choice.token_ids = [delta.token_id for delta in deltas]
            choice.prompt_token_ids = generation.request.prompt
        return choice

    def _with_usage(
        self, choices: list[_Choice], generations: Sequence[Generation], completion_tokens: int
    ) -> bytes:
        prompt_tokens = sum(len(generation.request.prompt) for generation in generations)
        details = _PromptDetails(sum(generation.cached_tokens for generation in generations))
        usage = _Usage(prompt_tokens, completion_tokens, prompt_tokens + completion_tokens, details)
        return b'%b,"choices":%b,"usage":%b}' % (self._head, _encode(choices), _encode(usage))


def error_events(error: Exception) -> bytes:
    return b"data: %b\n\n%b" % (error_json(error), DONE)
