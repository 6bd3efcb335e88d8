"""Qwen3.5: the gated delta rule in most layers and gated attention in the rest, dense or not."""

from dataclasses import replace
from typing import Literal

from msgspec import structs

from splitserve.errors import ModelError
from splitserve.models.families.base import WRAPPED_PREFIXES, Count, Parameter, Size, divide
from splitserve.models.families.experts import (
    fused,
    one_by_one,
    routing,
    shared_expert,
    with_experts,
)
from splitserve.models.families.llama import QWEN3, LlamaLikeConfig
from splitserve.models.layers.delta_rule import DeltaRuleSpec
from splitserve.models.layers.experts import ExpertsSpec
from splitserve.models.layers.layer import LayerNorms, LayerSpec, LayerStack
from splitserve.models.layers.mlp import MLPSpec
from splitserve.models.layers.norm import NormSpec
from splitserve.models.spec import ModelSpec


class Qwen35Config(LlamaLikeConfig, frozen=True, kw_only=True):
    vocab_size: Size = 248320
    intermediate_size: Size = 12288
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Size = 32768
    attention_bias: bool = False
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    # Only the published values are supported.
    hidden_act: Literal["silu", "swish"] = "silu"
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] = "silu"

    def spec(self) -> ModelSpec:
        # The sections share positions between an image's axes. For text, all are the same.
        rope, bias = structs.replace(self.given_rope, mrope_section=None), self.attention_bias
        plain = structs.replace(self, layer_types=None, rope_scaling=None, rope_parameters=rope)
        model = plain._spec(None, qkv_bias=bias, out_bias=bias, qk_norm=True)
        norm, first = NormSpec(kind="rms", eps=self.rms_norm_eps, offset=1.0), model.layers[0]
        attention, delta = structs.replace(first.mixer, qk_norm=norm, gated=True), self._delta()
        every = self.full_attention_interval
        layers = (
            LayerSpec(delta if is_linear else attention, first.ffn, LayerNorms(norm))
            for is_linear in self._layers_of("linear_attention", lambda n: (n + 1) % every > 0)
        )
        return structs.replace(model, layers=LayerStack.of(layers), final_norm=norm)

    def _delta(self) -> DeltaRuleSpec:
        divide(self, "linear_num_value_heads", "linear_num_key_heads")
        if self.linear_value_head_dim % 2:
            raise ModelError(f"linear_value_head_dim is {self.linear_value_head_dim}, and not even")
        return DeltaRuleSpec(
            num_heads=self.linear_num_key_heads,
            num_value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            conv_size=self.linear_conv_kernel_dim,
            eps=self.rms_norm_eps,
        )

    def _rotating(self, head_dim: int, *factors: float) -> int:
        return int(head_dim * (factors[0] if factors else 0.25))


class Qwen35MoeConfig(Qwen35Config, frozen=True, kw_only=True):
    hidden_size: Size = 2048
    num_hidden_layers: Count = 40
    num_key_value_heads: Count | None = 2
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    num_experts: Count = 256
    num_experts_per_tok: Count = 8
    norm_topk_prob: Literal[True] = True

    def spec(self) -> ModelSpec:
        experts = ExpertsSpec(
            routing=routing(self.num_experts, self.num_experts_per_tok),
            size=self.moe_intermediate_size,
            activation="silu",
            shared=MLPSpec(
                size=self.shared_expert_intermediate_size, activation="silu", gated=True
            ),
            shared_gate=True,
        )
        return with_experts(super().spec(), experts)


QWEN3_5 = replace(
    QWEN3,
    config=Qwen35Config,
    architectures=("Qwen3_5ForCausalLM", "Qwen3_5TextModel"),
    prefixes=WRAPPED_PREFIXES,
    modules={
        **QWEN3.modules,
        "attention_gate": "self_attn.q_proj",
        **dict.fromkeys(("delta_query", "delta_key", "delta_value"), "linear_attn.in_proj_qkv"),
        "delta_gate": "linear_attn.in_proj_z",
        "delta_beta": "linear_attn.in_proj_b",
        "delta_decay": "linear_attn.in_proj_a",
        **dict.fromkeys(("query_conv", "key_conv", "value_conv"), "linear_attn.conv1d"),
        "log_rate": Parameter("linear_attn.A_log"),
        "decay_bias": Parameter("linear_attn.dt_bias"),
        "delta_norm": "linear_attn.norm",
        "delta_out": "linear_attn.out_proj",
    },
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    config=Qwen35MoeConfig,
    architectures=("Qwen3_5MoeForCausalLM", "Qwen3_5MoeTextModel"),
    modules={
        **QWEN3_5.modules,
        **shared_expert("mlp.shared_expert"),
        "shared_router": "mlp.shared_expert_gate",
    },
    experts=(fused("mlp"), one_by_one("mlp", "gate_proj", "up_proj", "down_proj")),
)
