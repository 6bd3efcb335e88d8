"""Real models and real GPUs, in numbers."""

from functools import partial

from splitserve.models.cache_groups import KVCacheSpec
from splitserve.models.ops import AttentionParams
from tests.models.specs import dense_model

DTYPES = ("bfloat16", "float16", "float32")
# The most that one block may ask for, by compute capability, from NVIDIA's programming guide.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}

llama_8b = partial(
    dense_model,
    vocab_size=128256,
    hidden_size=4096,
    mlp_size=14336,
    num_layers=32,
    num_heads=32,
    num_kv_heads=8,
    head_dim=128,
    max_positions=131072,
    rope_theta=500000.0,
)
LLAMA_8B = llama_8b()
gpt2 = partial(
    dense_model,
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
    activation="gelu_tanh",
    gated_mlp=False,
    bias=True,
    rope_theta=None,
    tied_embeddings=True,
)


def attention_params(count, group, size, scale, window=None):
    return AttentionParams(0, KVCacheSpec(head_dim=size, window=window), range(count), group, scale)
