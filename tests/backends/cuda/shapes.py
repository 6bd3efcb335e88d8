"""Real models and real GPUs, in numbers."""

from splitserve.models.spec import ModelSpec, Rope

DTYPES = ("bfloat16", "float16", "float32")
# The most that one block may ask for, by compute capability, from NVIDIA's programming guide.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}

LLAMA_8B = ModelSpec(
    family="llama",
    vocab_size=128256,
    hidden_size=4096,
    mlp_size=14336,
    num_layers=32,
    num_heads=32,
    num_kv_heads=8,
    head_dim=128,
    max_positions=131072,
    norm="rms",
    norm_eps=1e-5,
    activation="silu",
    gated_mlp=True,
    attention_bias=False,
    mlp_bias=False,
    attention_scale=128**-0.5,
    rope=Rope(frequencies=tuple(500000.0 ** (-i / 64) for i in range(64))),
    tied_embeddings=False,
)
GPT2 = ModelSpec(
    family="gpt2",
    vocab_size=50257,
    hidden_size=768,
    mlp_size=3072,
    num_layers=12,
    num_heads=12,
    num_kv_heads=12,
    head_dim=64,
    max_positions=1024,
    norm="layer",
    norm_eps=1e-5,
    activation="gelu_tanh",
    gated_mlp=False,
    attention_bias=True,
    mlp_bias=True,
    attention_scale=64**-0.5,
    rope=None,
    tied_embeddings=True,
)
