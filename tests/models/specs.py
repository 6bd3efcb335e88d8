"""Model specs for tests that have no checkpoint."""

from splitserve.models.layers.attention import AttentionSpec
from splitserve.models.layers.embedding import EmbeddingSpec
from splitserve.models.layers.layer import LayerNorms, LayerSpec, LayerStack
from splitserve.models.layers.mlp import MLPSpec
from splitserve.models.layers.norm import NormSpec
from splitserve.models.layers.rope import RopeSpec
from splitserve.models.spec import ModelSpec


def dense_model(
    *,
    vocab_size,
    hidden_size,
    mlp_size,
    num_layers,
    num_heads,
    num_kv_heads,
    head_dim,
    max_positions,
    family="llama",
    rope_theta=1e4,  # None: learned positions
    attention_scale=None,
    windows=None,
    norm="rms",
    norm_eps=1e-5,
    head_norms=False,
    post_norm=False,
    activation="silu",
    gated_mlp=True,
    bias=False,
    tied_embeddings=False,
    table_width=None,
    quantization=None,
):
    """Its layers differ only in their windows."""
    powers = [-i / head_dim for i in range(0, head_dim, 2)]
    attention = {
        "num_heads": num_heads,
        "num_kv_heads": num_kv_heads,
        "head_dim": head_dim,
        "scale": attention_scale or head_dim**-0.5,
        "rope": rope_theta and RopeSpec(frequencies=tuple(rope_theta**power for power in powers)),
        "qkv_bias": bias,
        "out_bias": bias,
        "qk_norm": NormSpec(kind="rms", eps=norm_eps) if head_norms else None,
    }
    mlp = MLPSpec(size=mlp_size, activation=activation, gated=gated_mlp, bias=bias)
    norms = LayerNorms(NormSpec(kind=norm, eps=norm_eps), post_norm)
    return ModelSpec(
        family=family,
        hidden_size=hidden_size,
        max_positions=max_positions,
        embedding=EmbeddingSpec(
            vocab_size=vocab_size,
            tied=tied_embeddings,
            learned_positions=None if rope_theta else max_positions,
            width=table_width,
        ),
        layers=LayerStack.of(
            LayerSpec(AttentionSpec(**attention, window=window), mlp, norms)
            for window in windows or [None] * num_layers
        ),
        final_norm=None if post_norm else norms.spec,
        quantization=quantization,
    )
