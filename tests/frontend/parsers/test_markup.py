"""Reading tool calls and reasoning, and enforcing them, with no server."""

import json
import os
import random
from pathlib import Path

import pytest

from splitserve.config.engine import EngineConfig
from splitserve.errors import ConfigError
from splitserve.frontend.parsers.output_format import OutputFormat
from splitserve.frontend.parsers.reasoning import ReasoningParser
from splitserve.frontend.parsers.tool_calls import ToolCallParser
from splitserve.frontend.parsers.tool_choice import read_tool_use
from splitserve.frontend.tokenization.loading import load_tokenizer
from splitserve.frontend.tokenization.prompts import ChatOptions, read_messages
from tests.support.chat import HERMES_TEMPLATE, LLAMA_TEMPLATE, TOOLS, make_chat_model

F = '{"name": "f", "arguments": {"a": "}\\"</tool_call>", "b": [{}]}}'
F_CALL = ("f", '{"a": "}\\"</tool_call>", "b": [{}]}')
G = '{"name": "g", "parameters": {}}'


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("chat-model"))


def read(pieces, form="hermes", thinking="may", names=("f", "g"), parallel=True):
    """Reasoning, text and calls, joined as a client joins them."""
    thoughts, tools = (
        ReasoningParser(inside=thinking == "inside"),
        ToolCallParser(form, names, parallel=parallel),
    )
    reasoning, text, calls = "", "", []
    for number, piece in enumerate(pieces, 1):
        last = number == len(pieces)
        thought, answer = ("", piece) if thinking == "no" else thoughts.feed(piece, last=last)
        shown, parts = tools.feed(answer, last=last)
        reasoning, text = reasoning + thought, text + shown
        for part in parts:
            if part.name is not None:
                assert part.index == len(calls)
                calls.append((part.name, ""))
            name, arguments = calls[part.index]
            calls[part.index] = (name, arguments + part.arguments)
    return reasoning, text, calls


@pytest.mark.parametrize(
    ("form", "reply", "text", "calls"),
    [
        ("hermes", f"So.\n<tool_call>\n{F}\n</tool_call>", "So.", [F_CALL]),
        ("hermes", f"<tool_call>{F}</tool_call>\n<tool_call>{G}", "", [F_CALL, ("g", "{}")]),
        ("hermes", f"<tool_call>{G}</tool_call> Done.", "Done.", [("g", "{}")]),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "f"}', "", [("f", '{"a": 1}')]),
        ("hermes", '<tool_call>{"name": "h"}</tool_call>', "", [("h", "{}")]),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{}"}</tool_call>', "", [("f", "{}")]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {}\n</tool_call>', "", [("f", "{}")]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a', "", [("f", '{"a')]),
        ("llama3_json", f" {G}; {F}", "", [("g", "{}"), F_CALL]),
        ("llama3_json", f"<|python_tag|>{G}", "", [("g", "{}")]),
        ("llama3_json", '{"type": "function", ' + G[1:], "", [("g", "{}")]),
    ],
)
def test_calls_are_found(form, reply, text, calls):
    assert read([reply], form) == read(reply, form) == ("", text, calls)


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        ("hermes", " a < b, <tool> and <<tool_cal \n"),
        ("hermes", "Write <tool_call> first, then </tool_call>."),
        ("hermes", '<tool_call>\n{"name": 5}\n</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "argu'),
        ("hermes", "<thin ice, and <think> later"),
        ("llama3_json", '{"name": "f", "age": 3}'),
        ("llama3_json", '{"name": "stranger", "parameters": {}}'),
        ("llama3_json", f"For example: {G}"),
        ("llama3_json", " <|python"),
    ],
)
def test_what_only_looks_like_markup_stays_text(form, reply):
    assert read([reply], form) == read(reply, form) == ("", reply, [])


def test_reasoning_is_split_from_the_answer():
    assert read("\n<think>\na <b\n\n</think>\n\nc </think>") == ("a <b", "c </think>", [])
    assert read("a</think>b", thinking="inside") == ("a", "b", [])
    assert read("<think>cut off </thi") == ("cut off </thi", "", [])
    assert read(f"<think><tool_call>{G}</think>a") == (f"<tool_call>{G}", "a", [])


def test_arguments_are_given_as_they_are_written_and_extra_calls_can_be_dropped():
    parser = ToolCallParser("hermes", ["f"], parallel=True)
    [part] = parser.feed('<tool_call>{"name": "f", "arguments": {"a": "lo', last=False)[1]
    assert (part.name, part.arguments) == ("f", '{"a": "lo')
    assert read(f"{G}{F}", "llama3_json", parallel=False) == ("", "", [("g", "{}")])


