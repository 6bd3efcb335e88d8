"""Gemma 4: Gemma 3 with two head sizes, KV shared between layers, per-layer inputs and experts."""

from dataclasses import replace
from typing import Annotated, Literal

import msgspec
from msgspec import structs

from splitserve.errors import ModelError
from splitserve.models.families.base import (
    AcrossLayers,
    Count,
    CountOrZero,
    ExpertsForm,
    Parameter,
    Size,
    activation,
)
from splitserve.models.families.experts import routing, shared_expert
from splitserve.models.families.gemma3 import GEMMA3, GemmaLikeConfig
from splitserve.models.layers.experts import ExpertsSpec
from splitserve.models.layers.layer import FFNSpec, LayerSpec
from splitserve.models.layers.mlp import MLPSpec
from splitserve.models.layers.norm import NormSpec
from splitserve.models.layers.per_layer_input import PerLayerInputSpec
from splitserve.models.layers.rope import RopeConfig, RopeParameters
from splitserve.models.spec import ModelSpec

_ROPES = RopeParameters(
    sliding_attention=RopeParameters(rope_theta=1e4),
    full_attention=RopeParameters("proportional", rope_theta=1e6, partial_rotary_factor=0.25),
)


class _Heads(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4Config(GemmaLikeConfig, frozen=True, kw_only=True):
    vocab_size: Size = 262144
    num_hidden_layers: Count = 30
    sliding_window: Size = 512
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    # transformers saves those two in this form, by a layer's number.
    per_layer_config: dict[Annotated[str, msgspec.Meta(pattern="^[0-9]{1,4}$")], _Heads] | None = (
        None
    )
    attention_k_eq_v: bool = False
    num_kv_shared_layers: CountOrZero = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Size = 262144
    hidden_size_per_layer_input: CountOrZero | None = 256
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Size | None = None
    use_bidirectional_attention: Literal["vision"] | None = None
    rope_scaling: None = None  # this family has only the newer spelling

    def spec(self) -> ModelSpec:
        slides = [*self._slides(6)[:-1], False]  # as in transformers, whatever the config says
        own = max(0, self.num_hidden_layers - self.num_kv_shared_layers)
        sources = {kind: index for index, kind in enumerate(slides[:own])}
        if sources.keys() != set(slides):
            raise ModelError("num_kv_shared_layers leaves a type of layer with no KV to share")
        layers = [
            self._gemma4_layer(index, kind, sources[kind] if index >= own else None)
            for index, kind in enumerate(slides)
        ]
        for layer in layers[own:]:
            source = layers[layer.mixer.kv_from or 0].mixer
            if structs.replace(layer.mixer, kv_from=None) != source:
                raise ModelError("per_layer_config gives unlike heads to layers that share KV")
        return self._model(layers)

    def _gemma4_layer(self, index: int, slides: bool, kv_from: int | None) -> LayerSpec:
        ropes, norm = self._ropes or _ROPES, NormSpec(kind="rms", eps=self.rms_norm_eps)
        rope = ropes.sliding_attention if slides else ropes.full_attention
        if not (rope and rope.rope_theta):
            raise ModelError("rope_parameters needs a rope_theta for each type of layer")
        heads = self._heads(index, slides)
        sized = structs.replace(
            self,
            head_dim=heads.head_dim or self.head_dim,
            num_key_value_heads=heads.num_key_value_heads or self.num_key_value_heads,
        )
        layer = sized._layer(slides, RopeConfig(rope_parameters=rope), 1.0, norm)
        same = self.attention_k_eq_v and not slides
        return structs.replace(
            layer,
            mixer=structs.replace(layer.mixer, value_norm=True, key_as_value=same, kv_from=kv_from),
            ffn=self._ffn(norm, is_wide=self.use_double_wide_mlp and kv_from is not None),
            per_layer_input=self._per_layer_input(norm),
            scales_residual=True,
        )

    def _heads(self, index: int, slides: bool) -> _Heads:
        if self.per_layer_config is not None:
            return {int(n): each for n, each in self.per_layer_config.items()}.get(index, _Heads())
        kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return _Heads() if slides else _Heads(self.global_head_dim, kv_heads)

    def _ffn(self, norm: NormSpec, *, is_wide: bool) -> FFNSpec:
        kind = activation(self.hidden_activation)
        mlp = MLPSpec(size=self.intermediate_size * (1 + is_wide), activation=kind, gated=True)
        if not self.enable_moe_block:
            return mlp
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise ModelError(
                "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
            )
        return ExpertsSpec(
            routing=routing(self.num_experts, self.top_k_experts, "top_k_experts"),
            size=self.moe_intermediate_size,
            activation=kind,
            shared=mlp,
            scales=True,
            own_norms=norm,
        )

    def _per_layer_input(self, norm: NormSpec) -> PerLayerInputSpec | None:
        if not (size := self.hidden_size_per_layer_input):
            return None
        if (vocab := self.vocab_size_per_layer_input) < self.vocab_size:
            raise ModelError(f"vocab_size_per_layer_input ({vocab}) is less than vocab_size")
        kind = activation(self.hidden_activation)
        return PerLayerInputSpec(size=size, vocab_size=vocab, activation=kind, norm=norm)


def _experts(gate: str, up: str, down: str) -> ExpertsForm:
    matrices = {"expert_gate": gate, "expert_up": up, "expert_down": down}
    return ExpertsForm({"router": "router.proj", **matrices})


GEMMA4 = replace(
    GEMMA3,
    config=Gemma4Config,
    architectures=("Gemma4ForCausalLM", "Gemma4TextModel"),
    modules={
        **GEMMA3.modules,
        **shared_expert("mlp"),
        "value_norm": "self_attn.v_norm",
        "residual_scale": Parameter("layer_scalar"),
        "input_tokens": AcrossLayers("embed_tokens_per_layer"),
        "input_projection": AcrossLayers("per_layer_model_projection"),
        "input_projection_norm": AcrossLayers("per_layer_projection_norm"),
        "input_gate": "per_layer_input_gate",
        "input_out": "per_layer_projection",
        "input_out_norm": "post_per_layer_input_norm",
        "router_norm": Parameter("router.scale"),
        "expert_scales": Parameter("router.per_expert_scale"),
        "routed_norm": "pre_feedforward_layernorm_2",
        "routed_out_norm": "post_feedforward_layernorm_2",
        "shared_out_norm": "post_feedforward_layernorm_1",
    },
    experts=(
        _experts(*(Parameter(f"experts.{part}_proj") for part in ("gate_up", "gate_up", "down"))),
        _experts(*(f"experts.{{}}.{part}_proj" for part in ("gate", "up", "down"))),
    ),
)
