"""OPT. The 350M model has a narrower token table, and its norms follow each sum."""

import msgspec

from splitserve.models.families.base import Count, Family, Size, activation, divide
from splitserve.models.layers.attention import AttentionSpec
from splitserve.models.layers.embedding import EmbeddingSpec
from splitserve.models.layers.layer import LayerNorms, LayerSpec, LayerStack
from splitserve.models.layers.mlp import MLPSpec
from splitserve.models.layers.norm import NormSpec
from splitserve.models.spec import ModelSpec


class OptConfig(msgspec.Struct, frozen=True, kw_only=True):
    vocab_size: Size = 50272
    hidden_size: Size = 768
    word_embed_proj_dim: Size | None = None
    ffn_dim: Size = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    max_position_embeddings: Size = 2048
    activation_function: str = "relu"
    do_layer_norm_before: bool = True
    remove_final_norm: bool = msgspec.field(default=False, name="_remove_final_layer_norm")
    layer_norm_elementwise_affine: bool = True
    enable_bias: bool = True
    tie_word_embeddings: bool = True

    def spec(
        self, family: str = "opt", norm_eps: float = 1e-5, *, scaled: bool = True
    ) -> ModelSpec:
        head_dim = divide(self, "hidden_size", "num_attention_heads")
        bias, pre_norm = self.enable_bias, self.do_layer_norm_before
        attention = AttentionSpec(
            num_heads=self.num_attention_heads,
            num_kv_heads=self.num_attention_heads,
            head_dim=head_dim,
            scale=head_dim**-0.5 if scaled else 1.0,
            qkv_bias=bias,
            out_bias=bias,
        )
        kind, width = activation(self.activation_function), self.word_embed_proj_dim
        mlp = MLPSpec(size=self.ffn_dim, activation=kind, gated=False, bias=bias)
        norm = NormSpec(kind="layer", eps=norm_eps, affine=self.layer_norm_elementwise_affine)
        layer = LayerSpec(attention, mlp, LayerNorms(norm, post_norm=not pre_norm))
        return ModelSpec(
            family=family,
            hidden_size=self.hidden_size,
            max_positions=self.max_position_embeddings,
            embedding=EmbeddingSpec(
                vocab_size=self.vocab_size,
                tied=self.tie_word_embeddings,
                learned_positions=self.max_position_embeddings,
                width=None if width == self.hidden_size else width,
            ),
            layers=LayerStack.of([layer] * self.num_hidden_layers),
            final_norm=norm if pre_norm and not self.remove_final_norm else None,
        )


OPT = Family(
    config=OptConfig,
    architectures=("OPTForCausalLM", "OPTModel"),
    default_eos=2,
    prefixes=("model.", "decoder."),
    layers="layers.",
    modules={
        "tokens": "embed_tokens",
        "positions": "embed_positions",
        "project_in": "project_in",
        "attention_norm": "self_attn_layer_norm",
        "query": "self_attn.q_proj",
        "key": "self_attn.k_proj",
        "value": "self_attn.v_proj",
        "attention_out": "self_attn.out_proj",
        "mlp_norm": "final_layer_norm",
        "up": "fc1",
        "down": "fc2",
        "final_norm": "final_layer_norm",
        "project_out": "project_out",
        "head": "lm_head",
    },
    position_offset=2,
)
