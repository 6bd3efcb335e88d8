"""From the metadata of each of llama.cpp's architectures to the `config.json` of our family."""

from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from splitserve.errors import ModelError
from splitserve.models.families.base import Count, CountOrZero, Size
from splitserve.models.layers.rope import Positive

Config = dict[str, Any]  # a key with None is left out, and so has the family's default
_NULL = object()  # for a key whose value is None
_SizeOrZero = Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]
_SIGMOID = 2  # as `expert_gating_func`
_GEMMA3_27B_LAYERS = 62
_DEEPSEEK_V3_EXPERTS = 256


class Keys(msgspec.Struct, frozen=True, kw_only=True, rename=lambda name: name.replace("__", ".")):
    """The metadata under the architecture's name, with llama.cpp's defaults."""

    block_count: Count
    nextn_predict_layers: CountOrZero = 0  # the last of those, for multi-token prediction
    context_length: Size
    embedding_length: Size
    embedding_length_per_layer_input: CountOrZero = 0
    feed_forward_length: _SizeOrZero | list[Size] = 0
    attention__head_count: Count
    attention__head_count_kv: Count | list[Count] | None = None
    attention__key_length: Count | None = None
    attention__key_length_swa: Count | None = None
    attention__key_length_mla: Count | None = None
    attention__value_length: Count | None = None
    attention__value_length_mla: Count | None = None
    attention__q_lora_rank: _SizeOrZero = 0
    attention__kv_lora_rank: Count | None = None
    attention__layer_norm_epsilon: float | None = None
    attention__layer_norm_rms_epsilon: float | None = None
    attention__scale: float | None = None
    attention__sliding_window: _SizeOrZero = 0
    attention__sliding_window_pattern: Count | list[bool] | None = None
    attention__shared_kv_layers: CountOrZero = 0
    attention__recurrent_layers: list[bool] | None = None
    full_attention_interval: Count = 4
    rope__dimension_count: Count | None = None
    rope__freq_base: Positive = 1e4
    rope__freq_base_swa: Positive = 1e4
    rope__scale_linear: float = 0.0  # the older spelling of the factor
    rope__scaling__type: str = "linear"
    rope__scaling__factor: float = 0.0
    rope__scaling__finetuned: bool = True
    rope__scaling__original_context_length: int | None = None
    rope__scaling__yarn_attn_factor: float | None = None
    rope__scaling__yarn_beta_fast: float | None = None
    rope__scaling__yarn_beta_slow: float | None = None
    rope__scaling__yarn_log_multiplier: float = 0.0
    rope__scaling__yarn_truncate: bool | None = None
    expert_count: CountOrZero = 0
    expert_used_count: CountOrZero = 0
    expert_feed_forward_length: Size | None = None
    expert_shared_count: CountOrZero = 0
    expert_shared_feed_forward_length: _SizeOrZero | None = None
    expert_group_count: CountOrZero = 0
    expert_group_used_count: CountOrZero = 0
    expert_weights_scale: float = 1.0
    expert_weights_norm: bool = False
    expert_gating_func: int | None = None
    leading_dense_block_count: CountOrZero = 0
    embedding_scale: float | None = None
    residual_scale: float | None = None
    logit_scale: float | None = None
    final_logit_softcapping: float | None = None
    ssm__conv_kernel: Count | None = None
    ssm__state_size: Count | None = None
    ssm__group_count: Count | None = None
    ssm__time_step_rank: Count = 1
    ssm__inner_size: _SizeOrZero = 0
    # Any other value changes the maths in a way that no family has.
    attention__causal: Literal[True] = True
    attention__rope_pattern: None = None
    attention__temperature_scale: Annotated[float, msgspec.Meta(ge=0, le=0)] = 0.0
    rope__scaling__attn_factor: Annotated[float, msgspec.Meta(ge=1, le=1)] = 1.0
    rope__scaling__yarn_ext_factor: Annotated[float, msgspec.Meta(ge=1, le=1)] = 1.0

    @property
    def layers(self) -> int:
        return self.block_count - self.nextn_predict_layers

    @property
    def head_dim(self) -> int:
        return self.attention__key_length or self.embedding_length // self.attention__head_count

    def by_layer(self, value: int | list[int] | None) -> list[int | None]:
        if isinstance(value, list) and len(value) != self.block_count:
            raise ModelError(f"a key lists {len(value)} layers, of {self.block_count}")
        return [*value[: self.layers]] if isinstance(value, list) else [value] * self.layers

    def rope(self, *, truncate: bool = True) -> Config:
        factor, kind = self.rope__scaling__factor or self.rope__scale_linear, "default"
        if self.rope__scaling__type != "none" and (factor or self.rope__scaling__type != "linear"):
            kind = self.rope__scaling__type
        given, strength = self.rope__scaling__yarn_truncate, self.rope__scaling__yarn_log_multiplier
        return {
            "rope_type": kind,
            "rope_theta": self.rope__freq_base,
            "factor": factor or None,
            "original_max_position_embeddings": self.rope__scaling__original_context_length or None,
            "attention_factor": self.rope__scaling__yarn_attn_factor,
            "beta_fast": self.rope__scaling__yarn_beta_fast,
            "beta_slow": self.rope__scaling__yarn_beta_slow,
            "truncate": truncate if given is None else given,
            **dict.fromkeys(("mscale", "mscale_all_dim"), strength * 10),
        }

    def layer_types(self, usual_pattern: int) -> list[str]:
        """A pattern that is a number is the period of the layers with full attention."""
        slides = self.attention__sliding_window_pattern or usual_pattern
        if isinstance(slides, int):
            period = slides if self.attention__sliding_window else 1
            slides = [(layer + 1) % period > 0 for layer in range(self.layers)]
        return ["sliding_attention" if each else "full_attention" for each in slides]


