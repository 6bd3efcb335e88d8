import asyncio
import contextlib
import shutil
import time

import pytest

from distserve import OfflineLLM, SamplingParams
from distserve.config import DecodingStageSchedConfig, ModelConfig
from distserve.lifetime import (
    LifetimeEventType,
    json_decode_lifetime_events,
    json_encode_lifetime_events,
)
from distserve.llm import AsyncLLM
from testkit.oracle import oracle
from testkit.server import wait_until
from tests.distserve.configs import configs

PROMPTS = ["The harbour town", "Ships came from all over the world to"]
CONTEXT_TOKENS = 64


def greedy(max_tokens, **fields):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **fields)


def ids(steps):
    return [step.new_token_id for step in steps]


@pytest.fixture(scope="module")
def offline(tiny_llama):
    with contextlib.closing(OfflineLLM(*configs(tiny_llama).values())) as llm:
        yield llm


@pytest.fixture(scope="module")
def online(tiny_llama):
    decoding = DecodingStageSchedConfig("fcfs", 4, CONTEXT_TOKENS)
    with contextlib.closing(AsyncLLM(**configs(tiny_llama, decoding_sched_config=decoding))) as llm:
        yield llm


def test_step_outputs_hold_transformers_tokens_and_text(offline, tiny_llama):
    truth = oracle(tiny_llama)
    results = offline.generate(PROMPTS, sampling_params=[greedy(5), greedy(9)])
    for prompt, length, steps in zip(PROMPTS, (5, 9), results, strict=True):
        assert ids(steps) == truth.greedy(truth.tokenizer.encode(prompt), length)
        text = truth.tokenizer.decode(ids(steps), skip_special_tokens=True)
        assert "".join(step.new_token for step in steps) == steps[0].request.get_response() == text
        assert [step.is_finished for step in steps] == [False] * (length - 1) + [True]
        assert {step.prompt for step in steps} == {prompt}
    assert len({step.request_id for steps in results for step in steps}) == 2
    wait_until(lambda: offline.status().handoffs.completed >= 2, "both hand-offs to be counted")


def test_token_ids_are_read_in_preference_to_text(offline, tiny_llama):
    token_ids = oracle(tiny_llama).tokenizer.encode(PROMPTS[0])
    [alone] = offline.generate(None, [token_ids], greedy(4), False)
    [labelled] = offline.generate("a label", [token_ids], greedy(4), False)
    assert ids(alone) == ids(labelled) == oracle(tiny_llama).greedy(token_ids, 4)
    assert (alone[0].prompt, labelled[0].prompt) == (PROMPTS[0], "a label")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "give prompts or prompt_token_ids"),
        ({"prompts": PROMPTS, "prompt_token_ids": [[5]]}, "differ in length"),
        ({"prompts": PROMPTS, "sampling_params": [greedy(1)]}, "one a prompt"),
        ({"prompts": PROMPTS, "sampling_params": {"max_tokens": 1}}, "distserve.SamplingParams"),
        ({"prompts": PROMPTS, "sampling_params": greedy(2048)}, "max_tokens"),
    ],
)
def test_a_bad_call_is_refused(offline, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        offline.generate(**arguments)


def test_dummy_weights_need_only_a_config(tiny_gpt2, tmp_path):
    shutil.copy(f"{tiny_gpt2}/config.json", tmp_path)
    model_config = ModelConfig(tmp_path, tmp_path, use_dummy_weights=True)
    with contextlib.closing(OfflineLLM(**configs(tmp_path, model_config=model_config))) as llm:
        [from_text] = llm.generate("héllo", sampling_params=greedy(4), use_tqdm=False)
        token_ids = from_text[0].request.prompt_token_ids
        from_ids, beyond_bytes = llm.generate(None, [token_ids, [300, 511]], greedy(4), False)
    assert len(token_ids) == len("héllo".encode())
    assert (from_ids[0].prompt, ids(from_ids)) == ("héllo", ids(from_text))
    assert len(beyond_bytes) == 4


async def test_a_stream_yields_each_token_and_leaves_its_lifetime(online, tiny_llama):
    loop = asyncio.create_task(online.start_event_loop())
    began = time.perf_counter()
    steps = [step async for step in online.generate(7, PROMPTS[0], sampling_params=greedy(6))]
    assert not loop.done()
    loop.cancel()
    truth = oracle(tiny_llama)
    assert ids(steps) == truth.greedy(truth.tokenizer.encode(PROMPTS[0]), 6)
    assert [(step.request_id, step.is_finished) for step in steps] == [(7, False)] * 5 + [(7, True)]

    events = online.get_and_pop_request_lifetime_events(7)
    assert [event.event_type for event in events] == list(LifetimeEventType)
    times = [began, *(event.timestamp for event in events), time.perf_counter()]
    assert times == sorted(times)
    assert json_decode_lifetime_events(json_encode_lifetime_events(events)) == events
    with pytest.raises(KeyError):
        online.get_and_pop_request_lifetime_events(7)


async def test_requests_that_pass_the_context_limit_together_decode_in_turn(online, tiny_llama):
    async def run(number):
        prompt = [10 + number] * (CONTEXT_TOKENS + 1)
        steps = [step async for step in online.generate(number, None, prompt, greedy(24))]
        assert ids(steps) == await asyncio.to_thread(oracle(tiny_llama).greedy, prompt, 24)
        events = online.get_and_pop_request_lifetime_events(number)
        return [event.timestamp for event in events[-2:]]

    first, second = sorted(await asyncio.gather(run(0), run(1)))
    assert first[0] < first[1] <= second[0] < second[1]


async def test_abort_ends_the_stream_and_frees_the_request(online):
    steps = []
    async for step in online.generate("long", PROMPTS[0], sampling_params=greedy(2000)):
        steps.append(step)
        if len(steps) == 3:
            await online.abort("long")
    assert len(steps) == 3
    await online.abort("unknown")
    async with asyncio.timeout(30):
        while any(each.kv_blocks_in_use for each in (await online.status()).instances):
            await asyncio.sleep(0.02)
