"""From a request's JSON to its type in `schema`. A null field counts as absent."""

import logging
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, TypeVar

import msgspec
from starlette.requests import Request

from splitserve.server.body import read_json_object
from splitserve.server.envelope import request_id
from splitserve.server.errors import RefusalError
from splitserve.server.schema import Addressed, GenerateRequest, Generating, StructuredOutputs
from splitserve.spec.errors import InvalidRequestError

_log = logging.getLogger("splitserve")
_Body = TypeVar("_Body", bound=Addressed)
_Harmless = Mapping[str, tuple[object, ...]]

MAX_LOGGED_FIELDS = 128
_LOGGED_CHARS = 64

# Fields of OpenAI's and vLLM's that would change the answer, with the values that leave it alone.
_UNSUPPORTED: _Harmless = {
    "use_beam_search": (False,),
    "suffix": ("",),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "logits_processors": ([],),
    "truncate_prompt_tokens": (),
    "prompt_embeds": (),
    "structural_tag": (),
    "guided_whitespace_pattern": (),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "moderation": (),
    "web_search_options": (),
    "chat_template": (),
}
_NOT_IN_GENERATE: _Harmless = {
    "kv_transfer_params": ({},),
    "n": (1,),
    "echo": (False,),
    "logprobs": (),
    "prompt_logprobs": (),
    "return_phases": (False,),
}
# These ask nothing of the answer, and clients send them as a matter of course.
_BOOKKEEPING = frozenset(
    ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
)


class FieldReader:
    def __init__(self, model_name: str) -> None:
        self.model_name = model_name
        self._logged: set[str] = set()

    async def read(self, request: Request, kind: type[_Body]) -> _Body:
        body = await read_json_object(request)
        if isinstance(model := body.get("model"), str) and model:
            self.check_model(model)
        _refuse_unsupported(body, _UNSUPPORTED)
        if kind is GenerateRequest:
            _refuse_unsupported(body, _NOT_IN_GENERATE)
        if isinstance(shape := body.get("structured_outputs"), dict):
            for name in shape.keys() - StructuredOutputs.__struct_fields__:
                if shape[name]:
                    refuse_field("structured_outputs", f"structured_outputs.{name[:_LOGGED_CHARS]}")
        try:
            fields = msgspec.convert(body, kind)
        except msgspec.ValidationError as error:
            raise _naming_the_field(error) from None
        if isinstance(fields, Generating):
            fields.request_id = request_id(request.scope, fields.request_id)
        self._log_unknown(body.keys() - kind.__struct_fields__ - _UNSUPPORTED.keys() - _BOOKKEEPING)
        return fields

    def check_model(self, name: str) -> None:
        if name != self.model_name:
            message = f"the model {reprlib.repr(name)} is not served here; use {self.model_name!r}"
            raise RefusalError(404, message, code="model_not_found", param="model")

    def _log_unknown(self, names: Iterable[str]) -> None:
        """Once for each name, since a client that sends one sends it every time."""
        room = MAX_LOGGED_FIELDS - len(self._logged)
        if room and (new := sorted({name[:_LOGGED_CHARS] for name in names} - self._logged)):
            new = new[: min(room, 8)]
            self._logged.update(new)
            last = "; no more will be logged" if len(new) == room else ""
            _log.warning("ignoring unknown request fields: %s%s", ", ".join(map(ascii, new)), last)


def refuse_field(name: str, what: str) -> NoReturn:
    message = f"{what} is not supported; leave it out"
    raise RefusalError(400, message, code="unsupported_parameter", param=name)


def _refuse_unsupported(body: Mapping[str, Any], harmless: _Harmless) -> None:
    for name in sorted(body.keys() & harmless.keys()):
        value = body[name]
        # By type too: 0 may ask for something where false does not.
        if value is not None and not any(
            type(value) is type(each) and value == each for each in harmless[name]
        ):
            refuse_field(name, f"{name} = {reprlib.repr(value)}")


def _naming_the_field(error: msgspec.ValidationError) -> InvalidRequestError:
    cause, found, path = str(error).rpartition(" - at `$.")
    if not found:
        name = str(error).split("`")[1]
        return InvalidRequestError(f"{name} is required", name)
    path = path.rstrip("`")
    cause = cause[0].lower() + cause[1:200].replace(" | null", "").replace("`", "")
    return InvalidRequestError(f"{path}: {cause}", re.split(r"\W", path)[0])
