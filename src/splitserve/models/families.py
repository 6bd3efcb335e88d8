"""What differs between model families: the keys of `config.json` and the names of the tensors.

Each config struct has transformers' key names and its defaults for keys that are absent.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Protocol

import msgspec

from splitserve.models.rope import RopeConfig
from splitserve.spec.errors import ModelError
from splitserve.spec.model import Activation, ModelSpec

Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
Count = Annotated[int, msgspec.Meta(ge=1, le=4096)]
Epsilon = Annotated[float, msgspec.Meta(ge=0, le=1)]

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "relu": "relu",
}


class Config(Protocol):
    def spec(self) -> ModelSpec:
        """Raises `ModelError` for a value that changes the maths in a way the decoder lacks."""


@dataclass(frozen=True, kw_only=True)
class Family:
    config: type[Config]
    architectures: tuple[str, ...]
    default_eos: int
    prefix: str  # before every name but the head's, in checkpoints saved with a head
    layers: str  # before a layer's number
    # The decoder's name for each module, and the checkpoint's. Where several share one module,
    # their outputs lie side by side in the order query, key, value.
    modules: Mapping[str, str]
    buffers: tuple[str, ...]  # ends of names of saved tensors that the config already determines
    transposed: bool = False  # a layer's matrices are stored as [inputs, outputs]


class LlamaConfig(RopeConfig, frozen=True, kw_only=True):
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
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    sliding_window: int | None = None

    def spec(self) -> ModelSpec:
        heads = self.num_attention_heads
        kv_heads = self.num_key_value_heads or heads
        head_dim = self.head_dim or _divide(self, "hidden_size", "num_attention_heads")
        if self.num_key_value_heads:
            _divide(self, "num_attention_heads", "num_key_value_heads")
        if self.sliding_window and self.sliding_window < self.max_position_embeddings:
            raise ModelError("sliding_window is not supported")
        return ModelSpec(
            family="llama",
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            mlp_size=self.intermediate_size,
            num_layers=self.num_hidden_layers,
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=head_dim,
            max_positions=self.max_position_embeddings,
            norm="rms",
            norm_eps=self.rms_norm_eps,
            activation=_activation(self.hidden_act),
            gated_mlp=True,
            attention_bias=self.attention_bias,
            mlp_bias=self.mlp_bias,
            attention_scale=head_dim**-0.5,
            rope=self.rope(head_dim, self.max_position_embeddings),
            tied_embeddings=self.tie_word_embeddings,
        )


class Gpt2Config(msgspec.Struct, frozen=True, kw_only=True):
    vocab_size: Size = 50257
    n_embd: Size = 768
    n_inner: Size | None = None
    n_layer: Count = 12
    n_head: Count = 12
    n_positions: Size = 1024
    activation_function: str = "gelu_new"
    layer_norm_epsilon: Epsilon = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: bool = False
    tie_word_embeddings: bool = True
    # Other spellings of the `n_` keys, which win over them.
    hidden_size: Size | None = None
    num_hidden_layers: Count | None = None
    num_attention_heads: Count | None = None
    max_position_embeddings: Size | None = None

    def spec(self) -> ModelSpec:
        for key in ("scale_attn_by_inverse_layer_idx", "add_cross_attention"):
            if getattr(self, key):
                raise ModelError(f"{key} is not supported")
        width = "hidden_size" if self.hidden_size else "n_embd"
        head_dim = _divide(
            self, width, "num_attention_heads" if self.num_attention_heads else "n_head"
        )
        hidden_size = self.hidden_size or self.n_embd
        return ModelSpec(
            family="gpt2",
            vocab_size=self.vocab_size,
            hidden_size=hidden_size,
            mlp_size=self.n_inner or 4 * hidden_size,
            num_layers=self.num_hidden_layers or self.n_layer,
            num_heads=hidden_size // head_dim,
            num_kv_heads=hidden_size // head_dim,
            head_dim=head_dim,
            max_positions=self.max_position_embeddings or self.n_positions,
            norm="layer",
            norm_eps=self.layer_norm_epsilon,
            activation=_activation(self.activation_function),
            gated_mlp=False,
            attention_bias=True,
            mlp_bias=True,
            attention_scale=head_dim**-0.5 if self.scale_attn_weights else 1.0,
            rope=None,
            tied_embeddings=self.tie_word_embeddings,
        )


# By the config's `model_type`.
FAMILIES: Mapping[str, Family] = {
    "llama": Family(
        config=LlamaConfig,
        architectures=("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"),
        default_eos=2,
        prefix="model.",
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
        buffers=(".rotary_emb.inv_freq",),
    ),
    "gpt2": Family(
        config=Gpt2Config,
        architectures=("GPT2LMHeadModel", "GPT2DoubleHeadsModel", "GPT2Model"),
        default_eos=50256,
        prefix="transformer.",
        layers="h.",
        modules={
            "tokens": "wte",
            "positions": "wpe",
            "attention_norm": "ln_1",
            "query": "attn.c_attn",
            "key": "attn.c_attn",
            "value": "attn.c_attn",
            "attention_out": "attn.c_proj",
            "mlp_norm": "ln_2",
            "up": "mlp.c_fc",
            "down": "mlp.c_proj",
            "final_norm": "ln_f",
            "head": "lm_head",
        },
        buffers=(".attn.bias", ".attn.masked_bias"),
        transposed=True,
    ),
}


def _activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ModelError(f"the activation {name!r} is not supported; silu, gelu and relu are")
    return _ACTIVATIONS[name]


def _divide(config: object, whole: str, parts: str) -> int:
    total: int = getattr(config, whole)
    count: int = getattr(config, parts)
    if total % count:
        raise ModelError(f"{whole} ({total}) is not a multiple of {parts} ({count})")
    return total // count
