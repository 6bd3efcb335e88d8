"""The work of each pipeline stage's busiest rank."""

from dataclasses import dataclass

from splitserve.config.parallel import Layout
from splitserve.models.layers.base import Flops, TPShard
from splitserve.models.layers.layer import LayerSpec
from splitserve.models.sharding import check_layout, shard_of
from splitserve.models.spec import ModelSpec


@dataclass(frozen=True)
class StageWork:
    """Each is summed over the stage's layers."""

    layers: int
    token_flops: int
    pair_flops: int  # for each token and each position that it attends to
    kv_values: int  # cached for each position
    logit_flops: int  # for each row; none but on the last stage


def stage_work(model: ModelSpec, layout: Layout) -> list[StageWork]:
    check_layout(model, layout)
    ranks = [TPShard(model.hidden_size, layout.tp, rank) for rank in range(layout.tp)]
    by_layer = {layer: _layer_work(layer, ranks) for layer in model.layers.distinct}
    logit_flops = max(model.embedding.flops(rank).token for rank in ranks)
    stages = []
    for stage in range(layout.pp):
        shard = shard_of(model, layout, stage * layout.tp)
        layers = [by_layer[model.layers[index]] for index in shard.layers]
        token, pair, kv = map(sum, zip(*layers, strict=True))
        stages.append(StageWork(len(layers), token, pair, kv, logit_flops * shard.is_last_stage))
    return stages


def _layer_work(layer: LayerSpec, ranks: list[TPShard]) -> tuple[int, int, int]:
    """Ranks meet after the mixer and after the ffn, so each goes at its slowest rank's pace."""
    mixer, ffn = (
        Flops(*map(max, zip(*map(part.flops, ranks), strict=True)))
        for part in (layer.mixer, layer.ffn)
    )
    kv_heads = max(len(layer.mixer.kv_heads(rank)) for rank in ranks)
    return mixer.token + mixer.kv + ffn.token, mixer.pair, kv_heads * layer.mixer.cache.token_values
