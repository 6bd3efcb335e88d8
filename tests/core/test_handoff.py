"""The hand-off's promises, one scene each."""

from splitserve.core.settings import Limits
from tests.core.simulation import TIMEOUTS, Faults, World


def limits(num_blocks=100, max_running=8):
    return Limits(num_blocks=num_blocks, block_size=4, max_step_tokens=8, max_running=max_running)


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
    world = World([limits(num_blocks=30), limits(max_running=1)], step_s=0.5)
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
