"""The hand-off's promises, one scene each."""

from dataclasses import replace

import pytest
from msgspec import structs

from splitserve.protocol.messages import Submit
from tests.core.node import TIMEOUTS, Limits
from tests.core.simulation import Faults, World


def limits(num_blocks=100, max_num_seqs=8):
    return Limits(
        num_blocks=num_blocks, block_size=4, max_num_batched_tokens=8, max_num_seqs=max_num_seqs
    )


def loads(world):
    return [node.core.load() for node in world.nodes]


def prompt(number, length):
    return [number] * length


def test_the_decode_instance_computes_no_prompt_token():
    world = World([limits(), limits()])
    for length in (1, 3, 4, 5, 30):
        world.request(prompt(length, length), 5)
    world.run()
    prefill, decode = loads(world)
    assert (prefill.prompt_tokens_computed, prefill.tokens_generated) == (43, 5)
    assert (decode.prompt_tokens_computed, decode.tokens_generated) == (0, 20)


def test_finished_chunks_move_while_later_ones_are_computed():
    world = World([limits(), limits()])
    client = world.request(prompt(1, 200), 2)
    world.run_until(lambda: client.tokens)
    assert loads(world)[1].handoff_bytes >= 44  # of 50 blocks
    world.run()


def test_a_busy_decode_instance_holds_the_prefill_instance_back_for_as_long_as_it_takes():
    world = World([limits(num_blocks=30), limits(max_num_seqs=1)], step_s=0.5)
    clients = [world.request(prompt(number, 40), 80) for number in range(6)]
    world.run_until(lambda: world.now > 3 * TIMEOUTS.lease_s)
    prefill, _ = loads(world)
    assert (prefill.leased, prefill.waiting, prefill.kv_blocks_in_use) == (3, 2, 30)
    assert "3 leased prompts hold" in prefill.waiting_for
    assert [len(client.tokens) for client in clients[1:]] == [1, 1, 1, 0, 0]
    world.run()
    assert loads(world)[1].handoffs_failed == 0


def test_a_failed_transfer_costs_only_time():
    world = World([limits(), limits()], Faults(failed_pull=1))
    world.request(prompt(1, 20), 5)
    world.run()
    decode = loads(world)[1]
    assert (decode.handoffs_failed, decode.prompt_tokens_computed) == (1, 20)


def test_two_instances_full_of_leases_for_each_other_break_the_cycle():
    world = World([limits(num_blocks=10), limits(num_blocks=10)])
    world.request(prompt(1, 30), 5, (0, 1))
    world.request(prompt(2, 30), 5, (1, 0))
    world.run()
    assert sum(load.handoffs_failed for load in loads(world)) in (1, 2)


@pytest.mark.parametrize("step_tokens", [512, 8192])
def test_on_a_link_half_as_slow_as_prefill_under_a_quarter_of_the_transfer_is_waited_for(
    step_tokens,
):
    roomy = Limits(
        num_blocks=400, block_size=16, max_num_batched_tokens=step_tokens, max_num_seqs=8
    )
    world = World([roomy, roomy], step_s=0.001)
    world.token_s, world.transfer_token_s = 0.001, 0.0005
    world.request(prompt(1, 2048), 2)  # shows the instances how slow the link is
    world.run()
    client = world.request(prompt(2, 2048), 2)
    world.run_until(lambda: client.tokens)
    first_token_at = world.now
    world.run_until(lambda: client.is_done)
    assert world.now - first_token_at < 2048 * world.transfer_token_s / 5


def test_a_stuck_pull_keeps_its_blocks_while_the_prompt_is_computed_in_others():
    world = World([limits(), limits()], Faults(stuck_pull=1))
    world.stuck_s = 100
    client = world.request(prompt(1, 7), 5)
    world.run_until(lambda: client.is_done, within_s=1)
    decode = loads(world)[1]
    assert (decode.kv_blocks_quarantined, decode.kv_blocks_in_use) == (2, 2)
    assert decode.handoff_failures == {"transfer": 1}
    world.run()
    assert world.restarts == 0


