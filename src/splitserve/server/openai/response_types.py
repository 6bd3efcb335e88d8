"""The bodies of replies. These types write them, and `/openapi.json` is made from them."""

from typing import Literal

import msgspec

from splitserve.frontend.outputs import PromptLogprobs

Finish = Literal["stop", "length", "abort", "tool_calls"]


class _Body(msgspec.Struct, omit_defaults=True, gc=False):
    """A field with no default is always there, null or not."""


class TextLogprobs(_Body):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(_Body):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Finish | None
    stop_reason: str | int | None = None
    prompt_logprobs: PromptLogprobs | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class Candidate(_Body):
    token: str
    logprob: float
    bytes: tuple[int, ...]


class TokenLogprob(Candidate):
    top_logprobs: list[Candidate]


class ChatLogprobs(_Body):
    content: list[TokenLogprob]
    refusal: None


class Function(_Body):
    arguments: str
    name: str | None = None


class ToolCall(_Body):
    """In a stream it has `index`, and only its first part has the others."""

    function: Function
    id: str | None = None
    type: Literal["function"] | None = None
    index: int | None = None


class Message(_Body):
    content: str | None
    role: Literal["assistant"] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # the same, under the name that older clients read
    tool_calls: list[ToolCall] | None = None


class ChatChoice(_Body):
    """Has `message`, or in a stream `delta`."""

    index: int
    logprobs: ChatLogprobs | None
    finish_reason: Finish | None
    stop_reason: str | int | None = None
    message: Message | None = None
    delta: Message | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class PromptDetails(_Body):
    cached_tokens: int


class PhaseSeconds(_Body):
    queueing: float
    prefill: float
    transfer: float
    decode: float


class Usage(_Body):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    phase_seconds: PhaseSeconds | None = None


class Completion(_Body):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[TextChoice]
    usage: Usage


class ChatCompletion(_Body):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage
    prompt_logprobs: PromptLogprobs | None = None


class LifetimeEvent(_Body):
    timestamp: float
    event_type: str


class Generated(_Body):
    """Streamed, each chunk has only `text`: the output so far."""

    text: str
    timestamps: list[float] | None = None
    lifetime_events: list[LifetimeEvent] | None = None


class Model(_Body):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(_Body):
    object: Literal["list"]
    data: list[Model]


class Tokenized(_Body):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(_Body):
    prompt: str


class Version(_Body):
    version: str


class Health(_Body):
    status: Literal["ok"]


class ErrorDetails(_Body):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(_Body):
    error: ErrorDetails
