"""Who shares a prompt, who may not, and who goes first."""

import pytest

from splitserve.protocol.messages import Submit
from splitserve.protocol.request import Grammar, Sampling, TokenizerInfo
from tests.core.node import Limits
from tests.core.simulation import World

GRAMMAR = Grammar("sound", TokenizerInfo("digest", 0, (), b"packed"))


def world_of(roles, **limits):
    defaults = {"num_blocks": 100, "block_size": 4, "max_num_batched_tokens": 8, "max_num_seqs": 8}
    return World([Limits(**defaults | limits) for _ in roles], roles=roles)


def total(world, counter):
    return sum(getattr(node.core.load(), counter) for node in world.nodes)


@pytest.mark.parametrize("roles", [["both"] * 2, ["prefill", "prefill", "decode", "decode"]])
@pytest.mark.parametrize(
    ("limits", "fields"),
    [
        ({}, {}),
        ({"enable_prefix_caching": False}, {}),
        ({"max_num_seqs": 1}, {}),
        ({"pipeline_stages": 2}, {"grammar": GRAMMAR}),
        ({"async_scheduling": True}, {"max_tokens": 1}),
    ],
)
def test_the_choices_of_a_prompt_compute_and_move_it_once(roles, limits, fields):
    world, lengths = world_of(roles, **limits), (1, 2, 3, 4, 5, 8, 9, 30)
    for length in lengths:
        for choice in range(3):
            sampling = Sampling(seed=choice)
            world.request(
                [length] * length, **{"max_tokens": 6} | fields, sampling=sampling, parent_id=length
            )
    world.run()
    assert total(world, "prompt_tokens_computed") == sum(lengths)
    assert total(world, "prompt_tokens_cached") == 0
    if "decode" in roles and "max_tokens" not in fields:
        assert total(world, "handoff_bytes") == sum(-(-length // 4) for length in lengths)  # blocks


def test_with_caching_off_one_family_finds_nothing_of_another():
    world = world_of(["both"], enable_prefix_caching=False)
    for family in (1, 1, 2, 2):
        world.request([7] * 10, 2, parent_id=family, at=family * 5)
    world.run()
    assert total(world, "prompt_tokens_computed") == 20


def test_a_prefix_is_found_and_routed_to_only_under_the_same_salt():
    world = world_of(["both"] * 3)
    salts = [b"a" * 16, b"b" * 16, b"", b"b" * 16, b"a" * 16, b""]
    clients = [
        world.request([7] * 21, 2, cache_salt=salt, at=1 + 3 * turn)
        for turn, salt in enumerate(salts)
    ]
    world.run()
    assert [client.tokens[0].cached_tokens for client in clients] == [0, 0, 0, 20, 20, 20]
    assert [node.core.load().prompt_tokens_cached for node in world.nodes] == [20, 20, 20]


@pytest.mark.parametrize("roles", [["both"], ["prefill", "decode"]])
def test_a_lower_priority_number_goes_first_and_equals_keep_their_order(roles):
    world = world_of(roles, max_num_seqs=1)
    world.request([9] * 80, 2)
    clients = [
        world.request([number] * 5, 4, priority=priority, at=world.now + 0.005)
        for number, priority in enumerate([5, 0, -3, 0])
    ]
    for client in (clients[2], clients[1], clients[3], clients[0]):
        assert not client.is_done
        world.run_until(lambda client=client: client.is_done)
    world.run()


def test_the_least_urgent_stream_is_preempted_though_it_is_the_oldest():
    world = world_of(["both"], num_blocks=10)
    old = world.request([1] * 4, 30, priority=1)
    world.run_until(lambda: old.tokens)
    young = world.request([2] * 4, 30)
    world.run_until(lambda: old.is_done or young.is_done)
    assert young.is_done
    assert total(world, "preemptions") > 0
    world.run()


def test_a_lexicon_goes_to_each_instance_once_even_in_a_batch():
    world = world_of(["prefill", "decode"])
    carry, whole = world.carry, []

    def watch(origin, link, message):
        if isinstance(message, Submit):
            whole.append(message.request.grammar.tokenizer_info.packed is not None)
        carry(origin, link, message)

    world.carry = watch
    for turn in range(3):
        world.request([turn] * 5, 3, grammar=GRAMMAR, at=1)
    world.run()
    assert whole == [True, True, False, False, False, False]
