"""Faults that no deadline of the protocol covers, planted in the real core."""

import pytest

from splitserve.core.scheduler.step_planner import StepPlanner
from tests.core.node import TIMEOUTS, Limits
from tests.core.simulation import World

LIMITS = Limits(num_blocks=40, block_size=4, max_num_batched_tokens=8, max_num_seqs=4)


def world_of(*roles):
    world = World([LIMITS] * len(roles), roles=list(roles))
    world.may_stall = True
    return world


def told(world):
    return [(each.instance, each.waits_for, each.recovery) for each in world.stalls]


def break_scheduler(node):
    node.core._planner.plan = lambda *_: None


def test_a_stream_behind_an_overdue_step_moves_and_nothing_new_goes_there():
    world = world_of("both", "both")
    client = world.request([1] * 20, 40, (0, 0))
    world.run_until(lambda: len(client.tokens) == 10)
    world.nodes[0].busy_until = world.now + 100
    later = world.request([2] * 20, 5, (0, 0), at=world.now + 20)
    world.run_until(lambda: client.is_done and later.is_done, within_s=25)
    assert told(world) == [("node-0", "step", "resubmit")]
    assert TIMEOUTS.stall_timeout <= world.stalls[0].waited_s < TIMEOUTS.stall_timeout + 2
    world.run()
    assert (len(client.tokens), world.restarts) == (40, 0)


def test_an_overdue_step_with_nowhere_to_go_is_told_once_and_waited_for():
    world = world_of("both")
    client = world.request([1] * 20, 40)
    world.run_until(lambda: len(client.tokens) == 10)
    world.nodes[0].busy_until = world.now + 50
    world.run_until(lambda: world.stalls)
    assert [each.is_over for each in world.dispatcher.watchdog.stalls] == [False]
    world.run()
    assert told(world) == [("node-0", "step", "wait")]
    assert [each.is_over for each in world.dispatcher.watchdog.stalls] == [True]
    world.run_until(lambda: not world.dispatcher.watchdog.stalls, within_s=62)


def test_an_instance_that_resubmitting_does_not_cure_is_restarted():
    world = world_of("both")
    break_scheduler(world.nodes[0])
    client = world.request([1] * 20, 5)
    world.run()
    assert told(world) == [("node-0", "kv_room", "resubmit"), ("node-0", "kv_room", "restart")]
    assert (len(client.tokens), world.restarts) == (5, 1)


def test_a_request_that_stalls_everywhere_fails_and_says_what_it_waited_for(monkeypatch):
    monkeypatch.setattr(StepPlanner, "plan", lambda *_: None)
    world = world_of("both")
    client = world.request([1] * 20, 5)
    world.run()
    assert [recovery for *_, recovery in told(world)] == ["resubmit", "restart", "fail"]
    assert "on node-0 for KV blocks" in str(client.error)


def test_a_stuck_prefill_instance_is_blamed_and_not_the_one_that_waits_for_it():
    world = world_of("prefill", "decode")
    break_scheduler(world.nodes[0])
    client = world.request([1] * 20, 5)
    world.run()
    assert told(world) == [("node-0", "kv_room", "resubmit")]
    assert len(client.tokens) == 5


def test_a_request_with_no_instance_is_told_once():
    world = world_of("both")
    client = world.request([1] * 20, 40)
    world.run_until(lambda: client.tokens)
    world.crash(0, down_s=30)
    world.run()
    assert told(world) == [(None, "instance", "wait")]
    assert len(client.tokens) == 40


@pytest.mark.parametrize("roles", [("both",), ("prefill", "decode")])
@pytest.mark.parametrize(("step_s", "requests"), [(0.3, 60), (3 * TIMEOUTS.stall_timeout, 2)])
def test_neither_a_long_queue_nor_slow_steps_are_a_stall(roles, step_s, requests):
    world = world_of(*roles)
    world.least_step_s = world.step_s = step_s
    clients = [world.request([number] * 30, 10) for number in range(requests)]
    world.run()
    assert max(client.times[0] for client in clients) > 10 * TIMEOUTS.stall_timeout
    assert not world.stalls
