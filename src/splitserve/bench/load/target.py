"""The server under test: its model, its length limit, and the form of request that it accepts."""

import itertools
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import msgspec

from splitserve.bench.load.http import Endpoint, HTTPStatusError, ServerTimeoutError
from splitserve.bench.load.stream import CompletionStream
from splitserve.bench.workloads.prompts import SAFE_TOKEN_IDS, prompt_text, prompt_token_ids
from splitserve.bench.workloads.requests import WorkloadRequest
from splitserve.bench.workloads.sessions import Answer, with_answers
from splitserve.errors import PeerError

PromptFormat = Literal["ids", "text", "chat"]

_PROMPT_FORMATS: tuple[tuple[PromptFormat, range], ...] = (
    ("ids", SAFE_TOKEN_IDS),
    ("ids", range(32, 127)),  # for a toy vocabulary
    ("text", range(0)),
    ("chat", range(0)),
)
# A strict server refuses a field that it does not know, and names it.
_OPTIONAL_FIELDS = {"ignore_eos": True, "stream_options": {"include_usage": True}}
_ANSWER_IDS_FIELD = {"return_token_ids": True}
_PROBE_TOKENS = (16, 80)
_PROBE_SHARE = 0.75  # of the length limit, at most
_PROBE_ATTEMPTS = 3
_LISTING_TIMEOUT_S = 15.0


class _ListedModel(msgspec.Struct):
    id: str
    owned_by: Any = None
    max_model_len: Any = None


class _ModelListing(msgspec.Struct):
    data: list[_ListedModel]


@dataclass(frozen=True)
class Target:
    endpoint: Endpoint
    model: str
    max_length: int | None
    timeout_s: float
    fields: dict[str, object]  # request fields that not every server knows
    prompt_format: PromptFormat = "ids"
    token_ids: range = SAFE_TOKEN_IDS
    # A text prompt becomes `template_tokens + words * tokens_per_word` tokens on the server.
    template_tokens: float = 0.0
    tokens_per_word: float = 1.0

    def message(self, request: WorkloadRequest, seed: int, answers: Sequence[Answer] = ()) -> bytes:
        """`answers` are those to the earlier turns of its session."""
        if self.prompt_format == "ids":
            token_ids = prompt_token_ids(request, seed, self.token_ids)
            return self.message_with(with_answers(token_ids, answers), request)
        in_words = msgspec.structs.replace(
            request,
            prompt_tokens=self._words(request.prompt_tokens),
            prefix_span_tokens=request.prefix_span_tokens / self.tokens_per_word,
        )
        words, start = prompt_text(in_words, seed).split(), 0
        texts: list[str] = []  # the user's and the model's, in turn
        for answer in answers:
            if (end := self._words(answer.start + answer.length)) < len(words):
                texts += " ".join(words[start : self._words(answer.start)]), answer.text
                start = end
        texts.append(" ".join(words[start:]))
        if self.prompt_format == "text":
            return self.message_with(" ".join(texts), request)
        roles = itertools.cycle(("user", "assistant"))
        messages = [{"role": next(roles), "content": text} for text in texts]
        return self._post("/v1/chat/completions", request, messages=messages)

    def message_with(self, prompt: str | list[int], request: WorkloadRequest) -> bytes:
        return self._post("/v1/completions", request, prompt=prompt)

    def _post(self, path: str, request: WorkloadRequest, **content: object) -> bytes:
        body = {"model": self.model, "max_tokens": request.output_tokens, "temperature": 0}
        return self.endpoint.request(path, body | {"stream": True, **self.fields, **content})

    def _words(self, tokens: int) -> int:
        return max(1, int((tokens - self.template_tokens) / self.tokens_per_word))


