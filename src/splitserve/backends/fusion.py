"""Replacing patterns of small ops with the larger ones that kernels implement.

A back end picks its rules. Each returns the op that it was given if its pattern is not there.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from splitserve.backends.graph import run_order
from splitserve.models import ops
from splitserve.models.layers.base import WeightSpec
from splitserve.models.ops import Op


class AcrossHeads(NamedTuple):
    """The queries' and the keys' `NormAcrossHeads`."""

    query_width: int
    key_width: int
    repeated_keys: int


class FusedAttention(Op):
    """The projections of `x`, any RMS norms of the heads, any RoPE, attention, and any gate."""

    x: Op
    query: WeightSpec
    key: WeightSpec | None  # None if it only reads an earlier layer's pages
    value: WeightSpec | None  # None with a key: the values are that projection's result too
    params: ops.AttentionParams
    frequencies: tuple[float, ...] | None
    query_norm: WeightSpec | None
    key_norm: WeightSpec | None
    norm_eps: float
    across_heads: AcrossHeads | None = None  # None if each head has a norm of its own, or none
    sinks: WeightSpec | None = None
    gate: WeightSpec | None = None
    value_norm: bool = False  # of each head, with `norm_eps` and no weight


class FusedActivation(Op):
    """`activation(gate(x)) * up(x)`, or `activation(up(x))` with no gate."""

    x: Op
    gate: WeightSpec | None
    up: WeightSpec
    kind: ops.ActivationKind


class FusedLinearAdd(Op):
    """`residual + all_reduce(linear(x))`."""

    residual: Op
    x: Op
    weight: WeightSpec


def fuse(output: Op, *rules: Callable[[Op], Op]) -> Op:
    """A rule sees an op whose inputs are already fused."""
    fused: dict[Op, Op] = {}
    for op in run_order(output):
        fused[op] = replace(op, **{name: fused[source] for name, source in op.inputs.items()})
        for rule in rules:
            fused[op] = rule(fused[op])
    return fused[output]


def fuse_attention(op: Op) -> Op:
    if not isinstance(op, ops.PagedAttention):
        return op
    q, k, v, frequencies = op.query, op.key or op.query, op.value, None
    if isinstance(q, ops.Rope) and isinstance(k, ops.Rope) and q.frequencies == k.frequencies:
        frequencies, q, k = q.frequencies, q.x, k.x
    q_norm, k_norm, eps, across = None, None, 0.0, None
    match q, k:
        case ops.Norm(kind="rms") as q, ops.Norm(kind="rms") as k if q.eps == k.eps:
            q_norm, k_norm, eps, q, k = q.weight, k.weight, q.eps, q.x, k.x
        case ops.NormAcrossHeads() as q, ops.NormAcrossHeads() as k if q.eps == k.eps:
            across = AcrossHeads(q.width, k.width, k.repeated)
            q_norm, k_norm, eps, q, k = q.weight, k.weight, q.eps, q.x, k.x
    match v:
        case ops.Norm(x, weight, "rms", its_eps) if its_eps == eps and not weight.stored:
            v = x
    if not isinstance(q, ops.Linear):
        return op
    weights = {p: p.weight for p in (k, v, op.gate) if isinstance(p, ops.Linear) and p.x is q.x}
    if not all(part is None or part in weights for part in (k, v, op.gate)):
        return op
    key, value, gate = (weights[p] if isinstance(p, ops.Linear) else None for p in (k, v, op.gate))
    return FusedAttention(
        q.x,
        q.weight,
        key if op.key else None,
        None if v is k else value,
        op.params,
        frequencies,
        q_norm,
        k_norm if op.key else None,
        eps,
        across,
        op.sinks,
        gate,
        value_norm=v is not op.value,
    )


def fuse_activation(op: Op) -> Op:
    match op:
        case ops.Activation(ops.Linear(x, up), kind):
            return FusedActivation(x, None, up, kind)
        case ops.Multiply(FusedActivation(x, None, gate, kind), ops.Linear(y, up)) if x is y:
            return FusedActivation(x, gate, up, kind)
    return op


def fuse_linear_add(op: Op) -> Op:
    match op:
        case ops.Add(residual, ops.AllReduce(ops.Linear(x, weight))):
            return FusedLinearAdd(residual, x, weight)
    return op
