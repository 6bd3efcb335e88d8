"""Published checkpoints give transformers' tokens in float32, split and colocated."""

import pytest

from testkit.checkpoints import GPT2, PROSE, SMOLLM
from testkit.oracle import oracle
from tests.support.engine import Engine

TEXTS = ["The capital of France is", "def fibonacci(n):", PROSE[:700]]


@pytest.mark.parametrize("transport", ["shm", "tcp", "none"])
@pytest.mark.parametrize("model", [SMOLLM, GPT2])
def test_greedy_tokens_equal_transformers(model, transport):
    options = {"mode": "colocated"} if transport == "none" else {"transport": transport}
    prompts = [oracle(model).tokenizer.encode(text) for text in TEXTS]
    with Engine(model, dtype="float32", max_num_batched_tokens=64, **options) as engine:
        outputs = engine.generate(prompts, 24)
        status = engine.clean_status()
    assert outputs == [oracle(model).greedy(prompt, 24) for prompt in prompts]
    assert status.handoffs.transport == transport
    assert all(each.backend.startswith("native") for each in status.instances)
    if transport != "none":
        prefill, decode = status.instances
        assert (status.handoffs.completed, status.handoffs.failed) == (3, 0)
        assert prefill.prompt_tokens_computed == sum(map(len, prompts))
        assert (decode.prompt_tokens_computed, decode.tokens_generated) == (0, 3 * 23)


@pytest.mark.heavy
def test_bfloat16_samples_do_not_depend_on_mode_chunk_size_neighbours_or_cache():

    prompts = [oracle(SMOLLM).tokenizer.encode(text) for text in TEXTS]
    sampling = {"temperature": 1.5, "seed": 3}
    with Engine(SMOLLM, mode="colocated", enable_prefix_caching=False) as engine:
        alone = [engine.generate([prompt], 32, **sampling)[0] for prompt in prompts]
    with Engine(SMOLLM, max_num_batched_tokens=23) as engine:
        assert engine.status().dtype == "bfloat16"
        for _ in ("cold", "cached"):
            assert engine.generate(prompts, 32, **sampling) == alone
