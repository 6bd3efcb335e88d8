"""Any tensor and pipeline layout for each role gives transformers' tokens."""

import pytest

from splitserve.errors import ConfigError
from testkit.checkpoints import SMOLLM, random_prompt
from testkit.oracle import oracle
from tests.support.engine import Engine

PROMPTS = [random_prompt(1 + 5 * n, "layout") for n in range(32)]


def layouts(pairing):
    """`2x2 1x1x3` is prefill TP 2 x PP 2, and decode TP 1 x PP 1 x DP 3."""
    return {
        f"{role}_{kind}": int(size)
        for role, layout in zip(("prefill", "decode"), pairing.split(), strict=True)
        for kind, size in zip(("tp", "pp", "dp"), layout.split("x"), strict=False)
    }


def check_alone_and_crowded(engine, prompts, count):
    right = [oracle(engine.model).greedy(prompt, count) for prompt in prompts]
    assert engine.generate(prompts[-1:], count) == right[-1:]
    assert engine.generate(prompts, count) == right
    status = engine.clean_status()
    if status.mode == "split":
        assert (status.handoffs.completed, status.handoffs.failed) == (len(prompts) + 1, 0)
        assert status.instances[-1].prompt_tokens_computed == 0


# The model has 9 query heads, 3 KV heads and 6 layers: most of these split unevenly or replicate.
@pytest.mark.parametrize(
    ("pairing", "transport"),
    [
        ("2x2 1x1", "shm"),
        ("1x1 2x1", "shm"),
        ("2x1 1x1", "tcp"),
        ("4x1 2x1", "shm"),
        ("1x2 1x3", "shm"),
        ("3x1 2x2", "tcp"),
        ("1x4 5x1", "tcp"),
        pytest.param("9x1 1x1", "shm", marks=pytest.mark.heavy),
        ("1x1 1x6", "shm"),
        pytest.param("2x3 3x2", "shm", marks=pytest.mark.heavy),
    ],
)
def test_a_hand_off_between_unlike_layouts_is_exact(tiny_llama, pairing, transport):
    options = layouts(pairing)
    with Engine(tiny_llama, transport=transport, max_num_batched_tokens=48, **options) as engine:
        check_alone_and_crowded(engine, PROMPTS, 12)
        ranks = [len(each.pids) for each in engine.status().instances]
    assert ranks == [options[f"{r}_tp"] * options[f"{r}_pp"] for r in ("prefill", "decode")]


@pytest.mark.heavy
def test_biases_learned_positions_and_a_tied_head_shard_too(tiny_gpt2):
    with Engine(tiny_gpt2, **layouts("4x1 2x2")) as engine:
        check_alone_and_crowded(engine, PROMPTS[::4], 12)


@pytest.mark.heavy
def test_the_reference_back_end_shards_too(tiny_llama):
    with Engine(tiny_llama, backend="reference", **layouts("2x1 1x2")) as engine:
        check_alone_and_crowded(engine, PROMPTS[::8], 12)
        assert {each.backend for each in engine.status().instances} == {"reference"}


def test_a_sharded_instance_swaps_and_recomputes(tiny_llama):
    options = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "swap_space": 0.0003}
    with Engine(tiny_llama, mode="colocated", kv_cache_tokens=256, **options) as engine:
        check_alone_and_crowded(engine, PROMPTS[4:10], 80)
        assert engine.instance("both").preemptions > 0


@pytest.mark.heavy
def test_a_real_model_splits_its_nine_heads_unevenly():
    texts = ["The capital of France is", "Once upon a time, there was a"]
    with Engine(SMOLLM, dtype="float32", **layouts("2x2 1x1")) as engine:
        check_alone_and_crowded(engine, [oracle(SMOLLM).tokenizer.encode(t) for t in texts], 12)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"prefill_tp": 10}, "needs 10 attention heads, and the model has 9"),
        ({"decode_pp": 7}, "needs 7 layers, and the model has 6"),
        ({"enable_expert_parallel": True}, "no experts; leave out --enable-expert-parallel"),
        ({"mode": "colocated", "decode_tp": 2}, "--decode-tp needs --mode split"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_before_any_process_starts(
    tiny_llama, options, complaint
):
    with pytest.raises(ConfigError, match=complaint):
        Engine(tiny_llama, **options)
