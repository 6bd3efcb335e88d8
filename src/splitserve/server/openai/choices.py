"""Writing one choice. `write` is given its deltas one at a time, or all at once."""

import functools
import uuid
from collections.abc import Iterable, Sequence

from splitserve.frontend.generation import Generation
from splitserve.frontend.outputs import Delta, Logprobs, PromptLogprobs
from splitserve.frontend.parsers.reasoning import ReasoningReader
from splitserve.frontend.parsers.tool_calls import CallPart, ToolCallReader
from splitserve.frontend.tokenization.detokenizer import Detokenizer
from splitserve.frontend.tokenization.tokenizer import Tokenizer
from splitserve.server.openai.calls import Call
from splitserve.server.openai.logprobs import LogprobWriter, for_prompt
from splitserve.server.openai.request_types import ChatRequest
from splitserve.server.openai.response_types import (
    ChatChoice,
    Function,
    Message,
    TextChoice,
    ToolCall,
)

_Place = tuple[int, Logprobs | None, int]


class Subject:
    """One prompt, as all of its choices report it."""

    def __init__(self, call: Call, tokenizer: Tokenizer, first: Generation) -> None:
        self.call = call
        self.token_ids = first.request.prompt
        self._tokenizer = tokenizer
        self._first = first
        self._order = call.orders[first.prompt_index]
        likeliest, as_ids = self._order.params.logprobs, call.fields.return_tokens_as_token_ids
        self.scores = (
            None
            if likeliest is None
            else LogprobWriter(tokenizer.vocabulary, likeliest, as_ids=bool(as_ids))
        )

    @functools.cached_property
    def prompt_logprobs(self) -> PromptLogprobs | None:
        likeliest, scores = self.call.fields.prompt_logprobs, self._first.prompt_logprobs
        if likeliest is None or scores is None:
            return None
        return for_prompt(self.token_ids, scores, likeliest)

    @functools.cached_property
    def text(self) -> str:
        if (typed := self._order.prompt.text) is not None:
            return typed
        skip = self._order.params.skip_special_tokens
        return self._tokenizer.decode(self.token_ids, skip_special_tokens=skip)

    @functools.cached_property
    def places(self) -> list[_Place]:
        """A special token takes room in `text` only where it is spelled out."""
        vocabulary, places, offset = self._tokenizer.vocabulary, [], 0
        reader = Detokenizer(vocabulary, ())
        for token_id, scores in zip(self.token_ids, self._first.prompt_logprobs or (), strict=True):
            places.append((token_id, scores, min(offset, len(self.text))))
            if vocabulary.bytes_of(token_id):
                offset += len(reader.add(token_id))
            elif self.text.startswith(spelled := vocabulary.text_of(token_id), offset):
                offset += len(spelled)
        return places

    def detokenizer(self) -> Detokenizer:
        skip = self._order.params.skip_special_tokens
        return Detokenizer(
            self._tokenizer.vocabulary,
            self.token_ids,
            skip_special_tokens=skip,
            keep_first_space=self._order.grammar is not None,
        )


class TextWriter:
    def __init__(self, index: int, subject: Subject) -> None:
        self._index = index
        self._subject = subject
        self._fields = subject.call.fields
        self._first = True
        # Offsets can't come from the deltas' text, which a possible stop string holds back.
        self._measure = subject.detokenizer() if subject.scores else None
        self._offset = 0

    def write(self, text: str, deltas: Sequence[Delta]) -> TextChoice:
        last, subject = deltas[-1], self._subject
        choice = TextChoice(self._index, text, None, last.finish_reason, last.stop_reason)
        echoes = self._first and self._fields.echo
        if self._first:
            choice.prompt_logprobs = subject.prompt_logprobs
            if echoes:
                choice.text, self._offset = subject.text + text, len(subject.text)
        if subject.scores is not None:
            before = subject.places if echoes else ()
            choice.logprobs = subject.scores.for_text([*before, *self._places(deltas)])
        if self._fields.return_token_ids:
            _add_token_ids(choice, deltas, subject.token_ids if self._first else None)
        self._first = False
        return choice

    def _places(self, deltas: Iterable[Delta]) -> Iterable[_Place]:
        assert self._measure is not None
        for delta in deltas:
            if delta.token_id is not None:
                yield delta.token_id, delta.logprobs, self._offset
                self._offset += len(self._measure.add(delta.token_id))


class ChatWriter:
    def __init__(self, index: int, subject: Subject) -> None:
        call = subject.call
        assert isinstance(call.fields, ChatRequest)
        self._index = index
        self._subject = subject
        self._fields = call.fields
        self._markup = markup = call.markup
        self._named = bool(markup and markup.tools and markup.tools.named)
        self._first = True
        self._reasoning = self._tools = None
        if markup and markup.thinking != "no":
            self._reasoning = ReasoningReader(inside=markup.thinking == "inside")
        if markup and (tools := markup.tools):
            self._tools = ToolCallReader(markup.tool_format, tools.schemas, parallel=tools.parallel)

    def write(self, text: str, deltas: Sequence[Delta]) -> ChatChoice:
        last, subject = deltas[-1], self._subject
        choice = ChatChoice(self._index, None, last.finish_reason, last.stop_reason)
        message = Message(text) if self._markup is None else self._split(text, choice)
        if self._first:
            message.role = "assistant"
            if subject.call.echoed:
                message.content = subject.call.echoed + (message.content or "")
        if self._fields.stream:
            choice.delta = message
        else:
            choice.message = message
        if subject.scores is not None:
            choice.logprobs = subject.scores.for_chat(
                (delta.token_id, delta.logprobs)
                for delta in deltas
                if delta.token_id is not None and delta.logprobs
            )
        if self._fields.return_token_ids:
            _add_token_ids(choice, deltas, subject.token_ids if self._first else None)
        self._first = False
        return choice

    def _split(self, text: str, choice: ChatChoice) -> Message:
        message, last, reasoning = Message(None), choice.finish_reason is not None, ""
        if self._reasoning:
            reasoning, text = self._reasoning.feed(text, last=last)
            if reasoning and self._fields.include_reasoning is not False:
                message.reasoning = message.reasoning_content = reasoning
        if self._tools:
            text, parts = self._tools.feed(text, last=last)
            message.tool_calls = [self._tool_call(part) for part in parts] or None
            # As with OpenAI, a call that the request itself named ends in a plain stop.
            chose = self._tools.calls and not self._named
            if chose and choice.finish_reason == "stop" and not isinstance(choice.stop_reason, str):
                choice.finish_reason = "tool_calls"
        if text or not (reasoning or message.tool_calls or self._fields.stream):
            message.content = text
        return message

    def _tool_call(self, part: CallPart) -> ToolCall:
        call = ToolCall(Function(part.arguments, part.name))
        if part.name is not None:
            call.id, call.type = f"call_{uuid.uuid4().hex[:24]}", "function"
        if self._fields.stream:
            call.index = part.index
        return call


def _add_token_ids(
    choice: TextChoice | ChatChoice, deltas: Iterable[Delta], prompt: list[int] | None
) -> None:
    choice.token_ids = [delta.token_id for delta in deltas if delta.token_id is not None]
    choice.prompt_token_ids = prompt