Names = Collection[str]  # of the file's tensors


def _has(names: Names, *endings: str) -> bool:
    return any(name.endswith(endings) for name in names)


def _common(keys: Keys, names: Names) -> Config:
    """A layer that differs from the first is found by its tensors' shapes."""
    heads, rotating = keys.attention__head_count, keys.rope__dimension_count
    return {
        "hidden_size": keys.embedding_length,
        "intermediate_size": keys.by_layer(keys.feed_forward_length)[0] or None,
        "num_hidden_layers": keys.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.by_layer(keys.attention__head_count_kv)[0] or heads,
        "head_dim": keys.head_dim,
        "max_position_embeddings": keys.context_length,
        "rms_norm_eps": keys.attention__layer_norm_rms_epsilon,
        "rope_parameters": keys.rope(),
        "partial_rotary_factor": rotating and rotating / max(keys.head_dim, 1),
        "tie_word_embeddings": "output.weight" not in names,
        "attention_bias": _has(names, "attn_output.bias"),
        "mlp_bias": _has(names, "ffn_up.bias"),
        "num_local_experts": keys.expert_count or None,
        "num_experts": keys.expert_count or None,
        "num_experts_per_tok": keys.expert_used_count,
        "moe_intermediate_size": keys.expert_feed_forward_length,
    }


def _llama(keys: Keys, names: Names) -> Config:
    """Mistral's files have this architecture too, and no window."""
    return {"model_type": "mixtral"} if keys.expert_count else {}


def _granite(keys: Keys, names: Names) -> Config:
    if not keys.rope__scaling__finetuned:
        raise ModelError("a Granite without RoPE (rope.scaling.finetuned) is not supported")
    return {
        "model_type": "granitemoe" if keys.expert_count else "granite",
        "embedding_multiplier": keys.embedding_scale or None,
        "residual_multiplier": keys.residual_scale or None,
        "attention_multiplier": keys.attention__scale or max(keys.head_dim, 1) ** -0.5,
        "logits_scaling": keys.logit_scale or None,
    }


def _qwen3_moe(keys: Keys, names: Names) -> Config:
    dense = [layer for layer in range(keys.layers) if f"blk.{layer}.ffn_up.weight" in names]
    return {"norm_topk_prob": True, "mlp_only_layers": dense}


def _gpt_oss(keys: Keys, names: Names) -> Config:
    return {
        "sliding_window": keys.attention__sliding_window,
        "layer_types": keys.layer_types(2),
        "rope_parameters": keys.rope(truncate=False),  # older files do not say
    }


def _sigmoid_routing(keys: Keys, names: Names) -> Config:
    if keys.expert_gating_func not in (None, _SIGMOID) or not _has(names, "exp_probs_b.bias"):
        raise ModelError("only sigmoid routing with exp_probs_b is supported in this architecture")
    return {}


def _deepseek(keys: Keys, names: Names) -> Config:
    """Older files have one `attn_kv_b`, a head's sizes under the plain keys, and no groups."""
    rotating = keys.rope__dimension_count or 0
    groups = keys.expert_group_count, keys.expert_group_used_count
    if not all(groups):
        groups = (8, 4) if keys.expert_count == _DEEPSEEK_V3_EXPERTS else (1, 1)
    return _sigmoid_routing(keys, names) | {
        "num_key_value_heads": None,
        "partial_rotary_factor": None,
        "kv_lora_rank": keys.attention__kv_lora_rank,
        "q_lora_rank": keys.attention__q_lora_rank or _NULL,
        "qk_nope_head_dim": (keys.attention__key_length_mla or keys.head_dim) - rotating,
        "qk_rope_head_dim": rotating,
        "v_head_dim": keys.attention__value_length_mla or keys.attention__value_length,
        "first_k_dense_replace": keys.leading_dense_block_count,
        "n_shared_experts": keys.expert_shared_count,
        "n_group": groups[0],
        "topk_group": groups[1],
        "norm_topk_prob": keys.expert_weights_norm,
        "routed_scaling_factor": keys.expert_weights_scale,
    }


