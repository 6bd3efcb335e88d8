"""The tiny checkpoints that stand for each family and format, and the back ends that run them."""

from functools import partial
from types import SimpleNamespace

import pytest

from splitserve.models.block_quantized import BlockQuantized
from splitserve.models.loader.checkpoint import open_weights
from splitserve.models.loader.source import find_model
from splitserve.models.loader.tensors import modules
from splitserve.models.weights import Dense
from testkit.checkpoints import VOCAB_SIZE
from tests.support.devices import MARKS
from tests.support.packing import Recipe
from tests.support.ranks import REFERENCE, targets, triton_on

WINDOW = 12

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SLIDING = {"use_sliding_window": True, "sliding_window": WINDOW}
_SECTIONS = {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
_ALTERNATE = ["sliding_attention", "full_attention", "sliding_attention"]

MODELS = {
    "llama2": ("llama", {"num_key_value_heads": 4}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "llama3": ("llama", {"rope_parameters": _LLAMA3}),
    "llama-yarn": ("llama", {"rope_parameters": _YARN}),
    "mistral": ("mistral", {"sliding_window": WINDOW, "head_dim": 32}),
    "qwen2": ("qwen2", {"max_window_layers": 1, **_SLIDING}),
    "qwen3": (
        "qwen3",
        {"head_dim": 32, "layer_types": _ALTERNATE, "tie_word_embeddings": True, **_SLIDING},
    ),
    "qwen3-biased-yarn": (
        "qwen3",
        {"head_dim": 16, "attention_bias": True, "rope_parameters": _YARN},
    ),
    "opt": ("opt", {}),
    "opt-350m": ("opt", {"word_embed_proj_dim": 64, "do_layer_norm_before": False}),
    "opt-bare": (
        "opt",
        {
            "enable_bias": False,
            "layer_norm_elementwise_affine": False,
            "tie_word_embeddings": False,
            "activation_function": "gelu",
        },
    ),
    "opt-no-final-norm": ("opt", {"_remove_final_layer_norm": True, "word_embed_proj_dim": 128}),
    "gpt2": ("gpt2", {}),
    "granite": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "granitemoe": ("granitemoe", {}),
    "mixtral": ("mixtral", {"sliding_window": WINDOW}),
    "qwen3-moe": ("qwen3_moe", {"num_local_experts": 8}),
    "qwen3-moe-dense-between": (
        "qwen3_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
        | {"norm_topk_prob": False, **_SLIDING},
    ),
    "gpt-oss": ("gpt_oss", {}),
    "minimax-m2": ("minimax_m2", {}),
    "deepseek": (
        "deepseek_v3",
        {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "deepseek-full-query": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}
        | {"n_group": 1, "topk_group": 1, "n_shared_experts": 2, "norm_topk_prob": False},
    ),
    "qwen3.5": ("qwen3_5_text", {"rope_parameters": _YARN | _SECTIONS}),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        {"linear_num_value_heads": 12, "linear_conv_kernel_dim": 3, "attention_bias": True}
        | {"rope_parameters": {"rope_type": "default"} | _SECTIONS},
    ),
    "gemma3": (
        "gemma3_text",
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "final_logit_softcapping": 3.0},
    ),
    "gemma4-shared-kv": (
        "gemma4_text",
        {"num_hidden_layers": 6, "layer_types": _ALTERNATE[:2] * 3, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB_SIZE}
        | {"use_double_wide_mlp": True, "final_logit_softcapping": 5.0},
    ),
    # Its one full layer is half the size of a sliding one, whose heads are therefore cut in two.
    "gemma4-moe": (
        "gemma4_text",
        {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "attention_k_eq_v": True}
        | {"num_key_value_heads": 4, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 64},
    ),
}

# Changes that make a Qwen3.5 quick to interpret.
SMALL_STATE = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
SMALL_STATE |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_key_value_heads": 1}

PACKED = {
    "gptq": ("llama3", Recipe()),
    "gptq-v2-head": ("mistral", Recipe("gptq_v2", head=True)),
    "gptq-act-order": ("qwen2", Recipe(act_order=True, symmetric=True)),
    "gptq-no-groups": ("opt-350m", Recipe(group_size=-1, symmetric=True)),
    "gptq-ragged-groups": ("qwen3", Recipe(group_size=128, by_gptqmodel=True)),
    "gptq-8-bits": ("llama2", Recipe(bits=8, group_size=64, act_order=True)),
    "gptq-fused": ("gpt2", Recipe(act_order=True)),
    "awq": ("qwen2", Recipe("awq")),
    "awq-in-part": ("llama3", Recipe("awq", skip=r"k_proj|0\.mlp|1\.mlp\.gate")),
    "gptq-experts-and-router": ("qwen3-moe", Recipe(act_order=True)),
    "awq-experts": ("minimax-m2", Recipe("awq", skip=r"\.gate\.")),
    "gptq-8-bit-experts": ("mixtral", Recipe(bits=8, skip=r"\.gate\.|1\.block")),
    "awq-latent": ("deepseek", Recipe("awq", skip=r"\.gate\.")),
    "gptq-delta-rule": ("qwen3.5", Recipe(act_order=True)),
    "gptq-per-layer-inputs": ("gemma4-shared-kv", Recipe()),
}

NATIVE = next(each for each in targets() if each.name.startswith("native"))  # the fastest
BACK_ENDS = [pytest.param(REFERENCE, id="reference"), pytest.param(NATIVE, id="native")]
TRITON = [pytest.param(triton_on(device), id=device, marks=mark) for device, mark in MARKS.items()]


def loaded(folder, **options):
    """What `Ranks` takes in place of a folder."""
    source = find_model(folder, **options)
    return SimpleNamespace(spec=source.spec, load=partial(open_weights, source))


def declared(weights, name, layer=None, **ranges):
    """A whole weight of a checkpoint, or the `outputs` and `inputs` of it that are given."""
    return modules(weights.spec)[name, layer].weight._replace(**ranges)


def linear(weights, *key, **ranges):
    return weights.linear(declared(weights, *key, **ranges))


def floats(weights, *key, **ranges):
    return weights.floats(declared(weights, *key, **ranges))


def values(weight):
    if isinstance(weight, Dense):
        return weight.values
    if isinstance(weight, BlockQuantized):
        return weight.floats()
    return (weight.codes - weight.zeros[:, weight.groups]) * weight.scales[:, weight.groups]
