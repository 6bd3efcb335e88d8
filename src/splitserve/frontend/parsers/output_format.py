"""How a chat model marks up its reply, and what that means for one request.

A reply is reasoning, if the model reasons, and then text or tool calls. The same markup is read by
`reasoning` and `tool_calls`, and enforced by the grammars made here.
"""

import dataclasses
import json
from dataclasses import dataclass

from splitserve.config.engine import EngineConfig
from splitserve.errors import InvalidRequestError
from splitserve.frontend.parsers import reasoning, tool_calls
from splitserve.frontend.parsers.reasoning import Thinking
from splitserve.frontend.parsers.tool_calls import ToolFormat
from splitserve.frontend.parsers.tool_choice import Schema, ToolUse
from splitserve.frontend.structured.check_process import JSON_STYLE
from splitserve.frontend.structured.params import StructuredOutputsParams
from splitserve.frontend.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Markup:
    """What to look for in one request's replies."""

    thinking: Thinking
    tools: ToolUse | None
    tool_format: ToolFormat


class OutputFormat:
    def __init__(self, config: EngineConfig, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        template, tags = tokenizer.chat_template, config.reasoning_parser
        self.reasons = reasoning.CLOSE in template if tags == "auto" else tags != "none"
        self.tool_format = _tool_format(config, template)

    def markup(self, prompt: str, tools: ToolUse | None, *, continues: bool) -> Markup | None:
        """None if the reply is plain text. It `continues` if the prompt ends inside a message."""
        if tools and not tools.required and self.tool_format is None:
            raise InvalidRequestError(
                "this model's chat template has no format for tool calls that is known here; "
                "require a call with tool_choice, or start the server with --tool-call-parser",
                "tools",
            )
        thinking = reasoning.thinking_after(prompt) if self.reasons else "no"
        if continues and thinking == "may":
            thinking = "no"
        if tools is None and thinking == "no":
            return None
        # Any model can be held to bare JSON.
        return Markup(thinking=thinking, tools=tools, tool_format=self.tool_format or "llama3_json")

    def hides_tags(self, markup: Markup) -> bool:
        """Whether skipping special tokens would take the markup with it."""
        tags = [reasoning.CLOSE] if markup.thinking != "no" else []
        if markup.tools and markup.tool_format == "hermes":
            tags.append(tool_calls.OPEN)
        return not self.tokenizer.special_tokens.isdisjoint(tags)

    def constraint(
        self, markup: Markup, answer: StructuredOutputsParams | None
    ) -> StructuredOutputsParams | None:
        """What the whole reply must match, given what its `answer` must."""
        tools = markup.tools
        if tools and tools.required:
            calls = self._calls(tools, markup.tool_format)
            return StructuredOutputsParams(lark=self._after_reasoning(markup.thinking, calls))
        if answer is None:
            return None
        # Llama's calls and a JSON answer begin alike, so there only the answer's constraint
        # applies.
        may_call = tools and markup.tool_format == "hermes"
        body = f"({self._calls(tools, 'hermes')} | @answer)" if tools and may_call else "@answer"
        return dataclasses.replace(answer, frame=self._after_reasoning(markup.thinking, body))

    def _calls(self, tools: ToolUse, form: ToolFormat) -> str:
        key = "arguments" if form == "hermes" else "parameters"
        options = " | ".join(
            _literal(f'{{"name": "{name}", "{key}": ') + " " + _json(schema)
            for name, schema in tools.schemas.items()
        )
        call = f'({options}) "}}"'
        if form != "hermes":  # Llama's template takes one call a turn
            return call
        call = rf'{self._tag(tool_calls.OPEN)} "\n" {call} "\n" {self._tag(tool_calls.CLOSE)}'
        return rf'({call} "\n"?)+' if tools.parallel else call

    def _after_reasoning(self, thinking: Thinking, body: str) -> str:
        if thinking == "no":
            return f"start: {body}"
        close = _literal(reasoning.CLOSE)
        if reasoning.CLOSE in self.tokenizer.added_tokens:
            rules = f"thought: TEXT {self._tag(reasoning.CLOSE)}\nTEXT: ANY & ~(ANY {close} ANY)"
        else:
            rules = f"thought[lazy]: ANY {close}"
        thought = r'thought "\n\n"'
        if thinking == "may":
            thought = f"({self._tag(reasoning.OPEN)} {thought})?"
        return f"start: {thought} {body}\n{rules}\nANY: /(?s:.*)/"

    def _tag(self, text: str) -> str:
        """The model's own token for it, if there is one: that is how it learned to write it."""
        token_id = self.tokenizer.added_tokens.get(text)
        return _literal(text) if token_id is None else f"<[{token_id}]>"


def _tool_format(config: EngineConfig, template: str) -> ToolFormat | None:
    if config.tool_call_parser != "auto":
        return None if config.tool_call_parser == "none" else config.tool_call_parser
    if tool_calls.OPEN in template:
        writes_xml = "<function=" in template or "<arg_key>" in template
        return None if writes_xml else "hermes"
    is_llama = "<|start_header_id|>" in template and '"parameters"' in template
    return "llama3_json" if is_llama else None


def _json(schema: Schema) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": JSON_STYLE}, ensure_ascii=False)


def _literal(text: str) -> str:
    return json.dumps(text)
