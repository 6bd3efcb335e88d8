"""What a reply says, in one form whether or not it was streamed, and how two differ."""

import json
from dataclasses import dataclass, field
from typing import Any

LOGPROB_TOLERANCE = 2e-3


@dataclass
class AnswerChoice:
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str | None = None


@dataclass
class Answer:
    choices: dict[int, AnswerChoice] = field(default_factory=dict)
    prompt_ids: list[int] = field(default_factory=list)
    usage: tuple[int, int] | None = None
    error: str | None = None
    _partial_line: bytes = b""

    @property
    def tokens(self) -> int:
        return sum(len(choice.token_ids) for choice in self.choices.values())

    def feed(self, piece: bytes) -> None:
        """Takes the next bytes of a stream."""
        *lines, self._partial_line = (self._partial_line + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                self.add(json.loads(line.removeprefix(b"data: ")))

    def add(self, reply: dict[str, Any]) -> None:
        """Takes a whole reply, or one event."""
        if error := reply.get("error"):
            self.error = error["message"]
            return
        if usage := reply.get("usage"):
            self.usage = usage["prompt_tokens"], usage["completion_tokens"]
        for part in reply["choices"]:
            choice = self.choices.setdefault(part["index"], AnswerChoice())
            message = part.get("message") or part.get("delta") or {}
            scores = part.get("logprobs") or {}
            choice.token_ids += part.get("token_ids") or ()
            choice.text += part.get("text") or message.get("content") or ""
            choice.logprobs += scores.get("token_logprobs") or ()
            choice.logprobs += [each["logprob"] for each in scores.get("content") or ()]
            choice.finish_reason = part["finish_reason"]
            self.prompt_ids = part.get("prompt_token_ids") or self.prompt_ids
        self.prompt_ids = reply.get("prompt_token_ids") or self.prompt_ids


def difference(got: Answer, right: Answer, *, is_whole: bool = True) -> str | None:
    """If the client disconnected early, `got` need only be a prefix of `right`."""
    if got.choices.keys() - right.choices.keys():
        return f"it has the choices {sorted(got.choices)}"
    for index, wanted in right.choices.items():
        choice = got.choices.get(index, AnswerChoice())
        for name in ("token_ids", "text"):
            mine, theirs = getattr(choice, name), getattr(wanted, name)
            if mine != (theirs if is_whole else theirs[: len(mine)]):
                return f"choice {index} has the {name} {mine!r}, not {theirs!r}"
        gaps = (abs(a - b) for a, b in zip(choice.logprobs, wanted.logprobs, strict=False))
        lacks_scores = is_whole and len(choice.logprobs) != len(wanted.logprobs)
        if lacks_scores or not all(gap <= LOGPROB_TOLERANCE for gap in gaps):
            return f"choice {index} has the logprobs {choice.logprobs}, not {wanted.logprobs}"
        if choice.finish_reason != wanted.finish_reason and (is_whole or choice.finish_reason):
            return f"choice {index} ended by {choice.finish_reason}, not {wanted.finish_reason}"
    if is_whole and got.usage != right.usage:
        return f"its usage is {got.usage}, not {right.usage}"
    return None
