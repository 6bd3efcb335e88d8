"""A real model with experts, at the defaults, gives transformers' tokens."""

import pytest

from splitserve import LLM, SamplingParams
from testkit.checkpoints import GRANITE_MOE
from testkit.oracle import Oracle
from tests.support.features import Checker, cases, generate

# Its template's own system message holds today's date.
SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
# At each token of these answers, the best logit leads by far more than bfloat16 can change.
QUESTIONS = ["What is the capital of France?", "Count from 1 to 10, with commas between."]


@pytest.mark.heavy
def test_granite_chats_and_gets_every_feature_right_as_in_transformers():
    chats = [[SYSTEM, {"role": "user", "content": question}] for question in QUESTIONS]
    chosen = cases(GRANITE_MOE)
    with LLM(GRANITE_MOE) as llm:
        assert llm.status().dtype == "bfloat16"
        results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=24))
        answers = generate(llm, chosen)
    oracle = Oracle(GRANITE_MOE)  # not the cached one, which would keep 5 GB
    for chat, result in zip(chats, results, strict=True):
        prompt = oracle.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        [output] = result.outputs
        assert result.prompt_token_ids == prompt
        oracle.assert_greedy(prompt, list(output.token_ids), 24)
        assert output.text == oracle.tokenizer.decode(output.token_ids, skip_special_tokens=True)
    assert "Paris" in results[0].outputs[0].text
    Checker(GRANITE_MOE, "bfloat16", lambda _: oracle).assert_all_right(chosen, answers)
