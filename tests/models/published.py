"""The shapes of published models whose caches are not plain KV, as their configs give them."""

from tests.planning.costs.parts import model_of

_DEEPSEEK = {
    "model_type": "deepseek_v3", "num_hidden_layers": 61, "hidden_size": 7168,
    "intermediate_size": 18432, "num_attention_heads": 128, "num_key_value_heads": 128,
    "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "v_head_dim": 128, "n_routed_experts": 256, "moe_intermediate_size": 2048,
    "vocab_size": 129280, "max_position_embeddings": 163840,
}  # fmt: skip
_QWEN = {
    "model_type": "qwen3_5_moe_text", "head_dim": 256, "num_key_value_heads": 2,
    "full_attention_interval": 4, "linear_num_key_heads": 16, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "vocab_size": 248320,
    "max_position_embeddings": 262144,
}  # fmt: skip
_GEMMA3 = {"model_type": "gemma3_text", "sliding_window": 1024, "sliding_window_pattern": 6}
PUBLISHED = {
    "DeepSeek-V3": _DEEPSEEK,
    "Kimi-K2": _DEEPSEEK | {
        "num_attention_heads": 64, "num_key_value_heads": 64, "n_routed_experts": 384,
        "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "vocab_size": 163840,
        "max_position_embeddings": 262144,
    },
    "Qwen3.5-27B": _QWEN | {
        "model_type": "qwen3_5_text", "num_hidden_layers": 64, "hidden_size": 5120,
        "intermediate_size": 17408, "num_attention_heads": 24, "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
    },
    "Qwen3.5-35B": _QWEN | {
        "num_hidden_layers": 40, "hidden_size": 2048, "num_attention_heads": 16,
        "linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    },
    "Qwen3.5-397B": _QWEN | {
        "num_hidden_layers": 60, "hidden_size": 4096, "num_attention_heads": 32,
        "linear_num_value_heads": 64, "num_experts": 512, "num_experts_per_tok": 10,
        "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024,
    },
    "Gemma-4-26B": {
        "model_type": "gemma4_text", "num_hidden_layers": 30, "hidden_size": 2816,
        "intermediate_size": 2112, "num_attention_heads": 16, "num_key_value_heads": 8,
        "head_dim": 256, "num_global_key_value_heads": 2, "global_head_dim": 512,
        "attention_k_eq_v": True, "sliding_window": 1024, "hidden_size_per_layer_input": 0,
        "enable_moe_block": True, "num_experts": 128, "top_k_experts": 8,
        "moe_intermediate_size": 704, "max_position_embeddings": 262144,
    },
    "Gemma-3-4B": _GEMMA3 | {
        "num_hidden_layers": 34, "hidden_size": 2560, "intermediate_size": 10240,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
    },
    "Gemma-3-27B": _GEMMA3 | {
        "num_hidden_layers": 62, "hidden_size": 5376, "intermediate_size": 21504,
        "num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128,
    },
}  # fmt: skip


def published(folder, name, **changes):
    return model_of(folder / name, PUBLISHED[name] | {"torch_dtype": "bfloat16"} | changes)
