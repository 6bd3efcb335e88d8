"""The graph that the kernels run, and which of its ops need every row of a step."""

from dataclasses import replace

from splitserve.backends import fusion
from splitserve.backends.graph import run_order
from splitserve.models import ops
from splitserve.models.decoder import forward_graph
from splitserve.models.layers.base import WeightSpec
from splitserve.models.ops import Op
from splitserve.models.sharding import Shard
from splitserve.models.spec import ModelSpec


class FusedActivationMultiply(Op):
    """`activation(linear(x)) * y`."""

    x: Op
    y: Op
    weight: WeightSpec
    kind: ops.ActivationKind


class FusedLatentAttention(Op):
    """`LatentAttention` with its four projections, and the RMS norm of the latent vector."""

    x: Op
    query_x: Op
    latent: WeightSpec
    key_rope: WeightSpec
    query: WeightSpec
    query_rope: WeightSpec
    key_up: WeightSpec
    value_up: WeightSpec
    latent_norm: WeightSpec
    norm_eps: float
    params: ops.LatentParams


def native_graph(model: ModelSpec, shard: Shard) -> Op:
    """The weights are packed to suit it."""
    return fusion.fuse(
        forward_graph(model, shard),
        fusion.fuse_attention,
        _fuse_latent_attention,
        fusion.fuse_activation,
        _fuse_activation_multiply,
        fusion.fuse_linear_add,
        _dispatch_before_norm,
    )


def writes_cache(op: Op) -> bool:
    if isinstance(op, fusion.FusedAttention):
        return op.key is not None
    return isinstance(op, FusedLatentAttention | ops.GatedDeltaRule)


def needed_for_all_rows(output: Op) -> set[Op]:
    """The ops that lead to the cache or to the next stage. The rest lead only to logits."""
    needed = set() if isinstance(output, ops.GatherLogits) else {output}
    for op in reversed(run_order(output)):
        if op in needed or writes_cache(op):
            needed.update(op.inputs.values())
    return needed


def _fuse_latent_attention(op: Op) -> Op:
    match op:
        case ops.LatentAttention(
            ops.Linear(query_x, query),
            ops.Linear(query_rope_x, query_rope),
            ops.Norm(ops.Linear(x, latent), norm, "rms", eps),
            ops.Linear(key_rope_x, key_rope),
        ) if query_x is query_rope_x and x is key_rope_x:
            matrices = latent, key_rope, query, query_rope, op.key_up, op.value_up
            return FusedLatentAttention(x, query_x, *matrices, norm, eps, op.params)
    return op


def _fuse_activation_multiply(op: Op) -> Op:
    match op:
        case ops.Multiply(fusion.FusedActivation(x, None, weight, kind), y):
            return FusedActivationMultiply(x, y, weight, kind)
    return op


def _dispatch_before_norm(op: Op) -> Op:
    """A norm gives operands, which are not laid out as rows. So its input is sent."""
    match op:
        case ops.Dispatch(ops.Norm(in_place=False) as norm):
            return replace(norm, x=ops.Dispatch(norm.x))
    return op
