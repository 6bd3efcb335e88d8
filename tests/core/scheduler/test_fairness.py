"""Fair shares and the bound on waiting, in the virtual time of `test_auto`."""

import random
from dataclasses import replace

import pytest

from tests.core.test_auto import GOALS, LIMITS, cluster, send, stream, ttft, wait

BOUND_S = 3 * GOALS.ttft_s
FEW_SLOTS = replace(LIMITS, max_num_seqs=16)
MODES = {
    "auto": {},
    "colocated": {"is_auto": False},
    "split": {"size": 2, "is_auto": False, "roles": ["prefill", "decode"]},
}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def choices(world, count, max_tokens, length=20, **fields):
    family = len(world.clients) + 1
    prompt = random.Random(family).choices(range(1000), k=length)
    fields = {"parent_id": family, "call": family, "at": world.now} | fields
    return [world.request(prompt, max_tokens, **fields) for _ in range(count)]


def finish(world, clients):
    """Waits for these, and gives up the rest."""
    world.run_until(lambda: all(each.is_done for each in clients))
    for number, client in enumerate(world.clients):
        if not client.is_done and client.at <= world.now:
            world._abort(number)
    world.run()


@every_mode
@pytest.mark.parametrize("shape", [{}, {"async_scheduling": True}, {"pipeline_stages": 2}], ids=str)
@pytest.mark.parametrize("scarce", [{"max_num_seqs": 16}, {"num_blocks": 70}], ids=str)
def test_one_call_cannot_take_all_the_room(mode, shape, scarce):
    world = cluster(limits=replace(LIMITS, **scarce, **shape), **mode)
    for _ in range(4):
        choices(world, 16, 1000, call=1)
    others = [send(world, 60, 5, after_s=1 + n / 2) for n in range(3)]
    finish(world, others)
    assert max(each.times[-1] - each.at for each in others) < 0.6


@every_mode
def test_two_keys_share_the_slots_evenly(mode):
    world = cluster(limits=FEW_SLOTS, **mode)
    first = [send(world, 10, 1000, tenant=b"first") for _ in range(40)]
    second = [send(world, 10, 1000, 1.0, tenant=b"second") for _ in range(40)]
    wait(world, 3)
    for clients in (first, second):
        assert (
            sum(len(each.times) > 1 and each.times[-1] > world.now - 0.2 for each in clients) == 8
        )
    finish(world, [])


@every_mode
@pytest.mark.parametrize("backlog", [{"tenant": b"flood"}, {"call": 1}], ids=["key", "call"])
def test_a_backlog_of_prompts_gives_way_to_another_client(mode, backlog):
    world = cluster(**mode)
    for _ in range(100):
        send(world, 400, 1, **backlog)
    other = send(world, 40, 1, after_s=5)
    finish(world, [other])
    assert ttft(other) < 0.8  # the step under way, a prompt of theirs, and its own


def test_a_prefill_pool_full_of_one_calls_prompts_gives_way():
    world = cluster(limits=replace(LIMITS, num_blocks=100, max_num_seqs=2), **MODES["split"])
    for _ in range(20):
        send(world, 300, 400, call=1)
    other = send(world, 200, 2, after_s=1.2)
    finish(world, [other])
    assert other.times[-1] - other.at < 0.5


def test_requests_with_a_few_choices_do_not_preempt_each_other():
    world = cluster(is_auto=False, limits=replace(LIMITS, max_num_seqs=64))
    for _ in range(40):
        choices(world, 2, 20)
    world.run()
    assert world.nodes[0].core.load().preemptions == 0


@pytest.mark.heavy
@every_mode
@pytest.mark.parametrize(("length", "max_tokens"), [(300, 2), (10, 150)], ids=["prompts", "slots"])
def test_a_flood_of_urgent_requests_delays_the_rest_only_within_the_bound(mode, length, max_tokens):
    runs = []
    for priority in (0, -1):
        world = cluster(limits=FEW_SLOTS, **mode)
        flood = [send(world, length, max_tokens, n / 16, priority=priority) for n in range(160)]
        rest = [send(world, length, max_tokens, n + 0.53) for n in range(8)]
        world.run()
        runs.append([ttft(each) for each in rest + flood])
    delays = [later - sooner for sooner, later in zip(*runs, strict=True)]
    assert max(delays) < BOUND_S
    if length > 10 or "roles" not in mode:  # a prefill instance does not wait for decode's slots
        assert max(delays) > 0.5, "priority has no effect"


def near_the_tpot(size, **options):
    world = cluster(size, **options)
    send(world, 200, 2)
    wait(world, 0.5)
    streams = choices(world, 86, 600, stop_token_ids=(1001,))
    wait(world, 1)
    return world, streams


def test_a_request_that_needs_no_decode_step_is_never_held():
    world, _ = near_the_tpot(1)
    others = [send(world, 30, 1, after_s=n / 2) for n in range(6)]
    finish(world, others)
    assert max(map(ttft, others)) < 3 * GOALS.tpot_s


@pytest.mark.parametrize("cores", [0, 2])
def test_no_request_is_held_while_another_instance_is_idle(cores):
    world, _ = near_the_tpot(2, cores=cores)
    others = [stream(world, 8, after_s=n / 2) for n in range(6)]
    finish(world, others)
    assert max(map(ttft, others)) < GOALS.ttft_s / 2


@pytest.mark.parametrize("is_auto", [True, False])
def test_a_request_that_waits_for_a_slot_moves_to_an_instance_that_falls_idle(is_auto):
    world = cluster(2, is_auto=is_auto, limits=replace(LIMITS, max_num_seqs=1))
    world.request([1], 2000, (0, 0))
    world.request([2] * 40, 100, (1, 1))
    queued = [send(world, 10, 2, after_s=0.1) for _ in range(4)]
    finish(world, queued)
    assert max(map(ttft, queued)) < 1.2


def test_a_full_queue_still_takes_another_keys_share():
    world = cluster(limits=replace(LIMITS, max_num_seqs=1))
    for _ in range(9):
        send(world, 10, 1000, tenant=b"flood")
    wait(world, 0.5)
    may_queue = world.dispatcher.requests.may_queue
    assert not may_queue(1, b"flood", 8)
    assert may_queue(4, b"other", 8)
    assert not may_queue(5, b"other", 8)
    finish(world, [])
