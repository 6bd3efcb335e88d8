"""Which prompts hit in a model with a recurrent state. The simulation shows that hits are right."""

from unittest import mock

import pytest

from splitserve.config.slo import SLOConfig
from splitserve.core.kv_cache.hashing import hash_blocks
from tests.core.node import STATE, Limits
from tests.core.simulation import World

HYBRID = ((None, STATE, STATE),)
SYSTEM = list(range(100, 160))


def world_of(roles, objectives=None, **changes):
    defaults = {"num_blocks": 200, "block_size": 4, "max_num_batched_tokens": 64, "max_num_seqs": 8}
    limits = [Limits(**defaults | changes, partitions=HYBRID) for _ in roles]
    return World(limits, roles=roles, objectives=objectives)


def ask(world, prompt, max_tokens=9, pair=None, **fields):
    """The answer, and the tokens that were computed for its prompt on any instance."""
    before = computed(world)
    client = world.request(prompt, max_tokens, pair, at=world.now, **fields)
    world.run()
    return [token.token_id for token in client.tokens], computed(world) - before


def computed(world):
    return sum(node.core.load().prompt_tokens_computed for node in world.nodes)


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_the_next_turn_goes_on_from_the_end_of_the_answer(async_scheduling):
    world = world_of(["both"], async_scheduling=async_scheduling)
    answer, _ = ask(world, [*SYSTEM, 1, 2])
    assert ask(world, [*SYSTEM, 1, 2, *answer, 3, 4])[1] == 3


@pytest.mark.parametrize("length", range(57, 61))
def test_it_goes_on_from_near_the_prompts_end_if_the_template_drops_its_last_tokens(length):
    world = world_of(["both"])
    answer, _ = ask(world, [*SYSTEM[:length], *[7] * 4])
    assert ask(world, [*SYSTEM[:length], *answer])[1] < len(answer) + 8


@pytest.mark.parametrize("next_on", [0, 1])
def test_after_a_hand_off_in_auto_mode_both_instances_can_serve_the_next_turn(next_on):
    world = world_of(["both", "both"], SLOConfig(5, 1))
    answer, _ = ask(world, [*SYSTEM, *[7] * 4], pair=(0, 1))
    assert world.nodes[1].core.load().handoffs_completed == 1
    assert ask(world, [*SYSTEM, *answer], pair=(next_on, next_on))[1] == 4 + len(answer)


def test_in_split_mode_the_decode_instance_computes_none_of_the_prompt():
    world = world_of(["prefill", "decode"])
    answer, tokens = ask(world, [*SYSTEM, *[7] * 4])
    assert (tokens, world.nodes[1].core.load().handoffs_completed) == (64, 1)
    assert ask(world, [*SYSTEM, *answer])[1] == 4 + len(answer)


def test_the_third_prompt_hits_where_the_first_two_parted():
    world = world_of(["both"])
    assert [ask(world, SYSTEM + [n] * 30)[1] for n in range(3)] == [90, 90, 30]


@pytest.mark.parametrize("caching", [False, True])
def test_later_choices_compute_only_the_prompts_last_token(caching):
    world = world_of(["both"], enable_prefix_caching=caching)
    for _ in range(3):
        world.request([*SYSTEM, 1, 2], 5, parent_id=0)
    world.run()
    assert computed(world) == 62


def test_a_pool_with_no_room_for_a_copy_takes_the_snapshot_itself():
    world = world_of(["both"], num_blocks=11)
    answer, _ = ask(world, SYSTEM)
    pool = world.nodes[0].core.kv.pool
    world.at(world.now + 1, pool.release, pool.take(0, 4))
    assert ask(world, [*SYSTEM, *answer, *range(20)], 1)[1] == 21


def test_the_snapshots_of_short_prompts_leave_a_long_prefix_in_the_pool():
    world = world_of(["both"], num_blocks=40)
    ask(world, SYSTEM, 1)
    for number in range(35):
        ask(world, [number], 1)
    assert ask(world, SYSTEM + [1] * 30, 1)[1] == 30


@pytest.mark.parametrize("keeps_answers", [False, True])
def test_conversations_whose_snapshots_nearly_fill_the_pool_hit_at_every_turn(keeps_answers):
    """A state is 40 blocks, and the pool holds 23, so each of 8 conversations has room for two."""
    with mock.patch("tests.core.node.STATE_BLOCKS", 20):
        world = world_of(["both"], num_blocks=310)
        histories = [[number] * 12 for number in range(8)]
        for turn in range(4):
            clients = [world.request([*each, 7, 7], 2, at=world.now) for each in histories]
            world.run()
            assert all(bool(client.tokens[0].cached_tokens) == bool(turn) for client in clients)
            for history, client in zip(histories, clients, strict=True):
                answer = [token.token_id for token in client.tokens]
                history += [7, 7] * keeps_answers + answer + [turn] * 8


def test_a_hand_off_offers_no_block_that_the_last_turns_step_has_yet_to_fill():
    """A step that runs ahead computes the stop token after the client has been sent it."""
    answer, _ = ask(world_of(["both"]), SYSTEM, 4)
    world = world_of(["both", "both"], async_scheduling=True)
    world.least_step_s = world.step_s = 0.2
    first = world.request(SYSTEM, 9, (0, 0), stop_token_ids=(answer[-1],))
    first.then = lambda: world.request([*SYSTEM, *answer, *range(20)], 3, (0, 1))
    world.run()
    assert (computed(world), world.nodes[1].core.load().handoffs_completed) == (80, 1)


def test_nor_does_a_prefix_pull_get_one_that_an_older_snapshot_vouches_for():
    world = world_of(["both", "both"], async_scheduling=True)
    answer, _ = ask(world, SYSTEM, 4, (0, 0))
    ask(world, SYSTEM, 9, (0, 0), stop_token_ids=(answer[-1],))
    pool = world.nodes[0].core.kv.pool
    pool.forget(pool.find(hash_blocks(b"", SYSTEM + answer, 4))[-1:])  # a tail is evicted first
    world.least_step_s = world.step_s = 0.2
    world.fronts[0].policy.guesses = world.random
    again = world.request(SYSTEM, 9, (0, 0), stop_token_ids=(answer[-1],))
    again.then = lambda: world.request([*SYSTEM, *answer, *range(20)], 3, (1, 1))
    world.run()
    assert world.nodes[1].core.load().prefix_tokens_pulled == 64