def _qwen3_5(keys: Keys, names: Names) -> Config:
    recurrent = (keys.attention__recurrent_layers or [])[: keys.layers]
    kinds = ["linear_attention" if each else "full_attention" for each in recurrent]
    return {
        "layer_types": kinds or None,
        "full_attention_interval": keys.full_attention_interval,
        "linear_conv_kernel_dim": keys.ssm__conv_kernel,
        "linear_key_head_dim": keys.ssm__state_size,
        "linear_value_head_dim": keys.ssm__inner_size // keys.ssm__time_step_rank,
        "linear_num_key_heads": keys.ssm__group_count,
        "linear_num_value_heads": keys.ssm__time_step_rank,
        "shared_expert_intermediate_size": keys.expert_shared_feed_forward_length,
    }


def _gemma(keys: Keys) -> Config:
    local = {"rope_theta": keys.rope__freq_base_swa}
    return {
        "sliding_window": keys.attention__sliding_window or None,
        "layer_types": keys.layer_types(6),
        "rope_parameters": {"full_attention": keys.rope(), "sliding_attention": local},
        "final_logit_softcapping": keys.final_logit_softcapping or None,
    }


def _gemma3(keys: Keys, names: Names) -> Config:
    """The scale of the scores is not in the file. Only the 27B model's is not the usual one."""
    is_27b = keys.layers == _GEMMA3_27B_LAYERS
    scalar = keys.embedding_length // keys.attention__head_count if is_27b else keys.head_dim
    return _gemma(keys) | {"query_pre_attn_scalar": scalar}


def _gemma4(keys: Keys, names: Names) -> Config:
    """`rope_freqs` stops the pairs that do not rotate."""
    if "rope_freqs.weight" not in names:
        raise ModelError("the file lacks rope_freqs.weight; convert the model again")
    config, widths = _gemma(keys), keys.by_layer(keys.feed_forward_length)
    sizes = {"full_attention": keys.head_dim, "sliding_attention": keys.attention__key_length_swa}
    layers = zip(config["layer_types"], keys.by_layer(keys.attention__head_count_kv), strict=False)
    keyed = (name for name in names if name.endswith("attn_k.weight"))
    return config | {
        "partial_rotary_factor": None,
        "per_layer_config": {
            str(index): {"head_dim": sizes[kind], "num_key_value_heads": kv_heads}
            for index, (kind, kv_heads) in enumerate(layers)
        },
        "attention_k_eq_v": any(name.replace("attn_k", "attn_v") not in names for name in keyed),
        "num_kv_shared_layers": keys.attention__shared_kv_layers,
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys.embedding_length_per_layer_input,
        "enable_moe_block": keys.expert_count > 0,
        "top_k_experts": keys.expert_used_count or None,
    }


def _gpt2(keys: Keys, names: Names) -> Config:
    return {
        "n_inner": keys.by_layer(keys.feed_forward_length)[0],
        "layer_norm_epsilon": keys.attention__layer_norm_epsilon,
    }


class Architecture(NamedTuple):
    model_type: str
    own_keys: Callable[[Keys, Names], Config] = lambda keys, names: {}
    paired_rope: bool = False  # the converter has put the two rows of a rotating pair side by side

    def config(self, keys: Keys, names: Names, vocab_size: int) -> Config:
        if keys.layers < 1:
            raise ModelError("the file has only layers for multi-token prediction; use the model's")
        sizes = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), vocab_size)
        given = {"model_type": self.model_type} | sizes | _common(keys, names)
        given |= self.own_keys(keys, names)
        return {k: None if v is _NULL else v for k, v in given.items() if v is not None}


ARCHITECTURES: Mapping[str, Architecture] = {
    "llama": Architecture("llama", _llama, paired_rope=True),
    "granite": Architecture("granite", _granite, paired_rope=True),
    "granitemoe": Architecture("granitemoe", _granite, paired_rope=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "qwen35": Architecture("qwen3_5_text", _qwen3_5),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen3_5),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss),
    "minimax-m2": Architecture("minimax_m2", _sigmoid_routing),
    "deepseek2": Architecture("deepseek_v3", _deepseek),
    "gemma3": Architecture("gemma3_text", _gemma3),
    "gemma4": Architecture("gemma4_text", _gemma4),
    "gpt2": Architecture("gpt2", _gpt2),
}
