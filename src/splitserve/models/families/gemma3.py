"""Gemma 3: a norm at both ends of each branch, and a RoPE for each of its two kinds of layer."""

from dataclasses import replace
from typing import Annotated, Literal

import msgspec
from msgspec import structs

from splitserve.errors import ModelError
from splitserve.models.families.base import WRAPPED_PREFIXES, Count, Size, activation, divide
from splitserve.models.families.llama import QWEN3, LlamaLikeConfig
from splitserve.models.layers.attention import AttentionSpec
from splitserve.models.layers.embedding import EmbeddingSpec
from splitserve.models.layers.layer import LayerNorms, LayerSpec, LayerStack
from splitserve.models.layers.mlp import MLPSpec
from splitserve.models.layers.norm import NormSpec
from splitserve.models.layers.rope import Positive, RopeConfig, RopeParameters
from splitserve.models.spec import ModelSpec

_Cap = Annotated[float, msgspec.Meta(ge=1e-3, le=1e6)]


class GemmaLikeConfig(LlamaLikeConfig, frozen=True, kw_only=True):
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_attention_heads: Count = 8
    num_key_value_heads: Count = 4
    head_dim: Count = 256
    max_position_embeddings: Size = 131072
    hidden_activation: str = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    final_logit_softcapping: _Cap | None = None
    rope_interleaved: Literal[False] = False

    @property
    def _ropes(self) -> RopeParameters | None:
        given = self.rope_parameters
        if given and (given.kind != "default" or given.rope_theta):
            raise ModelError(
                "rope_parameters must give its settings under full_attention and sliding_attention"
            )
        return given

    def _slides(self, pattern: int) -> list[bool]:
        slides = self._layers_of("sliding_attention", lambda layer: (layer + 1) % pattern > 0)
        if any(slides) and not self.sliding_window:
            raise ModelError("layers with sliding_attention need a sliding_window that is in use")
        return slides

    def _layer(self, slides: bool, rope: RopeConfig, scale: float, norm: NormSpec) -> LayerSpec:
        divide(self, "num_attention_heads", "num_key_value_heads")
        rope = structs.replace(rope, partial_rotary_factor=self.partial_rotary_factor)
        rotary = rope.rotary(self.head_dim, self.max_position_embeddings)
        is_in_use = slides and (self.sliding_window or 0) < self.max_position_embeddings
        attention = AttentionSpec(
            num_heads=self.num_attention_heads,
            num_kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            scale=scale * rotary.score_factor,
            rope=rotary.rope,
            window=self.sliding_window if is_in_use else None,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
            qk_norm=norm,
        )
        kind = activation(self.hidden_activation)
        mlp = MLPSpec(size=self.intermediate_size, activation=kind, gated=True)
        return LayerSpec(attention, mlp, LayerNorms(norm, sandwich=True))

    def _model(self, layers: list[LayerSpec]) -> ModelSpec:
        return ModelSpec(
            family=self.model_type,
            hidden_size=self.hidden_size,
            max_positions=self.max_position_embeddings,
            embedding=EmbeddingSpec(
                vocab_size=self.vocab_size,
                tied=self.tie_word_embeddings,
                scale=self.hidden_size**0.5,
                logit_cap=self.final_logit_softcapping,
            ),
            layers=LayerStack.of(layers),
            final_norm=layers[0].norms.spec,
        )


class Gemma3Config(GemmaLikeConfig, frozen=True, kw_only=True):
    vocab_size: Size = 262208
    num_hidden_layers: Count = 26
    query_pre_attn_scalar: Positive = 256
    sliding_window: Size | None = 4096
    sliding_window_pattern: Count = 6
    rope_theta: Positive = 1e6
    rope_local_base_freq: Positive = 1e4
    # Only the published values are supported.
    attn_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = False

    def spec(self) -> ModelSpec:
        given = self._ropes or RopeParameters()
        full = given.full_attention or RopeParameters()
        # The older spelling, which is for full attention alone.
        if self.rope_scaling and self.rope_scaling != RopeParameters():
            theta = self.rope_scaling.rope_theta or full.rope_theta
            full = structs.replace(self.rope_scaling, rope_theta=theta)
        local_theta, local = self.rope_local_base_freq, given.sliding_attention
        ropes = {
            False: RopeConfig(rope_theta=self.rope_theta, rope_parameters=full),
            True: RopeConfig(rope_theta=local_theta, rope_parameters=local),
        }
        norm = NormSpec(kind="rms", eps=self.rms_norm_eps, offset=1.0)
        scale, slides = self.query_pre_attn_scalar**-0.5, self._slides(self.sliding_window_pattern)
        return self._model([self._layer(each, ropes[each], scale, norm) for each in slides])


GEMMA3 = replace(
    QWEN3,
    config=Gemma3Config,
    architectures=("Gemma3ForCausalLM", "Gemma3TextModel"),
    default_eos=1,
    prefixes=WRAPPED_PREFIXES,
    modules={
        **QWEN3.modules,
        "attention_out_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_out_norm": "post_feedforward_layernorm",
    },
)