@pytest.mark.parametrize("form", ["hermes", "llama3_json"])
def test_the_joined_stream_is_the_whole_reply_however_it_is_cut(form):
    words = [F, G, F[:20], F[:29], "<tool_call>", "<tool_call>\n" + F, "</tool_call>", "<think>"]
    words += ["</think>", "<|python_tag|>", "<t", "</", *'{}[]"\\;<', " ", "\n", "text", "🫠"]
    draw, with_calls = random.Random(7), 0
    for _ in range(1500):
        reply = "".join(draw.choices(words, k=draw.randrange(9)))
        cuts = sorted(draw.choices(range(len(reply) + 1), k=draw.randrange(12)))
        pieces = [reply[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        thinking = draw.choice(["may", "may", "inside", "no"])
        whole = read([reply], form, thinking)
        assert read(pieces, form, thinking) == whole, pieces
        with_calls += bool(whole[2])
        if not whole[2] and thinking == "no":
            assert whole[1] == reply
    assert with_calls > 50


def real_template(name):
    if not (data := os.environ.get("SPLITSERVE_TEST_DATA")):
        pytest.skip("SPLITSERVE_TEST_DATA names no folder with templates/")
    return str(Path(data, "templates", f"{name}.jinja"))


def output_format_of(model, **options):
    config = EngineConfig(model, **options)
    return OutputFormat(config, load_tokenizer(config, model, hide_torch=False))


@pytest.mark.parametrize("has_tags", [True, False], ids=["tags as tokens", "tags as text"])
@pytest.mark.parametrize(
    ("template", "form", "reasons", "end"),
    [
        pytest.param(HERMES_TEMPLATE, "hermes", True, "</s>", id="small hermes"),
        pytest.param(LLAMA_TEMPLATE, "llama3_json", False, "</s>", id="small llama"),
        ("qwen2_5", "hermes", False, "<|im_end|>\n"),
        ("qwen3", "hermes", True, "<|im_end|>\n"),
        ("llama3_1", "llama3_json", False, "<|eot_id|>"),
    ],
)
def test_a_call_as_its_template_prints_it_is_read_back_and_fits_the_grammar(
    chat_model, tiny_llama, has_tags, template, form, reasons, end
):
    import llguidance

    model = chat_model if has_tags else tiny_llama
    output_format = output_format_of(
        model, chat_template=template if "{" in template else real_template(template)
    )
    assert (output_format.tool_format, output_format.reasons) == (form, reasons)
    calls = [("weather", '{"city": "Zürich", "days": 2}'), ("clock", "{}")][
        : 1 + (form == "hermes")
    ]
    asked = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Rain?"}]
    answer = {"role": "assistant", "content": None, "reasoning": "Hm."}
    answer["tool_calls"] = [{"function": {"name": n, "arguments": a}} for n, a in calls]

    def render(messages, **options):
        options = ChatOptions(tools=TOOLS, **options)
        return output_format.tokenizer.encode_chat(read_messages(messages), 9999, options).text

    prompt, both = render(asked), render([*asked, answer], add_generation_prompt=False)
    assert all(word in prompt for word in ("Be brief.", "weather"))
    assert both.startswith(prompt)
    reply = both.removeprefix(prompt).removesuffix(end)
    tools = read_tool_use(TOOLS, "required", parallel=True)
    markup = output_format.markup(prompt, tools, continues=False)
    assert read(reply, form, markup.thinking, tools.schemas) == ("Hm." * reasons, "", calls)
    if reasons:
        prompt = render(asked, chat_template_kwargs={"enable_thinking": False})
        assert output_format.markup(prompt, None, continues=False) is None

    def fits(text):
        tokenizer_info = llguidance.LLTokenizer(
            Path(model, "tokenizer.json").read_text(), eos_token=1
        )
        matcher = llguidance.LLMatcher(
            tokenizer_info, output_format.constraint(markup, None).lark, log_level=0
        )
        ids = output_format.tokenizer.encode(text, 9999, add_special_tokens=False).token_ids
        return matcher.consume_tokens(ids) and matcher.is_accepting()

    assert fits(reply)
    assert not any(map(fits, ["No.", reply.replace("2", "4"), reply.replace("weather", "other")]))


def test_flags_override_what_the_template_suggests(chat_model):
    output_format = output_format_of(
        chat_model, tool_call_parser="llama3_json", reasoning_parser="none"
    )
    assert (output_format.tool_format, output_format.reasons) == ("llama3_json", False)
    assert output_format_of(chat_model, tool_call_parser="none").tool_format is None
    xml = "{{ '<tool_call><function=f>' }}"
    assert output_format_of(chat_model, chat_template=xml).tool_format is None


def test_a_template_file_is_read_as_saved_or_refused_with_its_line(tiny_llama, tmp_path):
    path = tmp_path / "chat.jinja"
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes("é\r\n{{ messages[0] | tojson }}".encode(encoding))
        tokenizer = output_format_of(tiny_llama, chat_template=path).tokenizer
        message = {"role": "user", "content": "a"}
        assert tokenizer.encode_chat([message], 99).text == "é\n" + json.dumps(message)
    path.write_text("{{ 1 }}\n{% for %}")
    with pytest.raises(ConfigError, match="--chat-template, line 2"):
        output_format_of(tiny_llama, chat_template=path)
    with pytest.raises(ConfigError, match=r"can't read absent\.jinja"):
        output_format_of(tiny_llama, chat_template="absent.jinja")
