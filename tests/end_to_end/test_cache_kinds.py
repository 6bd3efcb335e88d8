"""Latent, recurrent and shared caches give transformers' tokens in any layout, whatever happens."""

import functools

import psutil
import pytest

from splitserve import LLM, SamplingParams
from splitserve.core.router import cache_hits
from splitserve.errors import ConfigError
from testkit.checkpoints import make_model, random_prompt
from testkit.oracle import oracle
from tests.end_to_end.test_layouts import layouts
from tests.frontend.test_llm import wait_until_idle
from tests.models.cases import MODELS
from tests.support.engine import Engine
from tests.support.features import Checker, answers, cases, generate
from tests.support.migration import migrating_all_the_time

EP = {"enable_expert_parallel": True}
_HEAVY = pytest.mark.heavy


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def save(name):
        model_type, keys = MODELS[name]
        return make_model(tmp_path_factory.mktemp(name), model_type, **keys)

    return save


@pytest.mark.parametrize(
    ("name", "pairing", "options"),
    [
        ("qwen3.5", "1x2 3x1", {"swap_space": 0.01}),
        pytest.param("qwen3.5-moe", "2x1 1x2x2", {"transport": "tcp", **EP}, marks=_HEAVY),
        pytest.param("deepseek", "3x1 2x1x2", {"swap_space": 0.01, **EP}, marks=_HEAVY),
        pytest.param("gemma3", "1x3 2x1", {}, marks=_HEAVY),
        pytest.param("gemma4-shared-kv", "2x1 1x3", {"swap_space": 0.01}, marks=_HEAVY),
        pytest.param("gemma4-moe", "1x1 2x2", {"transport": "tcp", **EP}, marks=_HEAVY),
    ],
    ids=str,
)
def test_tokens_survive_a_hand_off_preemption_a_prefix_hit_migration_and_a_kill(
    model, name, pairing, options, monkeypatch
):
    right, prompts = oracle(model(name)), [random_prompt(1 + 13 * n, name) for n in range(8)]
    cramped = {"kv_cache_tokens": 256, "block_size": 4, "max_num_batched_tokens": 24}
    options = options | {"speculation": False}  # so that a stream outlasts its kill
    with Engine(model(name), **cramped, **layouts(pairing), **options) as engine:
        for prompt, output in zip(prompts, engine.generate(prompts, 120), strict=True):
            right.assert_greedy(prompt, output, 120)
        assert len(set(output)) > 10  # a model that repeats itself would prove little
        status = engine.clean_status()
        assert (status.handoffs.completed, status.handoffs.failed) == (len(prompts), 0)
        assert status.instances[-1].preemptions > 0

        monkeypatch.setattr(cache_hits, "_PULL_OVERHEAD_S", 0)  # so small a model is quick
        history = random_prompt(10, "an answer")
        history += engine.generate([history], 50)[0] + random_prompt(20, "a reply")
        engine.clean_status()
        with migrating_all_the_time():
            stream = engine.submit(history, 100)
            right.assert_greedy(history, stream.result(), 100)
        assert stream.tokens[0].cached_tokens >= 56  # pulled from the decode instance
        assert engine.status().migrations.completed >= 2

        first_turn = random_prompt(70, "a conversation")
        second_turn = first_turn[:-3] + engine.generate([first_turn], 9)[0]
        stream = engine.submit(second_turn, 180)
        stream.wait_for_tokens(3)
        psutil.Process(engine.instance("decode").pids[-1]).kill()
        right.assert_greedy(second_turn, stream.result(), 180)
        assert stream.tokens[0].cached_tokens >= 60
        assert engine.status().failovers == 1


# In a tiny model with experts, a near tie that rounding flips changes every later token too.
@pytest.mark.parametrize(
    ("name", "checked_in"),
    [
        ("qwen3.5", "bfloat16"),
        pytest.param("gemma4-shared-kv", "bfloat16", marks=_HEAVY),
        pytest.param("deepseek", "float32", marks=_HEAVY),
    ],
)
def test_every_feature_is_right_and_in_bfloat16_no_bit_depends_on_the_deployment(
    model, name, checked_in
):
    chosen = cases(model(name))
    for dtype in dict.fromkeys((checked_in, "bfloat16")):
        with LLM(model(name), dtype=dtype) as llm:
            expected = generate(llm, chosen)
            if dtype == checked_in:
                Checker(model(name), dtype).assert_all_right(chosen, expected)
            wait_until_idle(llm)
            assert answers(generate(llm, chosen)) == answers(expected)  # from the prefix cache
    cramped = {"kv_cache_tokens": 128, "block_size": 4, "max_num_batched_tokens": 23}
    with LLM(model(name), dtype="bfloat16", mode="split", threads=2, **cramped) as llm:
        assert answers(generate(llm, chosen)) == answers(expected)


def test_int8_kv_and_states_cross_unlike_layouts_and_swap_with_the_same_bits(model):
    folder, options = model("qwen3.5"), {"dtype": "bfloat16", "kv_cache_dtype": "int8"}
    params = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True, logprobs=2)
    prompts = [random_prompt(9 + 13 * n, "int8") for n in range(4)]
    with LLM(folder, mode="colocated", **options) as llm:
        expected = [each.outputs for each in llm.generate(prompts, params)]
    cramped = {"kv_cache_tokens": 128, "block_size": 4, "max_num_batched_tokens": 23}
    with LLM(folder, prefill_pp=2, swap_space=0.01, threads=2, **cramped, **options) as llm:
        assert [each.outputs for each in llm.generate(prompts, params)] == expected
        wait_until_idle(llm)
        status = llm.status()
    assert (status.kv_cache_dtype, status.handoffs.completed) == ("int8", len(prompts))


@_HEAVY
def test_with_no_options_a_conversation_goes_on_from_its_recurrent_state(model):
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
    history = random_prompt(60, "turns")
    with LLM(model("qwen3.5")) as llm:
        for turn in range(4):
            [result] = llm.generate([history], params)
            oracle(model("qwen3.5")).assert_greedy(history, list(result.outputs[0].token_ids), 20)
            assert result.num_cached_tokens >= (len(history) - 30 - 24 if turn else 0)
            history = [*history, *result.outputs[0].token_ids, *random_prompt(10, turn)]
            wait_until_idle(llm)


def test_a_pipeline_that_would_part_layers_that_share_kv_is_refused(model):
    with pytest.raises(ConfigError, match="from 2 on share KV and need one stage; use at most 3"):
        Engine(model("gemma4-shared-kv"), decode_pp=4)
