"""That the soak would notice what it looks for, and a short one."""

import copy

import pytest

from benchmarks.scaling import PROMPT_TOKENS, STREAMS, cost_of, long_prompt, many_streams
from benchmarks.soak.__main__ import reference_cases, soak
from benchmarks.soak.answers import Answer, AnswerChoice, difference
from benchmarks.soak.resources import GROWTH_TOLERANCE, ResourceUsage, check_no_growth
from testkit.checkpoints import make_llama

RIGHT = Answer({0: AnswerChoice([5, 6], "ab", [-1.0, -2.0], "length")}, usage=(3, 2))


@pytest.mark.parametrize(
    ("field", "value"),
    [("token_ids", [5, 7]), ("text", "b"), ("logprobs", [-1, -2.1]), ("finish_reason", "stop")],
)
@pytest.mark.parametrize("is_whole", [True, False])
def test_any_change_to_an_answer_shows(field, value, is_whole):
    got = copy.deepcopy(RIGHT)
    assert difference(got, RIGHT, is_whole=is_whole) is None
    setattr(got.choices[0], field, value)
    assert difference(got, RIGHT, is_whole=is_whole)


@pytest.mark.parametrize("field", ResourceUsage._fields)
def test_a_steady_leak_shows_and_one_spike_does_not(field):
    base, step = ResourceUsage(100, 100, 20, 10, 4), getattr(GROWTH_TOLERANCE, field) / 4

    def samples(extras):
        return [base._replace(**{field: getattr(base, field) + extra}) for extra in extras]

    assert not check_no_growth("", samples(step * turn for turn in range(9))).is_met
    assert check_no_growth("", samples([0] * 8 + [1000])).is_met


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return make_llama(folder, num_hidden_layers=2, max_position_embeddings=32768)


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_a_short_soak_has_right_answers_through_its_kills(model):
    checks = soak(model, reference_cases(model, 35, 0), seconds=20, rate=10, seed=0)
    # So short a run may miss a rare event, and its processes are still warming up.
    held_to = [c for c in checks if c.target == "0" or c.name.endswith(("right answers", "kills"))]
    assert len(held_to) == 18
    assert [check for check in held_to if not check.is_met] == []


@pytest.mark.heavy
@pytest.mark.parametrize(("job", "size"), [(many_streams, STREAMS), (long_prompt, PROMPT_TOKENS)])
def test_the_largest_jobs_complete_in_little_memory(model, job, size):
    assert 0 < cost_of(job, model, size).memory_mb < 1000
