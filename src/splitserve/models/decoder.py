"""The one decoder. Families differ in their `ModelSpec` and their tensor names, not here."""

from splitserve.models.ops import LogitRows, Op, StageInput
from splitserve.models.sharding import Shard
from splitserve.models.spec import ModelSpec


def forward_graph(model: ModelSpec, shard: Shard) -> Op:
    """One rank's part of the forward pass: to the logits, or to the next stage's residual."""
    tp = shard.tp
    x = model.embedding.embed(tp) if shard.is_first_stage else StageInput()
    # An op of its own, since the residual may be overwritten.
    embedded = model.embedding.embed(tp) if model.has_per_layer_inputs else None
    for index in shard.layers:
        x = model.layers[index].forward(x, tp.at(index), embedded)
    if not shard.is_last_stage:
        return x
    x = LogitRows(x)
    if norm := model.final_norm:
        x = norm.forward(x, norm.weight("final_norm", tp))
    return model.embedding.logits(x, tp)
