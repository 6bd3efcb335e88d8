"""`--shed-late` at ten times the capacity, in the real core."""

import pytest

from splitserve.bench.workloads.synthetic import synthetic
from splitserve.planning.simulator.run import SHED
from tests.planning.simulator.toys import LinearSteps, run, toy_env

SECONDS = 15
STEPS = LinearSteps(step_s=0.006, prompt_token_s=0.0004, stream_s=0.0006)


def on_time_per_s(folder, rate, **options):
    workload = synthetic("chat", int(rate * SECONDS)).at_rate(rate)
    result = run(toy_env(folder, STEPS), workload, **options)
    assert {each.error for each in result.results} <= {None, SHED}
    return result.report().attainment * rate


@pytest.mark.parametrize(
    ("options", "capacity"),
    [({"mode": "auto", "instances": 1}, 10), ({"mode": "split"}, 11), ({"mode": "colocated"}, 7.5)],
    ids=["auto", "split", "colocated"],
)
def test_shedding_keeps_the_goodput_and_spares_a_light_load(folder, options, capacity):
    assert on_time_per_s(folder, capacity, **options) < 0.9 * capacity  # so it is no more
    assert on_time_per_s(folder, 10 * capacity, shed_late=True, **options) > 0.8 * capacity
    assert on_time_per_s(folder, capacity / 3, shed_late=True, **options) > 0.95 * capacity / 3
