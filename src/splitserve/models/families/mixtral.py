"""Mixtral, and MiniMax-M2, which adds sigmoid routing, partial RoPE and norms across heads."""

from dataclasses import replace
from typing import Literal

from msgspec import structs

from splitserve.models.families.base import Count, Epsilon, Parameter, Size, activation
from splitserve.models.families.experts import fused, one_by_one, routing, with_experts
from splitserve.models.families.llama import LLAMA, QWEN3, LlamaLikeConfig, MistralConfig
from splitserve.models.layers.experts import ExpertsSpec
from splitserve.models.layers.rope import Positive
from splitserve.models.spec import ModelSpec


class MixtralConfig(MistralConfig, frozen=True, kw_only=True):
    rope_theta: Positive = 1e6
    rms_norm_eps: Epsilon = 1e-5
    sliding_window: Size | None = None
    layer_types: None = None  # every layer has the window
    num_local_experts: Count = 8
    num_experts: Count | None = None  # another spelling, which wins
    num_experts_per_tok: Count = 2

    def spec(self) -> ModelSpec:
        experts = ExpertsSpec(
            routing=routing(self.num_experts or self.num_local_experts, self.num_experts_per_tok),
            size=self.intermediate_size,
            activation=activation(self.hidden_act),
        )
        return with_experts(super().spec(), experts)


class MiniMaxM2Config(LlamaLikeConfig, frozen=True, kw_only=True):
    vocab_size: Size = 200064
    hidden_size: Size = 3072
    intermediate_size: Size = 1536
    num_hidden_layers: Count = 62
    num_attention_heads: Count = 48
    num_key_value_heads: Count | None = 8
    head_dim: Count = 128
    max_position_embeddings: Size = 196608
    rope_theta: Positive = 5e6
    rotary_dim: Count | None = None
    num_local_experts: Count = 256
    num_experts: Count | None = None
    num_experts_per_tok: Count = 8
    # Only the published values are supported.
    sliding_window: None = None
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    use_routing_bias: Literal[True] = True
    scoring_func: Literal["sigmoid"] = "sigmoid"
    shared_intermediate_size: Literal[0] = 0

    def spec(self) -> ModelSpec:
        plain = routing(self.num_experts or self.num_local_experts, self.num_experts_per_tok)
        experts = ExpertsSpec(
            routing=structs.replace(plain, scoring="sigmoid", correction_bias=True),
            size=self.intermediate_size,
            activation=activation(self.hidden_act),
        )
        return with_experts(self._spec(None, qk_norm=True, qk_norm_across_heads=True), experts)

    def _rotating(self, head_dim: int, *factors: float) -> int:
        return int(head_dim * factors[0]) if factors else self.rotary_dim or head_dim


_BLOCK, _MATRICES = "block_sparse_moe", ("w1", "w3", "w2")

MIXTRAL = replace(
    LLAMA,
    config=MixtralConfig,
    architectures=("MixtralForCausalLM", "MixtralModel"),
    experts=(one_by_one(_BLOCK, *_MATRICES), fused("mlp")),
)
MINIMAX_M2 = replace(
    QWEN3,
    config=MiniMaxM2Config,
    architectures=("MiniMaxM2ForCausalLM", "MiniMaxM2Model"),
    default_eos=200020,
    published_code="modeling_minimax_m2.MiniMaxM2ForCausalLM",
    experts=(
        one_by_one(
            _BLOCK, *_MATRICES, correction_bias=Parameter(f"{_BLOCK}.e_score_correction_bias")
        ),
        fused("mlp", correction_bias=Parameter("mlp.e_score_correction_bias")),
    ),
)
