"""Stored profiles and running peers know a model by descriptions that must not change."""

import json

import pytest
from msgspec.structs import replace

from splitserve.models.identity import cost_sizes, describe_for_digest
from splitserve.models.layers.layer import LayerStack
from splitserve.models.loader.source import find_model

DIGESTS = [
    ({"model_type": "llama"}, "5fb30e43ec85f7f8"),
    ({"model_type": "mistral"}, "bd7ef3e24df757d1"),
    ({"model_type": "qwen2"}, "059a5bc245637c3b"),
    ({"model_type": "qwen3"}, "75032b5bd96f7336"),
    ({"model_type": "opt"}, "4e7dee6a69b2d96f"),
    ({"model_type": "gpt2"}, "7bb4339258c28420"),
    ({"model_type": "granitemoe"}, "75af72e56829bb02"),
    ({"model_type": "mixtral"}, "901c32a23b0d2c8e"),
    ({"model_type": "qwen3_moe"}, "6d828a6ee6994b32"),
    ({"model_type": "gpt_oss"}, "75ddc4314e58790a"),
    ({"model_type": "minimax_m2"}, "ea06915d8833bccc"),
    ({"model_type": "deepseek_v3"}, "11a051f20bf066c9"),
    ({"model_type": "qwen3_5_text"}, "aec02a11ef97148e"),
    ({"model_type": "qwen3_5_moe_text"}, "69a0ba1a53ada9cc"),
    ({"model_type": "gemma3_text"}, "540b116d4e919666"),
    ({"model_type": "gemma4_text"}, "09dda1a3a247192b"),
    (
        {
            "model_type": "opt",
            "word_embed_proj_dim": 512,
            "do_layer_norm_before": False,
            "hidden_size": 1024,
            "num_attention_heads": 16,
        },
        "022dac8cd69ed604",
    ),
    (
        {
            "model_type": "opt",
            "layer_norm_elementwise_affine": False,
            "enable_bias": False,
            "tie_word_embeddings": False,
        },
        "616fe014349a1a82",
    ),
    (
        {
            "model_type": "qwen2",
            "use_sliding_window": True,
            "max_window_layers": 7,
            "num_attention_heads": 16,
            "num_key_value_heads": 4,
        },
        "ccbe4688205abb56",
    ),
    (
        {
            "model_type": "llama",
            "attention_bias": True,
            "mlp_bias": True,
            "hidden_size": 576,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "rope_scaling": {"type": "yarn", "factor": 4.0},
        },
        "ecdc442f5842e955",
    ),
    (
        {
            "model_type": "qwen3",
            "attention_bias": True,
            "quantization_config": {
                "quant_method": "gptq",
                "bits": 4,
                "lm_head": True,
                "desc_act": True,
            },
        },
        "701d7f9647d092e9",
    ),
    ({"model_type": "mistral", "sliding_window": 1000000}, "720ff8464b7b3072"),
]


def described(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return find_model(folder, dummy_weights=True)


@pytest.mark.parametrize(("config", "digest"), DIGESTS)
def test_a_models_digest_stays_as_it_is(tmp_path, config, digest):
    assert described(tmp_path, config).digest == digest


def test_a_profile_names_the_same_sizes(tmp_path):
    assert cost_sizes(described(tmp_path, {"model_type": "mistral"}).spec) == {
        "num_layers": 32,
        "hidden_size": 4096,
        "mlp_size": 14336,
        "gated_mlp": 1,
        "num_heads": 32,
        "num_kv_heads": 8,
        "head_dim": 128,
        "vocab_size": 32000,
    }


def test_every_layer_of_any_other_family_is_described(tmp_path):
    model = replace(described(tmp_path, {"model_type": "llama"}).spec, family="another")
    *rest, last = model.layers
    last = replace(last, ffn=replace(last.ffn, size=64))
    other = replace(model, layers=LayerStack.of([*rest, last]))
    assert describe_for_digest(model) != describe_for_digest(other)
    assert cost_sizes(model) != cost_sizes(other)
