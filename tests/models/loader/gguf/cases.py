"""A model of each family that llama.cpp converts, with only settings that GGUF can hold."""

from testkit.checkpoints import make_model
from tests.models.cases import MODELS

_YARN = MODELS["llama-yarn"][1]["rope_parameters"]
_SIX = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
_CHANGES = {
    "llama3": {"attention_bias": True, "mlp_bias": True, "intermediate_size": 512},
    "llama-yarn": {"tie_word_embeddings": True},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {"use_sliding_window": False, "layer_types": None},
    "gpt2": {"n_inner": 1024, "n_ctx": 256},
    "granitemoe": {"intermediate_size": 256},
    "mixtral": {"sliding_window": None},
    "qwen3-moe": {},
    "gpt-oss": {"swiglu_limit": 7.0},
    "minimax-m2": {"rotary_dim": 16},
    "deepseek": {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "qwen3.5": {"linear_value_head_dim": 64},
    "qwen3.5-moe": {},
    "gemma3": {"query_pre_attn_scalar": 32, **_SIX},
    "gemma4-shared-kv": {},
    "gemma4-moe": {},
}
FAMILIES = tuple(_CHANGES)


def save(name, folder, **options):
    """Its rows are long enough for the K types."""
    model_type, keys = MODELS[name]
    fewer = {} if model_type.startswith(("gemma", "qwen3_5")) else {"num_hidden_layers": 2}
    keys = {"hidden_size": 256} | fewer | keys | _CHANGES[name]
    return make_model(folder, model_type, **keys, **options)
