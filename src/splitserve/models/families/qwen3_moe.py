"""Qwen3 with experts, in all of its layers or in some."""

from dataclasses import replace

from msgspec import structs

from splitserve.models.families.base import Count, Size, activation
from splitserve.models.families.experts import fused, one_by_one, routing, with_experts
from splitserve.models.families.llama import QWEN3, Qwen3Config
from splitserve.models.layers.experts import ExpertsSpec
from splitserve.models.spec import ModelSpec


class Qwen3MoeConfig(Qwen3Config, frozen=True, kw_only=True):
    hidden_size: Size = 2048
    intermediate_size: Size = 6144
    num_hidden_layers: Count = 24
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = None
    moe_intermediate_size: Size = 768
    num_experts: Count = 128
    num_local_experts: Count | None = None  # another spelling, which wins
    num_experts_per_tok: Count = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def spec(self) -> ModelSpec:
        plain = routing(self.num_local_experts or self.num_experts, self.num_experts_per_tok)
        experts = ExpertsSpec(
            routing=structs.replace(plain, renormalise=self.norm_topk_prob),
            size=self.moe_intermediate_size,
            activation=activation(self.hidden_act),
        )
        between = (i for i in range(self.num_hidden_layers) if (i + 1) % self.decoder_sparse_step)
        # In this family, transformers gives a window to every layer or to none.
        dense = Qwen3Config.spec(structs.replace(self, max_window_layers=0, layer_types=None))
        return with_experts(dense, experts, {*between, *(self.mlp_only_layers or ())})


QWEN3_MOE = replace(
    QWEN3,
    config=Qwen3MoeConfig,
    architectures=("Qwen3MoeForCausalLM", "Qwen3MoeModel"),
    experts=(one_by_one("mlp", "gate_proj", "up_proj", "down_proj"), fused("mlp")),
)
