"""GPT-2, which has OPT's layers under other names."""

import msgspec

from splitserve.errors import ModelError
from splitserve.models.families.base import Count, Epsilon, Family, Size, divide
from splitserve.models.families.opt import OptConfig
from splitserve.models.spec import ModelSpec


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
        head_dim = divide(
            self, width, "num_attention_heads" if self.num_attention_heads else "n_head"
        )
        hidden_size = self.hidden_size or self.n_embd
        as_opt = OptConfig(
            vocab_size=self.vocab_size,
            hidden_size=hidden_size,
            ffn_dim=self.n_inner or 4 * hidden_size,
            num_hidden_layers=self.num_hidden_layers or self.n_layer,
            num_attention_heads=hidden_size // head_dim,
            max_position_embeddings=self.max_position_embeddings or self.n_positions,
            activation_function=self.activation_function,
            tie_word_embeddings=self.tie_word_embeddings,
        )
        return as_opt.spec("gpt2", self.layer_norm_epsilon, scaled=self.scale_attn_weights)


GPT2 = Family(
    config=Gpt2Config,
    architectures=("GPT2LMHeadModel", "GPT2DoubleHeadsModel", "GPT2Model"),
    default_eos=50256,
    prefixes=("transformer.",),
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
)
