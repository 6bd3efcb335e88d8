import random

import pytest
from msgspec.structs import replace

from splitserve.config.parallel import Layout
from splitserve.models.footprint import kv_token_bytes
from splitserve.models.layers.layer import LayerStack
from splitserve.models.sharding import shard_of
from tests.models.specs import dense_model

SHAPE = {"vocab_size": 64, "hidden_size": 64, "mlp_size": 64, "max_positions": 64}
HEADS = {"num_heads": 8, "num_kv_heads": 2, "head_dim": 8}
LAYER_BYTES = 2 * 2 * 8 * 2  # for a token, in bfloat16


def model_with(windows, heads=HEADS, window_heads=None):
    full, sliding = (
        dense_model(**SHAPE | each, num_layers=len(windows), windows=windows)
        for each in (heads, window_heads or heads)
    )
    layers = [(sliding if window else full).layers[n] for n, window in enumerate(windows)]
    return replace(full, layers=LayerStack.of(layers))


def stages(model, pp):
    return [shard_of(model, Layout(1, pp), rank) for rank in range(pp)]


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
    [whole] = stages(model_with(windows), 1)
    assert [(group.spec.window, len(group.layers)) for group in whole.cache.groups] == shape


def test_groups_are_cut_by_bytes_where_their_pages_differ():
    full = {"num_heads": 32, "num_kv_heads": 4, "head_dim": 512}
    sliding = {"num_heads": 32, "num_kv_heads": 16, "head_dim": 256}
    model = model_with(([1024] * 5 + [None]) * 10, full, sliding)
    [whole] = stages(model, 1)
    assert [len(group.layers) for group in whole.cache.groups] == [10] + [5] * 10
    assert kv_token_bytes(model, "bfloat16") == 2 * 2 * (10 * 4 * 512 + 50 * 16 * 256)


@pytest.mark.parametrize("pp", [1, 2, 3, 4, 7])
def test_a_stage_pays_only_for_its_own_layers_when_the_windows_are_all_in_the_last(pp):
    model = model_with([None] * 21 + [64] * 7)
    for shard in stages(model, pp):
        assert kv_token_bytes(model, "bfloat16", shard) == len(shard.layers) * LAYER_BYTES


@pytest.mark.parametrize(
    ("windows", "partitions"),
    [
        ([None] * 8, [[None]]),
        ([8, None] * 4, [[None, 8]]),
        ([8] * 4 + [None] * 4, [[None], [8]]),
        ([None] * 5 + [8] * 3, [[None], [None, 8], [8]]),
    ],
)
def test_stages_with_like_groups_share_their_block_tables(windows, partitions):
    found = shard_of(model_with(windows), Layout(2, 4), 0).cache.partitions
    assert [[spec.window for spec in specs] for specs in found] == partitions


def test_each_layer_of_any_stage_has_a_place_of_its_own_and_little_is_wasted():
    for seed in range(300):
        draw = random.Random(seed)
        windows = draw.choices(
            [None, 8, 64], [draw.random() for _ in range(3)], k=draw.randint(1, 40)
        )
        model = model_with(windows)
        for shard in stages(model, draw.randint(1, min(len(windows), 5))):
            room = kv_token_bytes(model, "bfloat16", shard)
            assert 12 * room <= 13 * len(shard.layers) * LAYER_BYTES, seed
            groups, slots = shard.cache.groups, shard.cache.slots
            assert sorted(slots) == list(shard.layers), seed
            assert len(set(slots.values())) == len(shard.layers), seed
            for layer, slot in slots.items():
                assert groups[slot.group].spec.window == windows[layer], seed
                assert slot.layer * LAYER_BYTES < room / len(groups), seed


@pytest.mark.parametrize("kv", ["int8", "fp8"])
def test_quantised_pages_of_unlike_heads_fill_the_same_blocks_at_about_half_the_size(kv):
    full = {"num_heads": 32, "num_kv_heads": 4, "head_dim": 512}
    sliding = {"num_heads": 32, "num_kv_heads": 16, "head_dim": 256}
    exact = model_with(([1024] * 5 + [None]) * 10, full, sliding)
    model = exact.with_kv_quantization(kv)
    assert 64 * kv_token_bytes(model, "float32") == 33 * kv_token_bytes(exact, "bfloat16")
