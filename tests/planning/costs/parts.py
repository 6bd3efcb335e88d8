"""Models that are only a config, and a profile whose true costs are known."""

import json

from splitserve.models.loader.source import find_model
from splitserve.planning.costs.base import Contention, Hardware, LinkSpeed
from splitserve.planning.costs.curves import Collectives, Curve, PiecewiseLinear
from splitserve.planning.costs.profile_file import Profile
from splitserve.planning.costs.roofline import ASSUMED_HOST
from splitserve.protocol.step_log import ProfiledModel

LLAMA_8B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
OPT_13B = {
    "model_type": "opt",
    "architectures": ["OPTForCausalLM"],
    "hidden_size": 5120,
    "word_embed_proj_dim": 5120,
    "ffn_dim": 20480,
    "num_hidden_layers": 40,
    "num_attention_heads": 40,
    "vocab_size": 50272,
    "max_position_embeddings": 2048,
    "torch_dtype": "float16",
}


def model_of(folder, config, quantization=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return find_model(folder, dummy_weights=True, quantization=quantization)


def curve(threads=1, slowness=1.0):
    """Bandwidth binds up to 16 tokens, and compute from there."""
    return Curve(
        tp=1,
        threads=threads,
        tokens=PiecewiseLinear(8e-3 * slowness, (1, 16), (0.0, 5e-4 * slowness)),
        draws=PiecewiseLinear(2e-3 * slowness, (1,), (5e-5 * slowness,)),
        stream_s=0.0,
        stream_context_s=1e-6 * slowness,
        prompt_context_s=5e-7 * slowness,
        prompt_pair_s=2e-7 * slowness,
    )


def profile_of(model):
    link = LinkSpeed(1e-4, 1e9)
    return Profile(
        method="probes",
        created="2026-01-02T03:04:05+00:00",
        subject=ProfiledModel.of(model, "bfloat16"),
        backend="native-avx2",
        hardware=Hardware(
            name="a CPU",
            device="cpu",
            devices_per_node=8,
            memory_bytes=1 << 37,
            within_node=link,
            between_nodes=link,
        ),
        host=ASSUMED_HOST,
        sharing=Contention(cores=8, crowding=0.2, theft=1.0),
        curves=[curve(2), curve(8, 0.4)],
        collectives=Collectives(1e-5, 1e-6),
        errors=[],
        notes=[],
    )
