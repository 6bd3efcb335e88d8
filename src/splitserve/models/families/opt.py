"""OPT. The 350M model has a narrower token table, and its norms follow each sum."""

import msgspec

from splitserve.models.families.base import Count, Family, Size, activation, divide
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

    def spec(self) -> ModelSpec:
        head_dim = divide(self, "hidden_size", "num_attention_heads")
        table_width = self.word_embed_proj_dim
        return ModelSpec(
            family="opt",
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            mlp_size=self.ffn_dim,
            num_layers=self.num_hidden_layers,
            num_heads=self.num_attention_heads,
            num_kv_heads=self.num_attention_heads,
            head_dim=head_dim,
            max_positions=self.max_position_embeddings,
            norm="layer",
            norm_eps=1e-5,
            activation=activation(self.activation_function),
            gated_mlp=False,
            attention_bias=self.enable_bias,
            mlp_bias=self.enable_bias,
            attention_scale=head_dim**-0.5,
            rope=None,
            tied_embeddings=self.tie_word_embeddings,
            post_norm=not self.do_layer_norm_before,
            final_norm=self.do_layer_norm_before and not self.remove_final_norm,
            affine_norms=self.layer_norm_elementwise_affine,
            embedding_size=None if table_width == self.hidden_size else table_width,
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
