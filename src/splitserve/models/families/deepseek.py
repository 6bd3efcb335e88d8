"""DeepSeek-V3, R1 and Kimi K2: latent attention, and grouped routing beside a shared expert."""

from dataclasses import replace
from typing import Literal

from msgspec import structs

from splitserve.errors import ModelError
from splitserve.models.families.base import (
    WRAPPED_PREFIXES,
    Count,
    CountOrZero,
    Parameter,
    Size,
    activation,
    divide,
)
from splitserve.models.families.experts import (
    fused,
    one_by_one,
    routing,
    shared_expert,
    with_experts,
)
from splitserve.models.families.llama import LLAMA, LlamaLikeConfig
from splitserve.models.layers.experts import ExpertsSpec
from splitserve.models.layers.latent_attention import LatentAttentionSpec
from splitserve.models.layers.layer import LayerStack
from splitserve.models.layers.mlp import MLPSpec
from splitserve.models.layers.norm import NormSpec
from splitserve.models.layers.rope import Positive, yarn_gain
from splitserve.models.routing import Routing
from splitserve.models.spec import ModelSpec

_LOW_RANK_NORM = NormSpec(kind="rms", eps=1e-6)  # whatever `rms_norm_eps` is


class DeepseekV3Config(LlamaLikeConfig, frozen=True, kw_only=True):
    vocab_size: Size = 129280
    hidden_size: Size = 7168
    intermediate_size: Size = 18432
    num_hidden_layers: Count = 61
    num_attention_heads: Count = 128
    max_position_embeddings: Size = 4096
    kv_lora_rank: Count = 512
    q_lora_rank: Size | None = 1536
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool | None = True
    attention_bias: bool = False
    first_k_dense_replace: CountOrZero = 3
    moe_intermediate_size: Size = 2048
    n_routed_experts: Count = 256
    num_local_experts: Count | None = None  # another spelling, which wins
    n_shared_experts: CountOrZero = 1
    num_experts_per_tok: Count = 8
    n_group: Count = 8
    topk_group: Count = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: Positive = 2.5
    # Only the published values are supported.
    sliding_window: None = None
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1
    index_topk: None = None  # sparse attention

    def spec(self) -> ModelSpec:
        dense = structs.replace(self, head_dim=self.qk_rope_head_dim)._spec(None)
        layer = structs.replace(dense.layers[0], mixer=self._mixer())
        dense = structs.replace(dense, layers=LayerStack.of([layer] * dense.num_layers))
        size, kind = self.moe_intermediate_size, activation(self.hidden_act)
        shared = MLPSpec(size=size * self.n_shared_experts, activation=kind, gated=True)
        experts = ExpertsSpec(
            routing=self._routing(),
            size=size,
            activation=kind,
            shared=shared if shared.size else None,
        )
        return with_experts(dense, experts, range(self.first_k_dense_replace))

    def _mixer(self) -> LatentAttentionSpec:
        given, gain = self.given_rope, 1.0
        rotary = self.rotary(self.qk_rope_head_dim, self.max_position_embeddings)
        if given.kind != "default" and given.mscale_all_dim:
            gain = yarn_gain(given.factor or 1, given.mscale_all_dim)
        return LatentAttentionSpec(
            num_heads=self.num_attention_heads,
            rank=self.kv_lora_rank,
            query_rank=self.q_lora_rank,
            key_dim=self.qk_nope_head_dim,
            value_dim=self.v_head_dim,
            rope=rotary.within_a_wider_head().rope,
            interleaved=bool(self.rope_interleave),
            scale=(self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5 * gain**2,
            norm=_LOW_RANK_NORM,
            bias=self.attention_bias,
        )

    def _routing(self) -> Routing:
        count = "num_local_experts" if self.num_local_experts else "n_routed_experts"
        each, top_k = divide(self, count, "n_group"), self.num_experts_per_tok
        if each < 2 or not top_k / each <= self.topk_group <= self.n_group:
            raise ModelError(
                f"topk_group is {self.topk_group} of {self.n_group} groups of {each} experts; a "
                f"group needs two experts, and the groups that are kept need {top_k} between them"
            )
        return structs.replace(
            routing(getattr(self, count), top_k),
            scoring="sigmoid",
            correction_bias=True,
            groups=self.n_group,
            top_groups=self.topk_group,
            renormalise=bool(self.norm_topk_prob),
            scale=self.routed_scaling_factor,
        )


_BIAS = {"correction_bias": Parameter("mlp.gate.e_score_correction_bias")}

DEEPSEEK_V3 = replace(
    LLAMA,
    config=DeepseekV3Config,
    architectures=("DeepseekV3ForCausalLM", "DeepseekV3Model"),
    default_eos=1,
    prefixes=WRAPPED_PREFIXES,
    layers_alias="blocks.",  # as transformers saves Kimi K2.5
    mtp_module="eh_proj",
    published_code="modeling_deepseek.DeepseekV3ForCausalLM",
    modules={
        **LLAMA.modules,
        **shared_expert("mlp.shared_experts"),
        "query_rope": "self_attn.q_proj",
        "query_down": "self_attn.q_a_proj",
        "query_down_norm": "self_attn.q_a_layernorm",
        **dict.fromkeys(("query_up", "query_rope_up"), "self_attn.q_b_proj"),
        **dict.fromkeys(("latent", "key_rope"), "self_attn.kv_a_proj_with_mqa"),
        "latent_norm": "self_attn.kv_a_layernorm",
        **dict.fromkeys(("key_up", "value_up"), "self_attn.kv_b_proj"),
    },
    experts=(
        one_by_one("mlp", "gate_proj", "up_proj", "down_proj", **_BIAS),
        fused("mlp", **_BIAS),
    ),
)
