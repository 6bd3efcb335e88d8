"""How much of a model one pipeline stage's busiest rank holds."""

from dataclasses import dataclass

from splitserve.config.parallel import Layout
from splitserve.models.sharding import check_layout, shard_of
from splitserve.models.spec import ModelSpec


@dataclass(frozen=True)
class StageWork:
    layers: int
    layer_weights: int  # in all its layers' matrices
    logit_weights: int  # none but on the last stage
    query_width: int  # summed over its layers
    kv_width: int  # likewise: a position's keys, or its values


def stage_work(model: ModelSpec, layout: Layout) -> list[StageWork]:
    check_layout(model, layout)
    ranks = [shard_of(model, layout, rank) for rank in range(layout.tp)]
    # Ranks meet after attention and after the MLP, so each part goes at its slowest rank's pace.
    queries = max(len(rank.heads) for rank in ranks) * model.head_dim
    keys = max(len(rank.kv_heads) for rank in ranks) * model.head_dim
    rows = 2 * (queries + keys) + (2 + model.gated_mlp) * max(len(rank.mlp) for rank in ranks)
    logit_weights = max(len(rank.vocab) for rank in ranks) * model.table_width
    stages = []
    for stage in range(layout.pp):
        layers = len(shard_of(model, layout, stage * layout.tp).layers)
        stages.append(
            StageWork(
                layers=layers,
                layer_weights=layers * rows * model.hidden_size,
                logit_weights=logit_weights if stage == layout.pp - 1 else 0,
                query_width=layers * queries,
                kv_width=layers * keys,
            )
        )
    return stages
