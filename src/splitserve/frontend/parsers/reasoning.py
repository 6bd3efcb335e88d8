"""Splitting Qwen3's `<think>reasoning</think>` from the answer that follows it."""

from typing import Literal

from splitserve.frontend.parsers.incremental import IncrementalParser, ParseSteps

OPEN, CLOSE = "<think>", "</think>"

# Where a reply begins: it may open its reasoning, is already inside it, or has none.
Thinking = Literal["may", "inside", "no"]


def thinking_after(prompt: str) -> Thinking:
    """Templates open the reasoning for the model, or close it at once to turn it off."""
    end = prompt[-64:].rstrip()
    if end.endswith(OPEN):
        return "inside"
    return "no" if end.endswith(CLOSE) else "may"


class ReasoningParser(IncrementalParser):
    def __init__(self, *, inside: bool) -> None:
        super().__init__()
        self._inside = inside
        self._reasoning: list[str] = []
        self._answer: list[str] = []

    def feed(self, text: str, *, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that became certain."""
        self._push(text, last=last)
        parts = "".join(self._reasoning), "".join(self._answer)
        self._reasoning.clear()
        self._answer.clear()
        return parts

    def _read(self) -> ParseSteps[None]:
        spaces = yield from self._spaces()
        seen = "" if self._inside else (yield from self._match(OPEN))
        if self._inside or seen == OPEN:
            yield from self._spaces()
            yield from self._until(CLOSE, self._reasoning.append)
            yield from self._spaces()
        else:
            self._answer.append(spaces + seen)
        yield from self._rest(self._answer.append)