async def find_target(
    endpoint: Endpoint,
    model: str | None = None,
    prompt_format: PromptFormat | None = None,
    timeout_s: float = 120.0,
    *,
    needs_answers: bool = False,
) -> Target:
    """Tries tiny requests until one form works, which also warms the server up."""
    try:
        card = await _model_card(endpoint, model, min(timeout_s, _LISTING_TIMEOUT_S))
        own_fields = {"return_phases": True} if card.owned_by == "splitserve" else {}
        own_fields |= _ANSWER_IDS_FIELD if needs_answers else {}
        limit = card.max_model_len if type(card.max_model_len) is int else None
        target = Target(endpoint, card.id, limit, timeout_s, _OPTIONAL_FIELDS | own_fields)
        return await _find_format(target, prompt_format)
    except PeerError as error:
        hint = "; give its key with --api-key or SPLITSERVE_API_KEY" if _wants_key(error) else ""
        raise PeerError(f"{endpoint.url}: {error}{hint}") from None


async def _model_card(endpoint: Endpoint, name: str | None, timeout_s: float) -> _ListedModel:
    connection = await endpoint.connect(timeout_s)
    try:
        body = await connection.send(endpoint.request("/v1/models"))
        cards = msgspec.json.decode(body, type=_ModelListing).data
    except ServerTimeoutError:
        raise PeerError(f"/v1/models did not answer in {timeout_s:g} s") from None
    except HTTPStatusError as error:
        if error.status not in (404, 405, 501):
            raise
        cards = []
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
        cards = []
    if name is not None:
        return next((card for card in cards if card.id == name), _ListedModel(name))
    if not cards:
        raise PeerError("/v1/models lists no model; check that --url is the root, or give --model")
    return cards[0]


async def _find_format(target: Target, wanted: PromptFormat | None) -> Target:
    errors = []
    for prompt_format, token_ids in _PROMPT_FORMATS:
        if wanted in (None, prompt_format):
            try:
                form = replace(target, prompt_format=prompt_format, token_ids=token_ids)
                return await _calibrated(form)
            except PeerError as error:
                if isinstance(error, ServerTimeoutError) or _wants_key(error):
                    raise
                errors.append(error)
    most_useful = next((e for e in errors if getattr(e, "status", 0) != 404), errors[0])
    raise PeerError(f"a trial request failed: {most_useful}")


async def _calibrated(target: Target) -> Target:
    short, long = _PROBE_TOKENS
    try:
        counted = await _probe(target, short)
    except HTTPStatusError as error:
        # Only the message counts, since some servers quote the whole request beside it.
        if not (named := [name for name in target.fields if name in str(error)]):
            raise
        fields = {name: value for name, value in target.fields.items() if name != named[0]}
        return await _calibrated(replace(target, fields=fields))
    if target.prompt_format == "ids" or not counted:
        return target
    # A second length separates the words' tokens from the template's. It must fit the limit.
    fitting = int(_PROBE_SHARE * target.max_length * short / counted) if target.max_length else long
    other = min(long, fitting) if fitting >= 2 * short else short // 4
    per_word = ((await _probe(target, other) or counted) - counted) / (other - short)
    if per_word <= 0:
        return target
    return replace(target, tokens_per_word=per_word, template_tokens=counted - short * per_word)


async def _probe(target: Target, length: int, attempts: int = _PROBE_ATTEMPTS) -> int | None:
    """The server's count of the prompt's tokens."""
    request, stream = WorkloadRequest(0, 0.0, length, 2), CompletionStream(2)
    if target.prompt_format == "ids":  # the highest, so that no later prompt can be refused
        ids = prompt_token_ids(request, secrets.randbits(32), target.token_ids)
        message = target.message_with([*ids[:-1], target.token_ids[-1]], request)
    else:
        message = target.message(request, secrets.randbits(32))
    try:
        connection = await target.endpoint.connect(target.timeout_s)
        await connection.send(message, stream.feed)
        stream.tokens()
    except PeerError as error:
        # Retry a transient failure, or it would be mistaken for a refusal of this format.
        is_refusal = (
            isinstance(error, HTTPStatusError) and error.status < 500 and error.status != 429
        )
        if attempts == 1 or is_refusal or isinstance(error, ServerTimeoutError):
            raise
        return await _probe(target, length, attempts - 1)
    return stream.usage.prompt_tokens


def _wants_key(error: PeerError) -> bool:
    return isinstance(error, HTTPStatusError) and error.status in (401, 403)
