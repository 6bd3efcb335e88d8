"""Recording attention over paged keys and values."""

from splitserve.backends.cpu._native import KVFormat, Norm, OperandBuffer, RowBuffer
from splitserve.backends.cpu.recording import AnyBuffer, Recording
from splitserve.backends.fusion import AcrossHeads, FusedAttention


def record_attention(
    rec: Recording, op: FusedAttention, per_logit_row: bool, x: AnyBuffer
) -> OperandBuffer:
    layer, cache, heads, group_size, scale = op.params
    slot, projected = (
        rec.setup.cache_slot(layer),
        rec.project_all(x, rec.weights.matrices(op.query)),
    )
    output = rec.operands(len(heads) * cache.head_dim, per_logit_row)
    query_norm, key_norm = map(rec.weights.vector, (op.query_norm, op.key_norm))
    if op.across_heads:
        _norm_across_heads(rec, projected, query_norm, key_norm, op.across_heads, op.norm_eps)
        query_norm = key_norm = []
    rec.program.attend(
        projected,
        rec.rotations(op.frequencies, x.per_logit_row) if op.frequencies else None,
        output,
        kv=rec.setup.kv_of(slot.group),
        format=KVFormat[cache.quantization or "exact"],
        layer=slot.layer,
        cache_group=slot.group,
        cache_groups=slot.groups,
        heads=len(heads),
        head_dim=cache.head_dim,
        group_size=group_size,
        group_offset=op.params.group_offset,
        scale=scale,
        has_keys=op.key is not None,
        has_values=op.value is not None,
        has_gates=op.gate is not None,
        query_norm=query_norm,
        key_norm=key_norm,
        value_norm=op.value_norm,
        norm_epsilon=op.norm_eps,
        sinks=rec.weights.vector(op.sinks),
    )
    return output


def _norm_across_heads(
    rec: Recording,
    projected: RowBuffer,
    query_norm: list[float],
    key_norm: list[float],
    across: AcrossHeads,
    eps: float,
) -> None:
    first_key, squares = len(query_norm), rec.rows(2, projected.per_logit_row)
    counted = [(0, first_key), (first_key + across.repeated_keys, first_key + len(key_norm))]
    rec.program.sum_squares(projected, counted, squares)
    rec.all_reduce(squares)
    halves = (0, query_norm, across.query_width), (first_key, key_norm, across.key_width)
    for index, (first, weight, width) in enumerate(halves):
        norm = Norm(weight, [], eps, False)
        rec.program.normalise_columns(projected, first, norm, squares, index, width)
