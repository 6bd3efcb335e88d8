"""Real models and real GPUs, in numbers."""

from functools import partial

from msgspec.structs import replace

from splitserve.models.cache_groups import KVCacheSpec
from splitserve.models.layers.delta_rule import DeltaRuleSpec
from splitserve.models.layers.experts import ExpertsSpec
from splitserve.models.layers.latent_attention import LatentAttentionSpec
from splitserve.models.layers.layer import LayerStack
from splitserve.models.layers.rope import RopeSpec
from splitserve.models.ops import AttentionParams, ClampedSwiGLU
from splitserve.models.routing import Routing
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


def with_experts(experts, num_layers, mixer=None, **changes):
    model = llama_8b(num_layers=num_layers, **changes)
    layers = (
        replace(layer, mixer=replace(layer.mixer, **mixer or {}), ffn=experts)
        for layer in model.layers
    )
    return replace(model, layers=LayerStack.of(layers))


qwen3_30b = partial(
    with_experts,
    ExpertsSpec(routing=Routing(count=128, top_k=8), size=768, activation="silu"),
    hidden_size=2048,
    num_kv_heads=4,
    head_norms=True,
)
# Qwen3.5's shared expert, which is a mixture of one.
shared_expert = partial(
    with_experts,
    ExpertsSpec(
        routing=Routing(count=1, top_k=1, scoring="sigmoid", renormalise=False),
        size=512,
        activation="silu",
    ),
    hidden_size=2048,
)
gpt_oss_20b = partial(
    with_experts,
    ExpertsSpec(
        routing=Routing(count=32, top_k=4),
        size=2880,
        activation=ClampedSwiGLU(1.702, 7.0),
        bias=True,
        router_bias=True,
    ),
    mixer={"sinks": True},
    hidden_size=2880,
    num_heads=64,
    head_dim=64,
    windows=[128, None],
    bias=True,
)
# MiniMax-M2's norms across heads, with DeepSeek's routing, Gemma's scales, and the most experts.
minimax = partial(
    with_experts,
    ExpertsSpec(
        routing=Routing(
            count=512, top_k=10, scoring="sigmoid", correction_bias=True, groups=8, top_groups=4
        ),
        size=192,
        scales=True,
        activation="silu",
    ),
    mixer={"qk_norm_across_heads": True},
    hidden_size=3072,
    num_heads=48,  # six to a KV head, which takes more registers than a power of two
    head_norms=True,
)


# These have the published mixers. All else is Llama's, whose kernels are compiled already.
_LAYER = LLAMA_8B.layers[0]
_ROPE_64 = RopeSpec(frequencies=(0.5,) * 32)


def _with_layers(*layers):
    return replace(LLAMA_8B, layers=LayerStack.of(layers))


def _attention(**changes):
    return replace(_LAYER.mixer, num_heads=16, qk_norm=_LAYER.norms.spec, **changes)


def deepseek_v3(num_heads=128):
    sizes = {"rank": 512, "query_rank": 1536, "key_dim": 128, "value_dim": 128}
    rest = {"rope": _ROPE_64, "interleaved": True, "scale": 0.1, "norm": _LAYER.norms.spec}
    mixer = LatentAttentionSpec(num_heads=num_heads, **sizes, **rest)
    return _with_layers(replace(_LAYER, mixer=mixer))


def qwen3_5():
    sizes = {"num_heads": 16, "key_dim": 128, "value_dim": 128, "conv_size": 4}
    rule = DeltaRuleSpec(num_value_heads=32, **sizes, eps=1e-6)
    full = _attention(num_kv_heads=2, head_dim=256, rope=_ROPE_64, gated=True)
    return _with_layers(replace(_LAYER, mixer=rule), replace(_LAYER, mixer=full))


def gemma4():
    """A sliding layer's heads are cut between two cache groups."""
    rope, norms = RopeSpec(frequencies=(0.5,) * 128), replace(_LAYER.norms, sandwich=True)
    sliding = _attention(num_kv_heads=8, head_dim=256, rope=rope, window=1024, value_norm=True)
    full = replace(sliding, num_kv_heads=2, head_dim=512, window=None, key_as_value=True)
    mixers = sliding, full, replace(full, kv_from=1)
    model = _with_layers(*(replace(_LAYER, mixer=each, norms=norms) for each in mixers))
    return replace(model, embedding=replace(model.embedding, logit_cap=30.0))


def attention_params(count, group, size, scale, window=None):
    return AttentionParams(0, KVCacheSpec(head_dim=size, window=window), range(count), group, scale)
