import math

import pytest

from splitserve.core.speculation.acceptance import Acceptance, Draft
from splitserve.core.speculation.lengths import DecodeStep, choose_lengths
from splitserve.protocol.step_costs import LearnedCosts

COSTS = LearnedCosts(floor_s=0.1, token_s=0.01, most_tokens=512)


def lengths(rates, streams=None, limit_s=math.inf, fixed_s=0.0, budget=512):
    streams = streams or len(rates)
    step = DecodeStep(COSTS, streams, COSTS.step_s(streams, 0), limit_s, fixed_s)
    chances = [[rate ** (n + 1) for n in range(32)] for rate in rates]
    return choose_lengths(step, chances, [0] * len(rates), budget)


@pytest.mark.parametrize("rate", [0.05, 0.3, 0.6, 0.8, 0.95])
def test_a_lone_stream_gets_the_length_at_which_it_is_fastest(rate):
    def speed(count):
        return sum(rate**n for n in range(count + 1)) / COSTS.step_s(1 + count, 0)

    assert lengths([rate]) == [max(range(33), key=speed)]


def test_under_load_only_a_sure_draft_pays():
    assert lengths([0.7] * 200) == [0] * 200
    assert lengths([0.99], streams=4) > [1]


def test_drafts_keep_to_the_objective_and_the_budget():
    assert lengths([0.99, 0.99], limit_s=0.165) == [2, 2]
    assert lengths([0.99], budget=3) == [3]


def test_a_small_gain_does_not_stop_a_device_from_running_ahead():
    assert lengths([0.3]) > [0]
    assert lengths([0.3], fixed_s=0.05) == [0]


def test_a_request_learns_faster_than_its_instance_and_only_up_to_the_first_miss():
    instance = Acceptance()
    request, draft = Acceptance(instance), Draft.matched(2, [5, 6, 7], length=1)
    before = list(request.rates)
    for _ in range(10):
        request.learn(draft, [0, 0, 5, 9, 7])
    assert request.rates[0] > instance.rates[0] > before[0]
    assert request.rates[1] < instance.rates[1] < before[1]
    assert request.rates[2:] == before[2:]
