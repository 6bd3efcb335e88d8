"""What a request asks for, in the engine's terms: checked, tokenised, and its grammar compiled."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from splitserve.errors import InvalidRequestError
from splitserve.frontend.engine import Engine, Order
from splitserve.frontend.parsers.output_format import Markup, OutputFormat
from splitserve.frontend.parsers.tool_choice import read_tool_use
from splitserve.frontend.sampling_params import SamplingParams
from splitserve.frontend.structured.params import StructuredOutputsParams
from splitserve.frontend.tokenization.prompts import (
    ChatOptions,
    Prompt,
    read_messages,
    read_prompt,
    read_prompts,
)
from splitserve.server.openai.fields import refuse_field
from splitserve.server.openai.request_types import (
    ChatRequest,
    CompletionRequest,
    GenerateRequest,
    Generating,
    TokenizeRequest,
)

MAX_CHOICES = 1024

_SHAPE = "structured_outputs"
_SAME_NAMES = tuple(
    field.name
    for field in dataclasses.fields(SamplingParams)
    if field.name in Generating.__struct_fields__ and field.name != _SHAPE
)


@dataclass(frozen=True, kw_only=True)
class Call:
    fields: Generating
    orders: list[Order]
    names: Mapping[str, str]  # the caller's, for those of the engine's fields that differ
    markup: Markup | None = None
    echoed: str = ""  # what a chat's reply begins with


async def completion_call(
    engine: Engine, fields: CompletionRequest | GenerateRequest, tenant: bytes
) -> Call:
    shape_field, shape = _shape(fields)
    names = {"max_tokens": _length_field(fields), _SHAPE: shape_field}
    given: dict[str, Any] = {_SHAPE: shape}
    if isinstance(fields, GenerateRequest):
        prompts = [read_prompt(fields.prompt)]
    else:
        is_batch = isinstance(fields.prompt, list) and not any(
            isinstance(first, int) for first in fields.prompt[:1]
        )
        _check_count(engine, len(fields.prompt) if is_batch else 1, fields)
        prompts = read_prompts(fields.prompt)
        given["logprobs"] = fields.logprobs
        if fields.echo and (fields.logprobs is not None or _length(fields) == 0):
            given["prompt_logprobs"] = max(fields.logprobs or 0, fields.prompt_logprobs or 0)
            if fields.prompt_logprobs is None:
                names["prompt_logprobs"] = "logprobs"
    with in_callers_words(names):
        params = _params(engine, fields, engine.defaults.max_tokens or 16, given)
        special = fields.add_special_tokens is not False
        encoded = await engine.encode(prompts, add_special_tokens=special)
        orders = await _orders(engine, fields, encoded, params, tenant)
    return Call(fields=fields, orders=orders, names=names)


async def chat_call(engine: Engine, fields: ChatRequest, tenant: bytes) -> Call:
    _check_count(engine, 1, fields)
    if fields.top_logprobs and not fields.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    messages, options = read_messages(fields.messages), chat_options(fields)
    parallel = fields.parallel_tool_calls is not False
    tools = read_tool_use(fields.tools or (), fields.tool_choice, parallel=parallel)
    shape_field, shape = _shape(fields)
    names = {
        "max_tokens": _length_field(fields),
        "logprobs": "top_logprobs",
        _SHAPE: "tools" if tools and tools.required else shape_field,
    }
    with in_callers_words(names):
        prompt = await engine.encode_chat(messages, options)
        dialect = OutputFormat.of(engine.config, engine.tokenizer)
        markup = dialect.markup(prompt.text or "", tools, continues=options.continue_final_message)
        given: dict[str, Any] = {_SHAPE: dialect.shape(markup, shape) if markup else shape}
        if markup and dialect.hides_tags(markup):
            given["skip_special_tokens"] = False
        if fields.logprobs:
            given["logprobs"] = fields.top_logprobs or 0
        params = _params(engine, fields, None, given)
        orders = await _orders(engine, fields, [prompt], params, tenant)
    echoes = fields.echo and messages[-1]["role"] == "assistant"
    echoed = messages[-1]["content"] if echoes else ""
    return Call(fields=fields, orders=orders, names=names, markup=markup, echoed=echoed)


def chat_options(fields: ChatRequest | TokenizeRequest) -> ChatOptions:
    variables = fields.chat_template_kwargs or {}
    if isinstance(fields, ChatRequest) and (effort := fields.reasoning_effort):
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
    continues, begins = bool(fields.continue_final_message), fields.add_generation_prompt
    return ChatOptions(
        tools=fields.tools,
        documents=fields.documents,
        chat_template_kwargs=variables,
        add_generation_prompt=not continues if begins is None else begins,
        continue_final_message=continues,
        add_special_tokens=bool(fields.add_special_tokens),
    )


@contextlib.contextmanager
def in_callers_words(names: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        ours = error.param or ""
        renamed = "max_tokens" if ours in ("messages", "prompt", "min_tokens") else ours
        message = str(error).replace(renamed, names.get(renamed, renamed), 1)
        raise InvalidRequestError(message, names.get(ours, error.param)) from None


def _check_count(engine: Engine, prompts: int, fields: Generating) -> None:
    # More than may wait at once could never be accepted.
    limit = min(MAX_CHOICES, engine.config.max_waiting_requests)
    if not 0 < prompts <= limit:
        raise InvalidRequestError(f"a request takes 1 to {limit} prompts", "prompt")
    if prompts * (fields.n or 1) > limit:
        raise InvalidRequestError(f"n times the number of prompts must be at most {limit}", "n")


def _length_field(fields: Generating) -> str:
    return "max_tokens" if fields.max_completion_tokens is None else "max_completion_tokens"


def _length(fields: Generating) -> int | None:
    length: int | None = getattr(fields, _length_field(fields))
    return length


def _params(
    engine: Engine, fields: Generating, usual_length: int | None, given: Mapping[str, Any]
) -> SamplingParams:
    if fields.best_of not in (None, 1, fields.n):
        refuse_field("best_of", "a best_of other than n")
    plain = {name: value for name in _SAME_NAMES if (value := getattr(fields, name)) is not None}
    if fields.no_stop_trim:
        plain["include_stop_str_in_output"] = True
    plain["max_tokens"] = usual_length if (length := _length(fields)) is None else length
    return SamplingParams(**{**engine.defaults.sampling, **plain, **given})


async def _orders(
    engine: Engine, fields: Generating, prompts: list[Prompt], params: SamplingParams, tenant: bytes
) -> list[Order]:
    grammar = await engine.compile(params)
    return [
        Order(each, params, grammar, fields.priority or 0, fields.cache_salt, tenant)
        for each in prompts
    ]


def _shape(fields: Generating) -> tuple[str, StructuredOutputsParams | None]:
    """The field that constrains the answer, and how."""
    asked: dict[str, dict[str, Any]] = {
        f"guided_{form}": {form: value}
        for form in ("json", "regex", "choice", "grammar")
        if (value := getattr(fields, f"guided_{form}")) is not None
    }
    if fields.structured_outputs:
        forms = msgspec.structs.asdict(fields.structured_outputs)
        if any(value is not None and value is not False for value in forms.values()):
            asked[_SHAPE] = forms
    if (wanted := fields.response_format) and wanted.type == "json_object":
        asked["response_format"] = {"json_object": True}
    elif wanted and wanted.type == "json_schema":
        if wanted.json_schema is None:
            raise InvalidRequestError("response_format.json_schema is required", "response_format")
        asked["response_format"] = {"json": wanted.json_schema.schema}
    if not asked:
        return _SHAPE, None
    name, *others = asked
    if others:
        raise InvalidRequestError(f"give one of {' and '.join(asked)}", name)
    with in_callers_words({_SHAPE: name}):
        return name, StructuredOutputsParams(**asked[name])
