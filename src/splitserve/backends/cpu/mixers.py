"""Recording latent attention and the gated delta rule."""

from splitserve.backends.cpu._native import KVFormat, OperandBuffer
from splitserve.backends.cpu.graph import FusedLatentAttention
from splitserve.backends.cpu.recording import AnyBuffer, Recording
from splitserve.models.ops import GatedDeltaRule


def record_latent_attention(
    rec: Recording, op: FusedLatentAttention, per_logit_row: bool, x: AnyBuffer, query_x: AnyBuffer
) -> OperandBuffer:
    params, weights = op.params, rec.weights
    slot, width = rec.setup.cache_slot(params.layer), len(op.value_up.outputs)
    [key_up], [value_up] = weights.matrices(op.key_up), weights.matrices(op.value_up)
    output = rec.operands(width, per_logit_row)
    rec.program.attend_latent(
        rec.project_all(x, weights.matrices(op.latent)),
        rec.project_all(query_x, weights.matrices(op.query)),
        rec.rotations(params.frequencies),
        output,
        kv=rec.setup.kv_of(slot.group),
        layer=slot.layer,
        cache_group=slot.group,
        format=KVFormat[params.cache.quantization or "exact"],
        key_up=key_up,
        value_up=value_up,
        heads=params.heads,
        value_dim=width // params.heads,
        scale=params.scale,
        rope_scale=params.rope_scale,
        norm=weights.vector(op.latent_norm),
        norm_epsilon=op.norm_eps,
    )
    return output


def record_delta_rule(rec: Recording, op: GatedDeltaRule, x: AnyBuffer) -> OperandBuffer:
    params, vector = op.params, rec.weights.vector
    slot, output = rec.setup.cache_slot(params.layer), rec.operands(len(op.value.outputs), False)
    rec.program.apply_delta_rule(
        rec.project_all(x, rec.weights.matrices(op.query)),
        output,
        kv=rec.setup.kv_of(slot.group),
        layer=slot.layer,
        cache_group=slot.group,
        key_dim=params.cache.key_dim,
        conv_size=params.cache.conv_size,
        taps=vector(op.query_conv) + vector(op.key_conv) + vector(op.value_conv),
        log_rates=vector(op.log_rate),
        decay_bias=vector(op.decay_bias),
        norm=vector(op.norm),
        norm_epsilon=params.eps,
    )
    return output
