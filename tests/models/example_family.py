"""Qwen2 with experts: what a new family's file looks like. The product does not have this one."""

from dataclasses import replace
from typing import Literal

from msgspec import structs

from splitserve.models.families.base import Count, Size, activation
from splitserve.models.families.experts import (
    fused,
    one_by_one,
    routing,
    shared_expert,
    with_experts,
)
from splitserve.models.families.llama import QWEN2, Qwen2Config
from splitserve.models.layers.experts import ExpertsSpec
from splitserve.models.layers.mlp import MLPSpec
from splitserve.models.spec import ModelSpec


class Qwen2MoeConfig(Qwen2Config, frozen=True, kw_only=True):
    hidden_size: Size = 2048
    intermediate_size: Size = 5632
    num_hidden_layers: Count = 24
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 16
    moe_intermediate_size: Size = 1408
    shared_expert_intermediate_size: Size = 5632
    num_experts: Count = 60
    num_experts_per_tok: Count = 4
    norm_topk_prob: bool = False
    mlp_only_layers: list[int] | None = None
    # Only the published values are supported.
    qkv_bias: Literal[True] = True
    use_sliding_window: Literal[False] = False
    decoder_sparse_step: Literal[1] = 1

    def spec(self) -> ModelSpec:
        kind, plain = (
            activation(self.hidden_act),
            routing(self.num_experts, self.num_experts_per_tok),
        )
        experts = ExpertsSpec(
            routing=structs.replace(plain, renormalise=self.norm_topk_prob),
            size=self.moe_intermediate_size,
            activation=kind,
            shared=MLPSpec(size=self.shared_expert_intermediate_size, activation=kind, gated=True),
            shared_gate=True,
        )
        return with_experts(super().spec(), experts, self.mlp_only_layers or ())


QWEN2_MOE = replace(
    QWEN2,
    config=Qwen2MoeConfig,
    architectures=("Qwen2MoeForCausalLM", "Qwen2MoeModel"),
    modules={
        **QWEN2.modules,
        **shared_expert("mlp.shared_expert"),
        "shared_router": "mlp.shared_expert_gate",
    },
    experts=(one_by_one("mlp", "gate_proj", "up_proj", "down_proj"), fused("mlp")),
)
