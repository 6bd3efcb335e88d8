"""The shapes that prompts and conversations arrive in, reduced to one of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from splitserve.spec.errors import InvalidRequestError

MAX_MESSAGES = 10_000

# Text, token ids, or vLLM's `{"prompt": text}` and `{"prompt_token_ids": ids}`.
PromptInput = str | Sequence[int] | Mapping[str, Any]
# OpenAI's message. Keys other than `role` and `content` are the chat template's business.
Message = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Prompt:
    """A tokenised prompt."""

    token_ids: list[int]
    text: str | None = None  # None if it came as token ids
    field: str = "prompt"  # what a refusal should name


def read_prompts(value: object) -> list[str | list[int]]:
    """One prompt, or a list of them."""
    value = _without_arrays(value)
    if isinstance(value, list | tuple) and not (value and isinstance(value[0], Integral)):
        return [read_prompt(item) for item in value]
    return [read_prompt(value)]


def read_prompt(value: object) -> str | list[int]:
    if isinstance(value, Mapping):
        value = value.get("prompt_token_ids", value.get("prompt"))
    value = _without_arrays(value)
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple):
        kinds = set(map(type, value))
        if bool not in kinds and all(issubclass(kind, Integral) for kind in kinds):
            return list(value) if kinds == {int} else [int(item) for item in value]
    raise InvalidRequestError("a prompt must be text or a list of integer token ids", "prompt")


def read_messages(value: object) -> list[Message]:
    """A conversation in which every `content` is a string."""
    if not isinstance(value, list | tuple) or not 0 < len(value) <= MAX_MESSAGES:
        raise _bad_messages(f"messages must be a list of 1 to {MAX_MESSAGES} messages")
    return [_read_message(message, f"messages[{index}]") for index, message in enumerate(value)]


def _read_message(message: object, where: str) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise _bad_messages(f"{where} must be an object with a role and content")
    content = message.get("content")
    if isinstance(content, list | tuple):
        content = "\n".join(_read_part(part, where) for part in content)
    elif content is None and message["role"] == "assistant":
        content = ""
    if not isinstance(content, str):
        raise _bad_messages(f"{where}.content must be a string or a list of text parts")
    return {**message, "content": content}


def _read_part(part: object, where: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    shape = '{"type": "text", "text": "..."}'
    raise _bad_messages(f"{where}.content may hold only text parts, like {shape}")


def _bad_messages(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, "messages")


def _without_arrays(value: Any) -> object:
    """Tokenizers hand out numpy arrays and tensors."""
    return value.tolist() if hasattr(value, "tolist") else value