def test_an_instance_restarts_when_quarantined_blocks_leave_a_request_no_room():
    world = World([limits(), limits(num_blocks=3)], Faults(stuck_pull=1))
    world.stuck_s = 10_000
    client = world.request(prompt(1, 7), 5)
    world.run_until(lambda: client.is_done, within_s=2 * TIMEOUTS.lease_s)
    assert (world.restarts, len(client.tokens)) == (1, 5)


def test_a_pair_whose_proof_fails_is_routed_around_until_it_passes():
    roles = ["prefill", "decode", "decode"]
    world = World([limits()] * 3, roles=roles, broken_paths=[(0, 1)])

    def hand_offs():
        for _ in range(6):
            world.request(prompt(len(world.clients), 20), 5)
        world.run()
        return [(load.handoffs_completed, load.handoffs_failed) for load in loads(world)[1:]]

    assert hand_offs() == [(0, 0), (6, 0)]
    world.broken_paths.clear()
    world.run_until(lambda: not world.dispatcher.handshakes.pending)
    assert hand_offs() == [(3, 0), (9, 0)]


def test_a_consumer_computes_only_the_last_token_of_a_prompt_that_was_kept():
    world = World([limits(), limits()])
    for length in (1, 2, 4, 5, 8, 8, 30):
        world.proxied(prompt(length, length), 5, (0, 1))
    world.run()
    consumer = loads(world)[1]
    assert (consumer.handoffs_completed, consumer.prompt_tokens_computed) == (7, 7)


def test_a_kept_prompt_that_nobody_takes_expires():
    world = World([limits(), limits()])
    world.proxied(prompt(1, 20), 5, (0, 1), after_s=TIMEOUTS.lease_s + 2)
    world.run_until(lambda: loads(world)[0].leased)
    world.run()
    assert loads(world)[1].handoff_failures == {"missing": 1}


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("change", [{"cache_salt": b"another tenant"}, {"prompt": [1] * 9 + [2]}])
def test_a_peer_serves_no_blocks_but_those_whose_hash_is_asked_for(change, caching):
    """The two instances are given different requests under one attempt."""
    world = World([replace(limits(), enable_prefix_caching=caching)] * 2)
    carry = world.carry

    def carry_wrongly(origin, link, message):
        if isinstance(message, Submit) and message.hand_off:
            message = structs.replace(message, request=structs.replace(message.request, **change))
        carry(origin, link, message)

    world.carry = carry_wrongly
    client = world.request(prompt(1, 10), 5)
    world.run_until(lambda: client.is_done)
    decode = loads(world)[1]
    assert (decode.handoff_failures, decode.handoff_bytes) == ({"missing": 1}, 0)


def test_a_consumer_with_another_salt_is_not_given_a_kept_prompt():
    world = World([limits(), limits()])
    world.request(prompt(1, 20), 1, (0, 0), keeps_kv=True, cache_salt=b"one tenant")
    fields = {"at": 1.0, "kv_source": world.nodes[0].info, "cache_salt": b"another"}
    world.request(prompt(1, 20), 5, (1, 1), **fields)
    world.run()
    consumer = loads(world)[1]
    assert (consumer.handoff_failures, consumer.handoff_bytes) == ({"missing": 1}, 0)


@pytest.mark.parametrize("caching", [(True, False), (False, True), (False, False)])
def test_instances_agree_on_hashes_whether_or_not_they_cache_prefixes(caching):
    world = World([replace(limits(), enable_prefix_caching=each) for each in caching])
    world.request(prompt(1, 10), 5, cache_salt=b"a tenant")
    world.run()
    assert (loads(world)[1].handoffs_completed, loads(world)[1].prompt_tokens_computed) == (1, 0)
