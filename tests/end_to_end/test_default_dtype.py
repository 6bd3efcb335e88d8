"""Every feature in every kind of deployment, on real weights in their own dtype, on two threads.

Tensor parallelism changes the order of sums. Nothing else may change one bit of an answer.
"""

import asyncio
import dataclasses
import os
import signal
from pathlib import Path

import pytest

from splitserve import LLM, AsyncLLM, SamplingParams
from testkit.checkpoints import GPT2, SMOLLM
from testkit.oracle import oracle
from testkit.server import wait_until
from tests.frontend.test_llm import wait_until_idle
from tests.support.features import Case, answers, cases, checker, generate
from tests.support.migration import migrating_all_the_time

# Left to itself, a rank that shares two cores with another takes one thread.
TWO_THREADS = {"threads": 2}
# Admission leaves each stream one block to grow into, so small blocks make for many preemptions.
SMALL_POOL = {"kv_cache_tokens": 192, "block_size": 4}


@pytest.fixture(scope="module")
def chosen():
    return cases(SMOLLM)


@pytest.fixture(scope="module")
def check():
    return checker(SMOLLM, "bfloat16")


@pytest.fixture(scope="module")
def default():
    with LLM(SMOLLM) as llm:
        assert (llm.status().mode, llm.status().dtype) == ("auto", "bfloat16")
        yield llm


@pytest.fixture(scope="module")
def expected(default, chosen):
    return generate(default, chosen)


def assert_two_threads_a_rank(status):
    for pid in (pid for instance in status.instances for pid in instance.pids):
        names = [task.read_text().strip() for task in Path(f"/proc/{pid}/task").glob("*/comm")]
        assert "splitserve-cpu" in names


def wait_for_preemptions(llm):
    wait_until(lambda: llm.status().instances[-1].preemptions, "a preemption to be reported")


def test_every_feature_is_right_with_no_options(check, chosen, expected):
    check.assert_all_right(chosen, expected)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("seeded", {"seed": 6}),
        ("seeded", {"temperature": 0.7}),
        ("top_k", {"top_k": 0}),
        ("top_p", {"top_p": 1}),
        ("min_p", {"min_p": 0}),
        ("repetition_penalty", {"repetition_penalty": 1}),
        ("presence_penalty", {"presence_penalty": 0}),
        ("frequency_penalty", {"frequency_penalty": 0}),
        ("logit_bias", {"logit_bias": None}),
        ("min_tokens", {"min_tokens": 0}),
        ("stop", {"stop": None}),
        ("regex", {"structured_outputs": None}),
    ],
    ids=str,
)
def test_the_check_rejects_an_answer_sampled_with_other_params(
    check, chosen, expected, name, change
):
    other = Case(chosen[name].prompt, dataclasses.replace(chosen[name].params, **change))
    with pytest.raises(AssertionError):
        check.assert_right(other, expected[name])


def test_the_check_notices_one_wrong_token_in_the_context(check, chosen, expected):
    case, result = chosen["greedy"], expected["greedy"]
    prompt = [*case.prompt[:-5], case.prompt[0], *case.prompt[-4:]]
    with pytest.raises(AssertionError):
        check.assert_right(
            Case(prompt, case.params), dataclasses.replace(result, prompt_token_ids=prompt)
        )


def test_a_prefix_hit_changes_no_bit(default, chosen, expected):
    for _ in range(2):  # alone, so that no load draws it to the instance that lacks the prefix
        results = generate(default, {"greedy": chosen["greedy"]})
        assert results["greedy"].outputs == expected["greedy"].outputs
    assert results["greedy"].num_cached_tokens == 64


def test_migration_changes_no_bit(default, chosen, expected):
    with migrating_all_the_time():
        results = generate(default, chosen, "no earlier answer to draft from")
    assert answers(results) == answers(expected)
    status = default.status()
    assert (status.migrations.completed >= len(chosen), status.failovers) == (True, 0)


def test_recomputing_after_preemption_changes_no_bit(chosen, expected):
    options = {"mode": "colocated", "enable_prefix_caching": False}
    with LLM(SMOLLM, **options, **SMALL_POOL, **TWO_THREADS) as llm:
        assert answers(generate(llm, chosen)) == answers(expected)
        assert_two_threads_a_rank(llm.status())
        wait_for_preemptions(llm)


def test_chunks_a_hand_off_a_pipeline_and_swapping_change_no_bit(chosen, expected):
    options = {"decode_pp": 2, "max_num_batched_tokens": 23, "swap_space": 0.1}
    with LLM(SMOLLM, **options, **SMALL_POOL, **TWO_THREADS) as llm:
        # A later choice may find its prompt evicted, and compute it, so those come afterwards.
        single = {name: each for name, each in chosen.items() if each.params.n == 1}
        results = generate(llm, single)
        assert_two_threads_a_rank(llm.status())
        wait_for_preemptions(llm)
        status = llm.status()
        results |= generate(llm, {name: chosen[name] for name in chosen.keys() - single.keys()})
        assert answers(results) == answers(expected)
    assert (status.handoffs.transport, status.handoffs.failed) == ("shm", 0)
    assert status.instances[1].prompt_tokens_computed == 0  # so it swapped, and did not recompute


async def test_a_fail_over_changes_no_bit(chosen, expected):
    async with AsyncLLM(SMOLLM, mode="split", transport="tcp", **TWO_THREADS) as llm:
        doomed = (await llm.status()).instances[1].pids

        async def answer(name):
            async for result in llm.generate(chosen[name].prompt, chosen[name].params):
                if name == "greedy" and len(result.outputs[0].token_ids) > 4 and doomed:
                    os.kill(doomed.pop(), signal.SIGKILL)
            return name, result

        results = dict(await asyncio.gather(*map(answer, chosen)))
        assert (await llm.status()).failovers > 0
    assert answers(results) == answers(expected)


@pytest.mark.heavy
def test_every_feature_is_right_between_unlike_tensor_parallel_layouts(check, chosen):
    with LLM(SMOLLM, prefill_tp=2, decode_tp=3, **TWO_THREADS) as llm:
        results = generate(llm, chosen)
        assert_two_threads_a_rank(llm.status())
        wait_until(lambda: llm.status().handoffs.completed, "a hand-off to be reported")
        assert llm.status().handoffs.failed == 0
        # Only the decode instance has the answer's KV.
        first = generate(llm, {"first": chosen["greedy"]})["first"]
        wait_until_idle(llm)
        history = [*first.prompt_token_ids, *first.outputs[0].token_ids, 5]
        turn = Case(history, dataclasses.replace(chosen["greedy"].params, max_tokens=4))
        second = generate(llm, {"second": turn})["second"]
    check.assert_all_right(chosen, results)
    check.assert_right(turn, second)
    assert second.num_cached_tokens == 96


@pytest.mark.heavy
def test_every_feature_is_right_on_gpt2():
    chosen = cases(GPT2)
    with LLM(GPT2, mode="split", **TWO_THREADS) as llm:
        assert llm.status().dtype == "float32"
        results = generate(llm, chosen)
    checker(GPT2, "float32").assert_all_right(chosen, results)


def test_a_chat_is_right(default, check):
    messages = [{"role": "user", "content": "Name a sea."}]
    params = SamplingParams(seed=1, logprobs=3, prompt_logprobs=1)
    prompt = oracle(SMOLLM).tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    [result] = default.chat(messages, params)
    check.assert_right(Case(prompt["input_ids"], params), result)
