"""What drafts save. That they change no token is the simulation's to show."""

from dataclasses import replace

import pytest

from splitserve.config.speculation import SpeculationConfig
from tests.core.node import STATE, Limits
from tests.core.simulation import World

LIMITS = Limits(
    num_blocks=200,
    block_size=4,
    max_num_batched_tokens=64,
    max_num_seqs=1,
    speculation=SpeculationConfig(),
)


def steps_to_answer(world, **fields):
    scheduler = world.nodes[0].core.scheduler
    before = scheduler.steps_done
    world.request([1, 2, 3], 100, (0, 0), **fields)
    world.run()
    return scheduler.steps_done - before


@pytest.mark.parametrize(
    "change",
    [{}, {"async_scheduling": True}, {"pipeline_stages": 2}, {"partitions": ((None, STATE),)}],
    ids=str,
)
def test_an_answer_that_was_given_before_takes_few_steps_but_only_under_the_same_salt(change):
    world = World([replace(LIMITS, **change)], roles=["both"])
    assert steps_to_answer(world) > 95
    assert steps_to_answer(world) < 15
    assert steps_to_answer(world, cache_salt=b"another") > 95


def test_the_ceiling_holds():
    limits = replace(LIMITS, speculation=SpeculationConfig(num_speculative_tokens=1))
    world = World([limits], roles=["both"])
    steps_to_answer(world)
    assert 50 <= steps_to_answer(world) < 55


def test_no_answer_is_shared_with_prefix_caching_off():
    world = World([replace(LIMITS, enable_prefix_caching=False)], roles=["both"])
    steps_to_answer(world)
    assert steps_to_answer(world) > 95
