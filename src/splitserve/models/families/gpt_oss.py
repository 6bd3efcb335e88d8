"""gpt-oss: attention with sinks and alternating windows, and experts with a clamped SwiGLU."""

from dataclasses import replace

from msgspec import structs

from splitserve.models.families.base import Count, Epsilon, Parameter, Size
from splitserve.models.families.experts import fused, routing, with_experts
from splitserve.models.families.llama import LLAMA, LlamaLikeConfig
from splitserve.models.layers.experts import ExpertsSpec
from splitserve.models.layers.rope import Positive, RopeParameters
from splitserve.models.ops import ClampedSwiGLU
from splitserve.models.spec import ModelSpec

_YARN = RopeParameters("yarn", factor=32.0, original_max_position_embeddings=4096, truncate=False)


class GptOssConfig(LlamaLikeConfig, frozen=True, kw_only=True):
    vocab_size: Size = 201088
    hidden_size: Size = 2880
    intermediate_size: Size = 2880
    num_hidden_layers: Count = 36
    num_attention_heads: Count = 64
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Size = 131072
    rope_theta: Positive = 150000.0
    rms_norm_eps: Epsilon = 1e-5
    sliding_window: Size | None = 128
    attention_bias: bool = True
    num_local_experts: Count = 128
    num_experts: Count | None = None  # another spelling, which wins
    num_experts_per_tok: Count = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    def spec(self) -> ModelSpec:
        layers, bias = range(self.num_hidden_layers), self.attention_bias
        alternating = ["full_attention" if layer % 2 else "sliding_attention" for layer in layers]
        filled = structs.replace(
            self,
            layer_types=self.layer_types or alternating,
            rope_parameters=self.rope_parameters or _YARN,
        )
        experts = ExpertsSpec(
            routing=routing(self.num_experts or self.num_local_experts, self.num_experts_per_tok),
            size=self.intermediate_size,
            activation=ClampedSwiGLU(self.swiglu_alpha, self.swiglu_limit),
            bias=True,
            router_bias=True,
        )
        dense = filled._spec(self.sliding_window, qkv_bias=bias, out_bias=bias, sinks=True)
        return with_experts(dense, experts)


GPT_OSS = replace(
    LLAMA,
    config=GptOssConfig,
    architectures=("GptOssForCausalLM", "GptOssModel"),
    default_eos=None,
    modules={**LLAMA.modules, "sinks": Parameter("self_attn.sinks")},
    experts=(replace(fused("mlp", router="mlp.router"), transposed=True, interleaved=True),),
)
