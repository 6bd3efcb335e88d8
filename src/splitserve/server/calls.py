"""What an OpenAI request asks for, read from its JSON. A null field counts as absent."""

import dataclasses
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from splitserve.frontend.params import SamplingParams
from splitserve.server.errors import RefusalError
from splitserve.spec.errors import InvalidRequestError

_T = TypeVar("_T")
Body = Mapping[str, Any]

MAX_PROMPTS = 1024

_SAMPLING_FIELDS = tuple(field.name for field in dataclasses.fields(SamplingParams))

# Fields of OpenAI's and vLLM's that would change the answer, with the values that leave it alone.
_UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "use_beam_search": (False,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "echo": (False,),
    "suffix": ("",),
    "logit_bias": ({},),
    "min_p": (0, 0.0),
    "min_tokens": (0,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "logits_processors": ([],),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "truncate_prompt_tokens": (),
    "prompt_embeds": (),
    "cache_salt": (),
    "response_format": ({"type": "text"},),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "documents": ([],),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
}


@dataclass(frozen=True, kw_only=True)
class Call:
    """Everything in a request but its prompts."""

    chat: bool
    model: str
    params: SamplingParams
    stream: bool
    include_usage: bool
    return_token_ids: bool
    length_field: str  # the caller's name for `max_tokens`
    kv_params: Body


def read_call(body: Body, served_model: str, *, chat: bool) -> Call:
    model = _field(body, "model", served_model)
    if model and model != served_model:
        message = f"the model {reprlib.repr(model)} is not served here; use {served_model!r}"
        raise RefusalError(404, message, code="model_not_found", param="model")
    kv_params: dict[str, Any] = _field(body, "kv_transfer_params", {})
    # vllm-router asks a producer for at least one token, which it then discards.
    min_tokens = (0, 1) if kv_params.get("do_remote_decode") else (0,)
    _refuse_unsupported(
        body, {**_UNSUPPORTED, "add_special_tokens": (not chat,), "min_tokens": min_tokens}
    )

    renamed = body.get("max_completion_tokens") is not None
    length_field = "max_completion_tokens" if renamed else "max_tokens"
    stream_options: dict[str, Any] = _field(body, "stream_options", {})
    return Call(
        chat=chat,
        model=served_model,
        params=_read_params(body, length_field, chat=chat),
        stream=_field(body, "stream", False),
        include_usage=_field(stream_options, "include_usage", False),
        return_token_ids=_field(body, "return_token_ids", False),
        length_field=length_field,
        kv_params=kv_params,
    )


def in_callers_words(error: InvalidRequestError, length_field: str) -> InvalidRequestError:
    param = length_field if error.param == "max_tokens" else error.param
    about_length = error.param in ("max_tokens", "messages", "prompt")
    message = str(error).replace("max_tokens", length_field) if about_length else str(error)
    return InvalidRequestError(message, param)


def _read_params(body: Body, length_field: str, *, chat: bool) -> SamplingParams:
    given = {name: body[name] for name in _SAMPLING_FIELDS if body.get(name) is not None}
    if chat or body.get(length_field) is not None:  # a chat has no default limit
        given["max_tokens"] = body.get(length_field)
    try:
        return SamplingParams(**given)
    except InvalidRequestError as error:
        raise in_callers_words(error, length_field) from None


def _refuse_unsupported(body: Body, harmless: Mapping[str, tuple[object, ...]]) -> None:
    for name, values in harmless.items():
        value = body.get(name)
        # By type too: `logprobs: 0` asks for something, and `logprobs: false` does not.
        if value is not None and not any(type(value) is type(v) and value == v for v in values):
            message = f"{name} = {reprlib.repr(value)} is not supported; leave it out"
            raise RefusalError(400, message, code="unsupported_parameter", param=name)


def _field(body: Body, name: str, default: _T) -> _T:
    value = body.get(name)
    if value is None:
        return default
    if not isinstance(value, type(default)):
        wanted = {bool: "true or false", str: "a string", dict: "an object"}[type(default)]
        raise InvalidRequestError(f"{name} must be {wanted}, not {reprlib.repr(value)}", name)
    return value
