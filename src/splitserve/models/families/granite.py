"""Granite: Llama's layers with four multipliers, and with an MLP or experts."""

from dataclasses import replace
from typing import Annotated

import msgspec
from msgspec import structs

from splitserve.models.families.base import Count, ExpertsForm, activation
from splitserve.models.families.experts import fused, routing, with_experts
from splitserve.models.families.llama import LLAMA, LlamaConfig
from splitserve.models.layers.attention import AttentionSpec
from splitserve.models.layers.experts import ExpertsSpec
from splitserve.models.layers.layer import LayerNorms, LayerStack
from splitserve.models.layers.norm import NormSpec
from splitserve.models.spec import ModelSpec

_Multiplier = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]


class GraniteConfig(LlamaConfig, frozen=True, kw_only=True):
    embedding_multiplier: _Multiplier = 1.0
    residual_multiplier: _Multiplier = 1.0
    attention_multiplier: _Multiplier = 1.0
    logits_scaling: _Multiplier = 1.0

    def spec(self) -> ModelSpec:
        """The residual is held divided by `residual_multiplier`, so that sums need no multiplier.

        Only RMS norms read it, and they give the same result once their epsilon is scaled too.
        """
        plain, divisor = super().spec(), self.residual_multiplier
        norm = NormSpec(kind="rms", eps=self.rms_norm_eps / divisor**2)
        mixer = plain.layers[0].mixer
        assert isinstance(mixer, AttentionSpec)
        scale = mixer.scale * mixer.head_dim**0.5 * self.attention_multiplier
        layer = structs.replace(
            plain.layers[0], mixer=structs.replace(mixer, scale=scale), norms=LayerNorms(norm)
        )
        return structs.replace(
            plain,
            embedding=structs.replace(plain.embedding, scale=self.embedding_multiplier / divisor),
            layers=LayerStack.of([layer] * plain.num_layers),
            final_norm=structs.replace(norm, multiplier=1 / self.logits_scaling),
        )


class GraniteMoeConfig(GraniteConfig, frozen=True, kw_only=True):
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def spec(self) -> ModelSpec:
        experts = ExpertsSpec(
            routing=routing(self.num_local_experts, self.num_experts_per_tok),
            size=self.intermediate_size,
            activation=activation(self.hidden_act),
        )
        return with_experts(super().spec(), experts)


_PUBLISHED = {
    "router": "block_sparse_moe.router.layer",
    "expert_gate": "block_sparse_moe.input_linear",
    "expert_up": "block_sparse_moe.input_linear",
    "expert_down": "block_sparse_moe.output_linear",
}

GRANITE = replace(LLAMA, config=GraniteConfig, architectures=("GraniteForCausalLM", "GraniteModel"))
GRANITE_MOE = replace(
    LLAMA,
    config=GraniteMoeConfig,
    architectures=("GraniteMoeForCausalLM", "GraniteMoeModel"),
    experts=(ExpertsForm(_PUBLISHED), fused("block_sparse_moe", router="block_sparse_moe.router")),
)
