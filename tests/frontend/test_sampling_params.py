import math

import numpy as np
import pytest

from splitserve import InvalidRequestError, SamplingParams
from splitserve.protocol.request import Sampling

NEVER_A_NUMBER = [math.nan, math.inf, -math.inf, True, "1", [1], 10**5000, -(10**5000)]
BAD = {
    "temperature": [-0.1, 1e30, None, *NEVER_A_NUMBER],
    "top_k": [-2, 1.5, 2**31, *NEVER_A_NUMBER],
    "top_p": [-0.01, 1.01, *NEVER_A_NUMBER],
    "seed": [2**64, -(2**63) - 1, 0.5, *NEVER_A_NUMBER],
    "presence_penalty": [2.1, -2.1, *NEVER_A_NUMBER],
    "frequency_penalty": [2.1, -2.1, *NEVER_A_NUMBER],
    "repetition_penalty": [0, -1, 1e-300, *NEVER_A_NUMBER],
    "max_tokens": [0, -1, 1.5, *NEVER_A_NUMBER],
    "stop": ["", [""], [1], 1, ["a"] * 65, "a" * 1025, {"a": 1}],
    "stop_token_ids": [1, [-1], [True], ["1"], [2**31], [1] * 1025],
    "n": [0, 129, None, *NEVER_A_NUMBER],
    "min_p": [-0.1, 1.1, *NEVER_A_NUMBER],
    "min_tokens": [-1, 17, *NEVER_A_NUMBER],
    "logprobs": [-1, 21, *NEVER_A_NUMBER],
    "prompt_logprobs": [-1, 21, *NEVER_A_NUMBER],
    "logit_bias": [
        [1],
        {"a": 1},
        {-1: 1},
        {"9" * 5000: 1},
        {1: 101},
        {1: math.nan},
        dict.fromkeys(range(1025), 1),
    ],
    "structured_outputs": [{"regex": "a"}, "a"],
    "include_stop_str_in_output": [1, None],
    "skip_special_tokens": [1, None],
    "ignore_eos": [1, "true", None],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_value_is_refused_briefly_by_name(name):
    for value in BAD[name]:
        with pytest.raises(InvalidRequestError, match=f"^{name} must be .{{1,150}}$") as refusal:
            SamplingParams(**{name: value})
        assert refusal.value.param == name


def test_defaults_are_vllms():
    assert SamplingParams().max_tokens == 16
    assert SamplingParams().sampling(7) == Sampling(temperature=1.0, seed=7)


def test_values_reach_the_sampler_in_its_own_ranges():
    params = SamplingParams(temperature=1e-40, top_k=-1, top_p=1e-300, seed=-2)
    assert params.sampling(7) == Sampling(temperature=0, top_k=0, top_p=1e-9, seed=2**64 - 2)
    assert SamplingParams(seed=0).sampling(7).seed == 0
    assert SamplingParams(seed=-1).sampling(7).seed == 7


def test_numpy_numbers_become_plain_ones():
    params = SamplingParams(temperature=np.float32(0.5), max_tokens=np.int64(3))
    assert (type(params.temperature), type(params.max_tokens)) == (float, int)


def test_a_top_p_of_zero_is_greedy_even_where_tokens_tie():
    assert SamplingParams(top_p=0, temperature=2).sampling(7).temperature == 0
