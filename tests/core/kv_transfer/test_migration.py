"""Live migration's promises, one scene each."""

import itertools
from dataclasses import replace

import pytest
from msgspec import structs

from splitserve.core.router.rebalancing import Rebalancer
from splitserve.protocol.messages import Submit
from tests.core.node import STATE, TIMEOUTS, Limits
from tests.core.simulation import World

STEP_S = 0.05
SMALL = Limits(num_blocks=200, block_size=4, max_num_batched_tokens=64, max_num_seqs=16)


def world_of(limits=SMALL, roles=("both", "both"), **options):
    world = World([limits] * len(roles), roles=roles, step_s=STEP_S, **options)
    world.least_step_s = STEP_S
    return world


def streams_on_first(world, count, max_tokens, length=8):
    clients = [world.request([n] * length, max_tokens, (0, 0)) for n in range(count)]
    world.run_until(lambda: all(len(client.tokens) > 1 for client in clients))
    return clients


def migrate(world):
    [front], state = world.fronts, world.dispatcher.requests.by_id[0]
    target = front.members[world.nodes[1].info.address]
    front.handle(front.dispatcher.migrate, state, target, "balance")
    return state


def longest_gap_s(client):
    return max(b - a for a, b in itertools.pairwise(client.times))


def moved(world):
    status = world.dispatcher.migrations.status()
    return status.completed, status.failed


def is_stopped(world):
    return any(each.is_stopped for each in world.nodes[0].core.scheduler.running)


@pytest.mark.parametrize(
    ("length", "options"),
    [
        (8000, {}),
        (500, {"async_scheduling": True}),
        (500, {"partitions": ((None, 40),)}),
        (500, {"partitions": ((None,), (STATE,)), "pipeline_stages": 2}),
    ],
)
def test_a_stream_pauses_for_three_steps_at_most_however_long_its_copy_takes(length, options):
    limits = replace(SMALL, num_blocks=600, block_size=16, max_num_batched_tokens=4096, **options)
    world = world_of(limits)
    world.transfer_token_s = 10 * STEP_S / length
    [client] = streams_on_first(world, 1, 30, length)
    world.request([1], 30, (1, 1))  # so that it must wait for a step there
    migrate(world)
    world.run()
    source, target = (node.core.load() for node in world.nodes)
    assert moved(world) == (1, 0)
    assert longest_gap_s(client) <= 3 * STEP_S
    assert source.tokens_generated > 10
    assert source.tokens_generated + target.tokens_generated == 60
    assert (target.prompt_tokens_computed, world.dispatcher.failovers) == (1, 0)


@pytest.mark.parametrize(
    ("is_noticed", "most_s"), [(True, 3 * STEP_S), (False, TIMEOUTS.pause_s + 0.4)]
)
def test_a_stopped_stream_goes_on_where_it_is_if_the_target_dies(is_noticed, most_s):
    world = world_of()
    [client] = streams_on_first(world, 1, 100)
    state = migrate(world)
    world.run_until(lambda: is_stopped(world))
    world.crash(1, down_s=1, is_noticed=is_noticed)
    world.run()
    assert longest_gap_s(client) < most_s
    assert (moved(world), world.dispatcher.failovers, state.last_loss) == ((0, 1), 0, "")
    assert world.nodes[0].core.load().prompt_tokens_computed == 8


def test_a_stream_fails_over_once_if_its_source_dies():
    world = world_of()
    streams_on_first(world, 1, 30)
    migrate(world)
    world.run_until(lambda: is_stopped(world))
    world.crash(0, down_s=1)
    world.run()
    assert (moved(world), world.dispatcher.failovers) == ((0, 0), 1)


def test_a_stream_is_not_given_to_a_request_with_another_salt():
    world = world_of()
    streams_on_first(world, 1, 30)
    carry = world.carry

    def salted(origin, link, message):
        if isinstance(message, Submit):
            request = structs.replace(message.request, cache_salt=b"another")
            message = structs.replace(message, request=request)
        carry(origin, link, message)

    world.carry = salted
    migrate(world)
    world.run()
    assert moved(world) == (0, 1)


@pytest.mark.parametrize(("role", "expected"), [("decode", 5), ("both", 5), ("prefill", 0)])
def test_a_drain_moves_every_stream_at_once_but_to_no_prefill_instance(role, expected):
    world = world_of(roles=("decode", role), rebalancer=Rebalancer)
    streams_on_first(world, 5, 60)
    source, began = world.nodes[0].core, world.now
    source.draining = True
    world.run_until(lambda: not source.requests)
    assert (world.now - began < 0.75) == bool(expected)
    world.run()
    assert world.dispatcher.migrations.status().reasons.get("drain", 0) == expected


def test_streams_move_to_an_instance_with_room_and_none_is_preempted():
    def preemptions(**options):
        world = world_of(replace(SMALL, num_blocks=100), **options)
        streams_on_first(world, 4, 110)
        world.run()
        reasons = world.dispatcher.migrations.status().reasons
        return sum(node.core.load().preemptions for node in world.nodes), set(reasons)

    assert preemptions()[0] > 0
    assert preemptions(rebalancer=Rebalancer) == (0, {"room"})


@pytest.mark.parametrize(
    ("token_s", "cores", "pays"), [(0.01, 0, True), (0.0002, 0, False), (0.01, 4, False)]
)
def test_instances_are_evened_out_only_where_that_pays_and_no_stream_comes_back(
    token_s, cores, pays
):
    world = world_of(replace(SMALL, num_blocks=600), rebalancer=Rebalancer, cores=cores)
    world.token_s = token_s
    for count in (1, 2, 4):  # so that it learns what a stream costs
        streams_on_first(world, count, 4)
    clients = streams_on_first(world, 8, 100)
    world.run_until(lambda: all(client.is_done for client in clients))
    assert moved(world) in ([(2, 0), (3, 0), (4, 0)] if pays else [(0, 0)])
    world.run()
