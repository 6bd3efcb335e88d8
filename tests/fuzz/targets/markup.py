"""What a model writes: tool calls and reasoning. Any text is valid, however it is cut up."""

from splitserve.frontend.parsers.reasoning import ReasoningParser
from splitserve.frontend.parsers.tool_calls import ToolCallParser
from tests.fuzz.harness import Target
from tests.fuzz.mutation import mutate_text

REPLIES = [
    b'So: <tool_call>\n{"name": "f", "arguments": {"a": [1, "}\\""]}}\n</tool_call> done',
    b'<tool_call>{"arguments": "{\\"a\\": 1}", "name": "g"}</tool_call><tool_call>{"name": "f"}',
    b'<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": {}}}; {"name": "x"}',
    b'{"parameters": {"a": 1}, "name": "f"}, and more',
]
THOUGHTS = [b" <think>\nWell, a < b.\n</think>\n\nYes </think>", b"No <think> here"]


def _fed(reader, text, size):
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    return [reader.feed(piece, last=False) for piece in pieces] + [reader.feed("", last=True)]


def _calls(form, text, size):
    shown, calls = "", []
    for piece, parts in _fed(ToolCallParser(form, {"f"}, parallel=True), text, size):
        shown += piece
        for part in parts:
            if part.name is not None:
                calls.append([part.name, ""])
            assert part.index == len(calls) - 1
            calls[-1][1] += part.arguments
    return shown, calls


def read_tool_calls(data, _):
    text = data.decode(errors="replace")
    for form in ("hermes", "llama3_json"):
        shown, calls = _calls(form, text, 3)
        assert (shown, calls) == _calls(form, text, 1 << 20)
        assert calls or shown == text
        "".join(name + arguments for name, arguments in calls).encode()


def read_reasoning(data, _):
    text = data.decode(errors="replace")
    for inside in (False, True):
        cut, whole = (
            list(map("".join, zip(*_fed(ReasoningParser(inside=inside), text, size), strict=True)))
            for size in (3, 1 << 20)
        )
        assert cut == whole
        assert inside or text.lstrip().startswith("<think>") or whole == ["", text]


TARGETS = {
    "tool-calls": Target(lambda: REPLIES, mutate_text, read_tool_calls, (), 200),
    "reasoning": Target(lambda: THOUGHTS, mutate_text, read_reasoning, (), 200),
}
