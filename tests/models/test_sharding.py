import itertools
import random

import numpy as np
import pytest

from splitserve.config.parallel import Layout
from splitserve.models.layers.base import by_name
from splitserve.models.sharding import reshard, shard_of
from tests.models.specs import dense_model
from tests.models.test_cache_groups import model_with


def random_model(draw):
    kv_heads = draw.randint(1, 8)
    return dense_model(
        vocab_size=draw.randint(100, 3000),
        hidden_size=64,
        mlp_size=draw.randint(40, 3000),
        num_layers=draw.randint(1, 9),
        num_heads=kv_heads * draw.randint(1, 5),
        num_kv_heads=kv_heads,
        head_dim=16,
        max_positions=64,
    )


def random_layout(draw, model):
    return Layout(draw.randint(1, model.num_heads), draw.randint(1, model.num_layers))


def random_hybrid(draw):
    """Its layers with a window have heads of their own."""
    heads = [random_model(draw).layers[0].mixer for _ in range(2)]
    full, sliding = (
        {"num_heads": each.num_heads, "num_kv_heads": each.num_kv_heads, "head_dim": size}
        for each, size in zip(heads, draw.choices([8, 16, 24], k=2), strict=True)
    )
    return model_with(draw.choices([None, 8, 64], k=draw.randint(1, 12)), full, sliding)


def pages(group):
    """What a rank's block should hold: the number of each (layer, KV head) in the whole model."""
    return np.add.outer(np.array(group.layers) * 100, np.array(group.heads))


@pytest.mark.parametrize("make_model", [random_model, random_hybrid])
def test_resharding_writes_every_destination_page_exactly_once_with_the_right_contents(make_model):
    for seed in range(300):
        draw = random.Random(seed)
        model = make_model(draw)
        source, target = random_layout(draw, model), random_layout(draw, model)
        for rank in draw.sample(range(target.size), min(target.size, 12)):
            overlaps = reshard(model, source, target, rank)
            for number, group in enumerate(shard_of(model, target, rank).cache.groups):
                right = pages(group)
                got, writes = np.full_like(right, -1), np.zeros_like(right)
                for theirs, ours in (each for each in overlaps if each.target.group == number):
                    held = pages(theirs.shard.cache.groups[theirs.group])
                    here = np.ix_(ours.layers, ours.heads)
                    piece = held[np.ix_(theirs.layers, theirs.heads)]
                    assert piece.shape == got[here].shape
                    got[here] = piece
                    writes[here] += 1
                assert np.array_equal(got, right), seed
                assert (writes == 1).all(), seed


def test_shards_tile_the_model_and_hold_the_kv_heads_that_they_read():
    for seed in range(300):
        draw = random.Random(seed)
        model = random_model(draw)
        layout = random_layout(draw, model)
        shards = [shard_of(model, layout, rank) for rank in range(layout.size)]
        group, stages = shards[: layout.tp], shards[:: layout.tp]
        layer, attention = model.layers[0], model.layers[0].mixer
        weights = [by_name(*layer.weights(shard.tp)) for shard in group]
        for parts, total in (
            ([w["query"].outputs for w in weights], attention.num_heads * 16),
            ([w["up"].outputs for w in weights], layer.ffn.size),
            ([shard.vocab for shard in group], model.vocab_size),
            ([shard.layers for shard in stages], model.num_layers),
        ):
            assert all(parts), seed
            assert list(itertools.chain(*parts)) == list(range(total)), seed
        for shard, w in zip(group, weights, strict=True):
            [kv] = shard.cache.groups
            heads = {column // 16 for column in w["query"].outputs}
            assert {head // attention.group_size for head in heads} == set(kv.heads)
            assert {column // 16 for column in w["key"].outputs} == set(kv.heads)
            assert w["attention_out"].inputs == w["query"].outputs
            assert w["down"].inputs == w["gate"].outputs == w["up"].outputs
        assert sum(shard.samples for shard in shards) == 1
