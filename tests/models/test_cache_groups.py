import random

import pytest

from splitserve.models.cache_groups import (
    KVCacheSpec,
    cache_slots,
    group_layers,
    layers_in_a_block,
)


def grouped(windows):
    return group_layers([KVCacheSpec(head_dim=8, window=window) for window in windows])


@pytest.mark.parametrize(
    ("windows", "shape"),
    [
        ([None] * 30, [(None, 30)]),
        ([4096] * 32, [(4096, 32)]),
        ([128, None] * 12, [(None, 12), (128, 12)]),
        ([None] * 21 + [64] * 7, [(None, 7)] * 3 + [(64, 7)]),
        (([512] * 5 + [None]) * 5 + [512] * 4, [(None, 5)] + [(512, 5)] * 5 + [(512, 4)]),
    ],
)
def test_layers_of_a_kind_are_cut_into_groups_of_about_one_size(windows, shape):
    assert [(group.spec.window, len(group.layers)) for group in grouped(windows)] == shape


def test_each_layer_of_any_stage_has_a_place_of_its_own_and_little_is_wasted():
    for seed in range(300):
        draw = random.Random(seed)
        windows = draw.choices(
            [None, 8, 64], [draw.random() for _ in range(3)], k=draw.randint(1, 40)
        )
        groups, every = grouped(windows), range(len(windows))
        assert len(groups) * layers_in_a_block(groups, every) <= 1.125 * len(windows), seed
        stage = range(*sorted(draw.sample(range(len(windows) + 1), 2)))
        slots = cache_slots(groups, stage)
        assert sorted(slots) == list(stage), seed
        assert len(set(slots.values())) == len(stage), seed
        for layer, slot in slots.items():
            assert groups[slot.group].spec.window == windows[layer], seed
            assert slot.layer < layers_in_a_block(groups, stage), seed
