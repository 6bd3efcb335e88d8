"""The requests of a soak, each with its right answer.

An undisturbed server answers each alone, and transformers then checks all that it can of that.
"""

import json
import random
import re
from dataclasses import dataclass
from typing import Any

import jsonschema
import numpy as np

from benchmarks.soak.answers import LOGPROB_TOLERANCE, Answer, AnswerChoice
from testkit.checkpoints import PROSE, VOCAB_SIZE
from testkit.oracle import Oracle, oracle
from testkit.server import Server

MAX_LENGTH = 1024

_SCHEMA = {
    "type": "object",
    "properties": {
        "town": {"enum": ["Zürich", "Oslo", 'a "}" b']},
        "boats": {
            "type": "array",
            "items": {"type": "integer", "minimum": 0, "maximum": 99},
            "minItems": 2,
            "maxItems": 6,
        },
    },
    "required": ["town", "boats"],
    "additionalProperties": False,
}
_SHARED_CHARS = 500
_WORDS = PROSE.split()

Body = dict[str, Any]


@dataclass(frozen=True)
class SoakCase:
    body: Body
    answer: Answer

    @property
    def path(self) -> str:
        return _path(self.body)


def make_cases(model: str, server: Server, count: int, seed: int) -> list[SoakCase]:
    def answered(body: Body) -> Answer:
        answer = Answer()
        answer.add(server.http.post(_path(body), json=body, timeout=600).raise_for_status().json())
        return answer

    rng, cases = random.Random(seed), []
    for number in range(count):
        body = _prompt(number, rng) | _fields(number, rng) | {"return_token_ids": True}
        if number % 3 == 0:
            body |= {"logprobs": True, "top_logprobs": 2} if "messages" in body else {"logprobs": 2}
        answer = answered(body)
        if number % 7 in (1, 2) and (stop := _late_stop(answer.choices[0].text)):
            body["stop"] = [stop, "never written"]
            answer = answered(body)
        cases.append(SoakCase(body, answer))
        if fault := oracle_mismatch(cases[-1], oracle(model)):
            raise AssertionError(f"the undisturbed server is wrong: {fault}, for {body}")
    return cases


def oracle_mismatch(case: SoakCase, reference: Oracle) -> str | None:
    if case.answer.prompt_ids != _prompt_ids(case.body, reference):
        return "its prompt has other tokens"
    for choice in case.answer.choices.values():
        fault = _logprob_mismatch(case, choice, reference) or _text_mismatch(
            case.body, choice, reference
        )
        if fault:
            return fault
    return None


def _path(body: Body) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def _prompt(number: int, rng: random.Random) -> Body:
    """Prompts and fields cycle with coprime periods, so that every pair occurs."""
    words = " ".join(rng.choices(_WORDS, k=rng.randint(1, 30)))
    system = {"role": "system", "content": PROSE[:_SHARED_CHARS]}
    user = {"role": "user", "content": words}
    prompts = [
        {"prompt": words},
        {"messages": [system, user]},
        {"prompt": rng.choices(range(2, VOCAB_SIZE), k=rng.randint(400, 800))},
        {"messages": [user]},
        {"prompt": PROSE[:_SHARED_CHARS] + words},
    ]
    return prompts[number % len(prompts)]


def _fields(number: int, rng: random.Random) -> Body:
    greedy = {"temperature": 0, "max_tokens": rng.choice((1, 2, 17, 40, 90))}
    sampled = {"temperature": 0.9, "seed": number, "max_tokens": rng.randint(10, 60)}
    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.4, "top_k": 40}
    fields = [
        greedy,
        greedy | {"max_tokens": 60},
        sampled | {"n": 2, "top_p": 0.9},
        sampled | {"guided_json": _SCHEMA, "max_tokens": 100},
        # Together these outgrow the pool.
        sampled | {"n": 6, "max_tokens": 200, "ignore_eos": True},
        sampled | penalties | {"priority": rng.randint(-1, 1)},
        greedy | {"max_tokens": 200, "ignore_eos": True},
    ]
    return fields[number % len(fields)]


def _late_stop(text: str) -> str | None:
    found = re.findall(r"[ -~]{4}", text)
    return found[len(found) // 2] if found else None


def _prompt_ids(body: Body, reference: Oracle) -> list[int]:
    if "messages" in body:
        options = {"add_generation_prompt": True, "return_dict": False}
        return reference.tokenizer.apply_chat_template(body["messages"], **options)
    prompt = body["prompt"]
    return reference.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt


def _logprob_mismatch(case: SoakCase, choice: AnswerChoice, reference: Oracle) -> str | None:
    prompt, tokens = case.answer.prompt_ids, choice.token_ids
    logits = reference.logits(prompt + tokens[:-1])[len(prompt) - 1 :]
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    chosen = logprobs[np.arange(len(tokens)), tokens]
    if case.body["temperature"] == 0 and (logprobs.max(1) - chosen).max() > LOGPROB_TOLERANCE:
        return "a greedy token is not the likeliest"
    if "logprobs" in case.body and not np.allclose(choice.logprobs, chosen, 0, LOGPROB_TOLERANCE):
        return "a token has another logprob"
    return None


def _text_mismatch(body: Body, choice: AnswerChoice, reference: Oracle) -> str | None:
    text = reference.tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    for stop in body.get("stop", ()):
        text = text.partition(stop)[0]
    if choice.text != text:
        return f"its text is {choice.text!r}, not {text!r}"
    if schema := body.get("guided_json"):
        try:
            jsonschema.validate(json.loads(text), schema)
        except (ValueError, jsonschema.ValidationError):
            return f"{text!r} does not fit the schema"
    return None
