"""`serve` with no flags scores a prompt rightly, on real weights in bfloat16."""

import numpy as np
import pytest

from testkit.checkpoints import PROSE, SMOLLM
from testkit.oracle import oracle
from testkit.server import Server


@pytest.fixture(scope="module")
def default_server():
    with Server(SMOLLM) as server:
        assert server.status()["dtype"] == "bfloat16"
        yield server


def complete(server, prompt, **fields):
    body = {"model": server.model, "prompt": prompt, "logprobs": 0, "return_token_ids": True}
    reply = server.http.post("/v1/completions", json=body | fields).raise_for_status()
    return reply.json()["choices"][0]


def scores(server, prompt):
    """Of every token but the first, which nothing predicts."""
    first, *rest = complete(server, prompt, echo=True, max_tokens=0)["logprobs"]["token_logprobs"]
    assert first is None
    return rest


@pytest.mark.parametrize(
    "text", ["The capital of France is Paris.", PROSE[:300]], ids=["short", "long"]
)
def test_prompt_scores_are_transformers_and_the_same_every_time(default_server, text):
    token_ids = oracle(SMOLLM).tokenizer.encode(text)
    logits = oracle(SMOLLM).logits(token_ids)[:-1].astype(np.float64)
    expected = logits[range(len(logits)), token_ids[1:]] - np.logaddexp.reduce(logits, axis=1)
    first, *others = (scores(default_server, text) for _ in range(5))
    assert first == pytest.approx(expected, abs=oracle(SMOLLM).tolerance("bfloat16"))
    assert others == [first] * 4


def test_tokens_score_as_a_prompt_what_they_scored_when_generated(default_server):
    made = complete(
        default_server, "The capital of France is", max_tokens=40, min_tokens=40, seed=1
    )
    again = scores(default_server, made["prompt_token_ids"] + made["token_ids"])
    assert again[-40:] == made["logprobs"]["token_logprobs"]
