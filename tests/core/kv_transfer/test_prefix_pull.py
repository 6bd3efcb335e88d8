"""A prefix comes from whichever instance has it, and the router weighs where it is."""

from dataclasses import replace

import pytest
from msgspec import structs

from splitserve.core.router.cache_hits import prefix_reach
from splitserve.core.router.prefix_index import prefix_keys
from splitserve.protocol.messages import CacheChanges, Offer
from splitserve.protocol.step_costs import LearnedCosts
from tests.core.node import STATE, TIMEOUTS, Limits
from tests.core.simulation import World

LIMITS = Limits(num_blocks=100, block_size=4, max_num_batched_tokens=16, max_num_seqs=8)
PROMPT, ANSWER, ADDED = list(range(20)), 43, [7] * 17


def after_a_turn(limits=LIMITS, **options):
    """With the next turn's prompt, whose answer so far only the decode instance has."""
    world = World([limits, limits], **options)
    client = world.request(PROMPT, ANSWER)
    world.run()
    world.run_until(lambda until=world.now + 5: world.now > until)  # nothing is assumed any more
    return world, PROMPT + [token.token_id for token in client.tokens] + ADDED


@pytest.mark.parametrize(
    ("partitions", "cached"), [(((None,),), 60), (((None, 6),), 60), (((STATE, None),), 62)]
)
def test_a_prefill_instance_reuses_the_kv_of_the_last_answer(partitions, cached):
    world, prompt = after_a_turn(replace(LIMITS, partitions=partitions))
    client = world.request(prompt, 3)
    world.run()
    prefill = world.nodes[0].core.load()
    assert client.tokens[0].cached_tokens == cached
    assert prefill.prompt_tokens_computed == len(PROMPT) + len(prompt) - cached
    assert (prefill.prefix_pulls, prefill.prefix_pulls_failed, prefill.handoff_bytes) == (1, 0, 0)


def test_another_salt_gets_nothing_even_if_the_router_names_the_peer():
    world, prompt = after_a_turn()
    world.fronts[0].policy.guesses = world.random
    other, same = world.request(prompt, 1, cache_salt=b"another"), world.request(prompt, 1)
    world.run()
    assert [each.tokens[0].cached_tokens for each in (other, same)] == [0, 60]


def test_nothing_is_pulled_where_kv_never_moves():
    world, prompt = after_a_turn(roles=["both", "both"], hands_off=False)
    for number in range(6):
        world.request([*prompt, number] + [1] * 100, 1)
    world.run()
    assert all(node.core.load().prompt_tokens_computed for node in world.nodes)
    assert not any(node.core.load().prefix_pulls for node in world.nodes)


def test_a_frozen_peer_delays_one_request_a_little_and_no_other():
    world, prompt = after_a_turn()
    world.freeze(1, 2.5)
    first = world.request(prompt, 1)
    second = world.request([*prompt[:40], 1], 1, at=world.now + 0.8)
    world.run()
    assert 0.25 < first.times[0] - first.at < 0.7
    assert second.times[0] - second.at < 0.1


def test_a_pin_ends_though_its_reader_is_never_heard_of_again():
    world, prompt = after_a_turn()
    carry, holder = world.carry, world.nodes[1].core

    def crash_at_the_offer(origin, link, message):
        if isinstance(message, Offer):
            world.crash(0, down_s=20, is_noticed=False)
        carry(origin, link, message)

    world.carry = crash_at_the_offer
    world.request(prompt, 1, abort_at=world.now + 1)
    world.run_until(lambda: holder.kv.pool.in_use)
    world.run_until(lambda: not holder.kv.pool.in_use, TIMEOUTS.lease_s + 0.3)


def test_the_index_knows_that_blocks_are_of_use_only_up_to_a_snapshot():
    world, prompt = after_a_turn(replace(LIMITS, partitions=((None, STATE),)))
    prefixes, keys = world.dispatcher.instances.prefixes, prefix_keys([*prompt[:50], 999], 4)
    assert prefixes.depths(keys) == {1: 5, 2: 12}
    assert prefixes.reported_depths(keys, has_state=True) == {1: 5}


def test_a_hit_counts_for_less_the_longer_it_takes_to_load():
    world = World([LIMITS] * 4, roles=["both"] * 4)
    table, keys = world.dispatcher.instances, prefix_keys(list(range(101)), 4)
    views = pool, ram, disk, bare = table.usable()
    costs = LearnedCosts(floor_s=0, token_s=0.01, most_tokens=100, prefill_steps=9)
    speeds = {"ram": 0.001, "disk": 0.005, "mooncake": 0.02}
    for view in views:
        view.stats = structs.replace(view.stats, costs=costs, tier_token_s=speeds)
    held = [
        (pool, None, keys),
        (ram, "ram", keys),
        (disk, "ram", keys[:5]),
        (disk, "disk", keys[5:]),
    ]
    for view, tier, added in [*held, (ram, "mooncake", keys)]:
        table.prefixes.apply(view.bit, CacheChanges(0, 1, added, []), tier)

    def reach(may_pull):
        found = prefix_reach(keys, views, table.prefixes, may_pull=may_pull)
        return [round(found.worth.get(view.bit, 0)) for view in views], set(found.sources)

    assert reach(may_pull=False) == ([100, 90, 58, 0], set())
    assert reach(may_pull=True) == ([100, 90, 75, 75], {disk.bit, bare.bit})
    speeds["mooncake"], bare.stats = 0.004, structs.replace(bare.stats, peer_token_s=0.02)
    assert reach(may_pull=True) == ([100, 90, 75, 60], {disk.bit})
