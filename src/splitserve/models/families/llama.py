"""Llama, and the families that differ from it in a few details: Mistral, Qwen2 and Qwen3."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import msgspec

from splitserve.errors import ModelError
from splitserve.models.families.base import Count, Epsilon, Family, Size, activation, divide
from splitserve.models.layers.attention import AttentionSpec
from splitserve.models.layers.embedding import EmbeddingSpec
from splitserve.models.layers.layer import LayerNorms, LayerSpec, LayerStack
from splitserve.models.layers.mlp import MLPSpec
from splitserve.models.layers.norm import NormSpec
from splitserve.models.layers.rope import RopeConfig
from splitserve.models.spec import ModelSpec

_CountOrZero = Annotated[int, msgspec.Meta(ge=0)]


class LlamaLikeConfig(RopeConfig, frozen=True, kw_only=True):
    model_type: str
    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Size = 2048
    hidden_act: str = "silu"
    rms_norm_eps: Epsilon = 1e-6
    tie_word_embeddings: bool = False
    sliding_window: _CountOrZero | None = None
    layer_types: list[str] | None = None

    def _spec(
        self,
        window: int | None,
        first_sliding_layer: int = 0,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        mlp_bias: bool = False,
        qk_norm: bool = False,
        qk_norm_across_heads: bool = False,
        sinks: bool = False,
    ) -> ModelSpec:
        head_dim = self.head_dim or divide(self, "hidden_size", "num_attention_heads")
        if self.num_key_value_heads:
            divide(self, "num_attention_heads", "num_key_value_heads")
        rotary = self.rotary(head_dim, self.max_position_embeddings)
        norm, kind = NormSpec(kind="rms", eps=self.rms_norm_eps), activation(self.hidden_act)
        attention = partial(
            AttentionSpec,
            num_heads=self.num_attention_heads,
            num_kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=head_dim,
            scale=head_dim**-0.5 * rotary.score_factor,
            rope=rotary.rope,
            qkv_bias=qkv_bias,
            out_bias=out_bias,
            qk_norm=norm if qk_norm else None,
            qk_norm_across_heads=qk_norm_across_heads,
            sinks=sinks,
        )
        mlp = MLPSpec(size=self.intermediate_size, activation=kind, gated=True, bias=mlp_bias)
        windows = self._windows(window, first_sliding_layer, rotary.max_positions)
        layers = (LayerSpec(attention(window=w), mlp, LayerNorms(norm)) for w in windows)
        return ModelSpec(
            family=self.model_type,
            hidden_size=self.hidden_size,
            max_positions=rotary.max_positions,
            embedding=EmbeddingSpec(vocab_size=self.vocab_size, tied=self.tie_word_embeddings),
            layers=LayerStack.of(layers),
            final_norm=norm,
        )

    def _windows(self, window: int | None, first: int, positions: int) -> list[int | None]:
        slides = self._layers_of("sliding_attention", lambda n: window is not None and n >= first)
        if any(slides) and not window:
            raise ModelError("layers with sliding_attention need a sliding_window that is in use")
        return [window if each and window and window < positions else None for each in slides]

    def _layers_of(self, kind: str, by_default: Callable[[int], bool]) -> list[bool]:
        """Whether each layer is of that type. The others have full attention."""
        layers, given = self.num_hidden_layers, self.layer_types
        if given is None:
            return [by_default(layer) for layer in range(layers)]
        if len(given) != layers:
            raise ModelError(f"layer_types lists {len(given)} layers, and the model has {layers}")
        if others := set(given) - {kind, "full_attention"}:
            raise ModelError(f"layer_types has {min(others)!r}; use 'full_attention' or {kind!r}")
        return [each == kind for each in given]


class LlamaConfig(LlamaLikeConfig, frozen=True, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False

    def spec(self) -> ModelSpec:
        window, bias = self.sliding_window or None, self.attention_bias
        spec = self._spec(window, qkv_bias=bias, out_bias=bias, mlp_bias=self.mlp_bias)
        # transformers' Llama slides its cache and not its mask.
        if any(layer.mixer.cache.window for layer in spec.layers):
            raise ModelError("a Llama has no sliding_window; remove it, or call it a Mistral")
        return spec


class MistralConfig(LlamaLikeConfig, frozen=True, kw_only=True):
    intermediate_size: Size = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: _CountOrZero | None = 4096

    def spec(self) -> ModelSpec:
        return self._spec(self.sliding_window)


class _QwenConfig(LlamaLikeConfig, frozen=True, kw_only=True):
    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Size = 32768
    sliding_window: _CountOrZero | None = 4096
    use_sliding_window: bool = False
    max_window_layers: _CountOrZero = 28  # those that do not slide
    dual_chunk_attention_config: dict[str, Any] | None = None

    def _qwen(self, **details: bool) -> ModelSpec:
        if self.dual_chunk_attention_config:
            raise ModelError("dual_chunk_attention_config is not supported")
        window = self.sliding_window if self.use_sliding_window else None
        return self._spec(window, self.max_window_layers, **details)


class Qwen2Config(_QwenConfig, frozen=True, kw_only=True):
    def spec(self) -> ModelSpec:
        return self._qwen(qkv_bias=True)


class Qwen3Config(_QwenConfig, frozen=True, kw_only=True):
    head_dim: Count | None = 128
    attention_bias: bool = False

    def spec(self) -> ModelSpec:
        return self._qwen(qkv_bias=self.attention_bias, out_bias=self.attention_bias, qk_norm=True)


LLAMA = Family(
    config=LlamaConfig,
    architectures=("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"),
    default_eos=2,
    prefixes=("model.",),
    layers="layers.",
    modules={
        "tokens": "embed_tokens",
        "attention_norm": "input_layernorm",
        "query": "self_attn.q_proj",
        "key": "self_attn.k_proj",
        "value": "self_attn.v_proj",
        "attention_out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "gate": "mlp.gate_proj",
        "up": "mlp.up_proj",
        "down": "mlp.down_proj",
        "final_norm": "norm",
        "head": "lm_head",
    },
    buffers=(".rotary_emb.inv_freq", ".rotary_emb.cos_cached", ".rotary_emb.sin_cached"),
)
MISTRAL = replace(LLAMA, config=MistralConfig, architectures=("MistralForCausalLM", "MistralModel"))
QWEN2 = replace(
    LLAMA, config=Qwen2Config, architectures=("Qwen2ForCausalLM", "Qwen2Model"), default_eos=None
)
QWEN3 = replace(
    QWEN2,
    config=Qwen3Config,
    architectures=("Qwen3ForCausalLM", "Qwen3Model"),
    modules={**LLAMA.modules, "query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"},
)
