"""A random model writes only what a grammar allows, and a bad grammar harms nothing else."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from splitserve import InvalidRequestError, SamplingParams, StructuredOutputsParams, WorkerError
from splitserve.frontend.structured import compiler
from tests.frontend.test_llm import GREEDY, tokens_generated, wait_until_idle

SCHEMA = {
    "type": "object",
    "properties": {"town": {"type": "string", "maxLength": 6}, "boats": {"enum": [1, 22]}},
    "required": ["town", "boats"],
    "additionalProperties": False,
}


def constrained(sampling=(), **form):
    fields = {"n": 3, "seed": 0, "max_tokens": 100, **dict(sampling)}
    return SamplingParams(structured_outputs=StructuredOutputsParams(**form), **fields)


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"json": SCHEMA}, r'\{"town": ".*", "boats": (1|22)\}'),
        ({"json": json.dumps({"type": "boolean"})}, "true|false"),
        ({"regex": r"[a-c]{3}-[0-9]{2}"}, r"[a-c]{3}-[0-9]{2}"),
        ({"choice": ['say "no"\\', "🐋 ahoy\n"]}, 'say "no"\\\\|🐋 ahoy\n'),
        ({"grammar": 'root ::= "(" ("a" | "b") ")"'}, r"\([ab]\)"),
        ({"grammar": 'start: "x" /[0-9]/'}, "x[0-9]"),
        ({"lark": 'start: <s> "=" flag\nflag: %json {"type": "boolean"}'}, "=(true|false)"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_each_form_shapes_every_choice_and_then_ends_it(llm, form, pattern):
    [result] = llm.generate("The town", constrained({"ignore_eos": True}, **form))
    for output in result.outputs:
        assert re.fullmatch(pattern, output.text, re.DOTALL)
        assert output.finish_reason == "stop"


def test_a_json_object_is_one(llm):
    closer = llm._engine.tokenizer.encode('"}', 100).token_ids[1:]
    params = constrained({"logit_bias": dict.fromkeys(closer, 30)}, json_object=True)
    for output in llm.generate("The town", params)[0].outputs:
        assert isinstance(json.loads(output.text), dict)


def test_a_worker_needs_no_torch_or_tokenizer_library_for_a_grammar(llm):
    llm.generate("The", constrained(regex="[ab]{4}"))
    workers = [psutil.Process(instance.pids[0]) for instance in llm.status().instances]
    mapped = " ".join(each.path for worker in workers for each in worker.memory_maps())
    assert "/llguidance/" in mapped
    assert not re.search("libtorch|/tokenizers/", mapped)


def test_min_tokens_holds_until_the_grammar_allows_only_the_end(llm):
    sampling = {"min_tokens": 50, "n": 1}
    assert llm.generate("The", constrained(sampling, regex="7{1,4}"))[0].outputs[0].text == "7777"


def chain(length):
    links = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(length)}
    return {"$defs": links | {f"a{length}": {"type": "null"}}, "$ref": "#/$defs/a0"}


BAD_GRAMMARS = [
    ({"json": "{"}, "Expecting"),
    ({"json": "[]"}, "must be a JSON object"),
    ({"json": "[" * 100_000}, "recursion|nested"),
    ({"json": {"type": "whale"}}, "whale"),
    ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "satisf"),
    ({"json": {"$ref": "other.json"}}, "other.json"),
    ({"regex": "(a"}, "regex"),
    ({"grammar": "root ::= missing"}, "missing"),
    ({"lark": "start: <absent>"}, "absent"),
    ({"json": chain(7000)}, "too deeply nested"),  # it overflows llguidance's stack
    ({"regex": "((a{1000}){1000}){1000}"}, "takes over 0.3 s"),
]


def test_a_bad_grammar_is_refused_briefly_before_any_work(llm, monkeypatch):
    before = tokens_generated(llm)
    for form, cause in BAD_GRAMMARS:
        # No other refusal may race the clock.
        monkeypatch.setattr(compiler, "MAX_COMPILE_S", 0.3 if "takes over" in cause else 30)
        with pytest.raises(InvalidRequestError, match=cause) as refusal:
            llm.generate(["The", "town"], [GREEDY, constrained(**form)])
        assert refusal.value.param == "structured_outputs"
        assert len(str(refusal.value)) < 400
    assert tokens_generated(llm) == before
    assert (
        llm.generate("The", constrained(choice=["still here"]))[0].outputs[0].text == "still here"
    )


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"regex": "a", "choice": ["a"]},
        {"json_object": "yes"},
        {"json": 7},
        {"json": {"const": float("nan")}},
        {"choice": []},
        {"choice": "ab"},
        {"choice": [1]},
        {"regex": "\ud800"},
        {"regex": "a" * 300_000},
    ],
    ids=lambda form: ascii(form)[:40],
)
def test_a_malformed_request_for_a_shape_is_refused(form):
    with pytest.raises(InvalidRequestError, match=r"^structured_outputs: .{1,100}$"):
        StructuredOutputsParams(**form)


def test_a_grammar_that_fails_midway_fails_its_request_alone(llm):
    """After its first tokens, this one has more ways to go on than llguidance will follow."""
    rules = "".join(f'r{i}: "{i}" r{i} | "{i}!"\n' for i in range(2500))
    ways = " | ".join(f"r{i}" for i in range(2500))
    params = constrained({"n": 1}, lark=f'start: /[a-z]/ "\\n" /[0-9]{{30}}/ "-" ({ways})\n{rules}')
    with ThreadPoolExecutor() as pool:
        llm._engine._compile(params)
        bystander = pool.submit(
            llm.generate, "The", SamplingParams(max_tokens=300, ignore_eos=True)
        )
        with pytest.raises(WorkerError, match="the grammar failed: "):
            llm.generate("The", params)
        assert len(bystander.result()[0].outputs[0].token_ids) == 300
    wait_until_idle(llm)
    assert [instance.restarts for instance in llm.status().instances] == [0, 0]
