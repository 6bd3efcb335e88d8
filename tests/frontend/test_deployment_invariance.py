"""Every feature at once gives the same answers in any deployment, and across its failures."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from splitserve import LLM, SamplingParams, StructuredOutputsParams
from testkit.checkpoints import EOS_ID, random_prompt
from testkit.server import wait_until
from tests.frontend.test_llm import wait_until_idle
from tests.support.devices import MARKS

PROMPTS = [random_prompt(length, "everywhere") for length in (5, 21, 16)]


def answers(llm, length):
    common = {"seed": 3, "max_tokens": length, "logprobs": 2, "frequency_penalty": 0.5}
    counting = StructuredOutputsParams(regex="".join(f"{i}:[a-z]" for i in range(length)))
    params = [
        SamplingParams(n=2, structured_outputs=counting, **common),
        SamplingParams(n=3, prompt_logprobs=1, min_p=0.05, ignore_eos=True, **common),
        SamplingParams(min_tokens=length - 2, logit_bias={EOS_ID: 100}, top_p=0.9, **common),
    ]
    tokens, scores = [], []
    for result in llm.generate(PROMPTS, params):
        tokens += [(each.token_ids, each.text, each.finish_reason) for each in result.outputs]
        entries = [entry for each in result.outputs for entry in each.logprobs]
        entries += (result.prompt_logprobs or [])[1:]
        scores += [found.logprob for entry in entries for found in entry.values()]
    return tokens, scores


def assert_same(found, expected):
    assert found[0] == expected[0]
    assert found[1] == pytest.approx(expected[1], abs=2e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "colocated", "enable_prefix_caching": False, "swap_space": 0},
        pytest.param({"backend": "reference", "decode_tp": 2}, marks=pytest.mark.heavy),
    ],
    ids=["colocated", "reference"],
)
def test_a_pool_so_small_that_streams_are_preempted_changes_nothing(llm, tiny_llama, options):
    with LLM(tiny_llama, dtype="float32", kv_cache_tokens=160, **options) as cramped:
        assert_same(answers(cramped, 60), answers(llm, 60))
        wait_until_idle(cramped)
        assert sum(instance.preemptions for instance in cramped.status().instances) > 0


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=MARKS["interpreter"]), pytest.param("cuda", marks=MARKS["gpu"])],
)
def test_looking_a_step_ahead_on_triton_changes_nothing(tiny_gpt2, device):
    common = {"dtype": "float32", "kv_cache_tokens": 512, "max_num_seqs": 8}
    with LLM(tiny_gpt2, device="cpu", backend="native", mode="colocated", **common) as native:
        expected = answers(native, 6)
    with LLM(tiny_gpt2, device=device, backend="triton", mode="colocated", **common) as triton:
        assert_same(answers(triton, 6), expected)


@pytest.mark.heavy
def test_killing_a_pipelined_decode_instance_midway_changes_nothing(llm, tiny_llama):
    expected = answers(llm, 400)
    options = {"dtype": "float32", "decode_pp": 2, "speculation": False}
    with LLM(tiny_llama, **options) as doomed, ThreadPoolExecutor() as pool:
        ranks = [psutil.Process(pid) for pid in doomed.status().instances[1].pids]
        flights = doomed._engine.router._dispatcher.requests.by_id

        def shortest():
            return min((len(flight.output) for flight in list(flights.values())), default=0)

        found = pool.submit(answers, doomed, 400)
        wait_until(lambda: shortest() > 2, "every stream to be decoding")
        ranks[1].kill()
        assert_same(found.result(), expected)
        assert doomed.status().failovers == 6
