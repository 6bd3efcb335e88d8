"""Tiny checkpoints as GGUF files, laid out as llama.cpp's converter does, by the `gguf` package."""

import itertools
import json
import re
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from splitserve.models.quantization.ggml import GGML_TYPES
from testkit.block_formats import ggml_rows

ALL_TYPES = (*GGML_TYPES, "F16", "BF16", "F32")
_ARCHITECTURES = {
    **dict.fromkeys(("mistral", "mixtral"), "llama"),
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gpt_oss": "gpt-oss",
    "minimax_m2": "minimax-m2",
    "deepseek_v3": "deepseek2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
}
# Each key of the metadata, and the config's keys that may give it.
_KEYS = {
    "block_count": "num_hidden_layers n_layer",
    "context_length": "max_position_embeddings n_positions",
    "embedding_length": "hidden_size n_embd",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "feed_forward_length": "intermediate_size n_inner",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.key_length_mla": "qk_head_dim",
    "attention.value_length_mla": "v_head_dim",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.scale": "attention_multiplier",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "qk_rope_head_dim",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "leading_dense_block_count": "first_k_dense_replace",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_RENAMED = {  # the ends of names that the package's map lacks
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
    "e_score_correction_bias": "exp_probs_b.bias",
    "dt_bias": "ssm_dt.bias",
    "sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
}
_IN_FLOATS = re.compile(r"ffn_gate_inp|position_embd|ssm_conv1d|\.bias$")


@dataclass
class GGUFModel:
    """What a file holds, which a test may change before it writes it."""

    metadata: dict
    tensors: dict  # by name: a float32 array, or the name of a type and its bytes

    def write(self, path, **options):
        """`options` are the writer's, such as `split_max_tensors`."""
        writer = gguf.GGUFWriter(path, self.metadata["general.architecture"], **options)
        for key, value in self.metadata.items():
            if key != "general.architecture":
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            kind, data = tensor if isinstance(tensor, tuple) else ("F32", tensor)
            writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def to_gguf(folder, types=ALL_TYPES):
    """From a checkpoint that `make_model` saved with `fused=True`.

    Its matrices become random ones, in each of `types` in turn. The checkpoint is given the same
    values, so that transformers is the oracle for the file.
    """
    folder, rng, turns = Path(folder), np.random.default_rng(0), itertools.cycle(types)
    config = json.loads((folder / "config.json").read_text())
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    saved = load_file(folder / "model.safetensors")
    saved = {name: values.copy() for name, values in saved.items()}
    model = GGUFModel(_metadata(architecture, config) | _vocabulary(folder, config), {})
    for original, values in saved.items():
        flat = values.reshape(-1)
        places = np.arange(flat.size).reshape(values.shape)
        for name, index in _laid_out(architecture, config, original, places).items():
            if index.ndim == 1 or _IN_FLOATS.search(name):
                model.tensors[name] = _adjusted(architecture, name, flat[index])
                continue
            kind = next(each for each in turns if index.shape[-1] % _block_size(each) == 0)
            data = _encoded(kind, flat[index], rng)
            flat[index] = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
            model.tensors[name] = kind, data
    if (factors := _rope_factors(config, model.metadata)) is not None:
        model.tensors["rope_freqs.weight"] = factors.astype(np.float32)
    save_file(saved, folder / "model.safetensors", {"format": "pt"})
    return model


def _block_size(kind):
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]


def _encoded(kind, values, rng):
    if kind not in GGML_TYPES:
        return gguf.quantize(np.ascontiguousarray(values), gguf.GGMLQuantizationType[kind])
    *outer, inputs = values.shape
    return ggml_rows(kind, np.prod(outer), inputs, rng, values.std()).reshape(*outer, -1)


def _adjusted(architecture, name, values):
    if name.endswith("ssm_a"):
        return -np.exp(values)
    is_norm = name.endswith("norm.weight") and "ssm_norm" not in name
    return values + np.float32(is_norm and architecture.startswith(("gemma3", "qwen35")))


def _laid_out(architecture, config, name, index):
    """Each GGUF tensor that a checkpoint's becomes, as the places of its values in that."""
    block = "blk.{}.".format(*re.findall(r"\.(\d+)\.", name) or [""])
    is_gpt_oss, heads = architecture == "gpt-oss", config.get("num_attention_heads")
    if (is_gpt_oss and index.ndim == 3) or (".c_" in name and index.ndim == 2):
        index = index.swapaxes(-1, -2)
    if "gate_up_proj" in name:
        suffix = "bias" if name.endswith("bias") else "weight"
        if architecture == "gemma4":
            return {f"{block}ffn_gate_up_exps.weight": index}
        gate, up = (index[:, ::2], index[:, 1::2]) if is_gpt_oss else np.split(index, 2, 1)
        return {f"{block}ffn_gate_exps.{suffix}": gate, f"{block}ffn_up_exps.{suffix}": up}
    if "kv_b_proj" in name:
        by_head = index.reshape(heads, -1, index.shape[1])
        keys, values = np.split(by_head, [config["qk_nope_head_dim"]], 1)
        return {f"{block}attn_k_b.weight": keys.swapaxes(1, 2), f"{block}attn_v_b.weight": values}
    if architecture.startswith(("llama", "granite")) and re.search("[qk]_proj", name):
        count = heads if "q_proj" in name else config["num_key_value_heads"]
        index = index.reshape(count, 2, -1, *index.shape[1:]).swapaxes(1, 2).reshape(index.shape)
    if "linear_attn" in name and ".norm." not in name:
        index = _with_value_heads_tiled(config, name, index.squeeze())
    if ending := next((each for each in _RENAMED if name.endswith(each)), None):
        return {block + _RENAMED[ending]: index}
    [arch] = (key for key, value in gguf.MODEL_ARCH_NAMES.items() if value == architecture)
    return {gguf.get_tensor_name_map(arch, 8).get_name(name, (".weight", ".bias")): index}


def _with_value_heads_tiled(config, name, index):
    key_heads, value_heads = (config[f"linear_num_{each}_heads"] for each in ("key", "value"))
    index = index.T if "out_proj" in name else index
    keys = 2 * key_heads * config["linear_key_head_dim"] if re.search("qkv|conv", name) else 0
    values = index[keys:].reshape(key_heads, value_heads // key_heads, -1).swapaxes(0, 1)
    index = np.concatenate([index[:keys], values.reshape(-1, *index.shape[1:])])
    return index.T if "out_proj" in name else index


def _rope(config):
    rope = config.get("rope_parameters", {})
    return rope.get("full_attention", rope)


def _metadata(architecture, config):
    rope, kinds = _rope(config), config.get("layer_types") or []
    given = {key: value for key, value in (config | rope).items() if value is not None}
    keys = {key: given[n] for key, names in _KEYS.items() for n in names.split() if n in given}
    if rope.get("rope_type") in ("linear", "yarn"):
        keys["rope.scaling.type"], keys["rope.scaling.factor"] = rope["rope_type"], rope["factor"]
        keys["rope.scaling.original_context_length"] = given.get("original_max_position_embeddings")
        keys["rope.scaling.yarn_log_multiplier"] = rope.get("mscale_all_dim", 0) * 0.1
    if architecture.startswith(("qwen35", "minimax")):
        keys["rope.dimension_count"] = int(given["head_dim"] * given["partial_rotary_factor"])
    if architecture.startswith("qwen35"):
        keys["ssm.inner_size"] = given["linear_value_head_dim"] * given["linear_num_value_heads"]
        keys["attention.recurrent_layers"] = [each == "linear_attention" for each in kinds]
    if architecture.startswith("gemma"):
        keys["attention.sliding_window_pattern"] = [each == "sliding_attention" for each in kinds]
        keys["rope.freq_base_swa"] = given["rope_parameters"]["sliding_attention"]["rope_theta"]
    if architecture == "gemma4":
        own = {int(index): each for index, each in given["per_layer_config"].items()}
        layers = [given | own.get(index, {}) for index in range(len(kinds))]
        wide = given["num_kv_shared_layers"] * given["use_double_wide_mlp"]
        widths = [1] * (len(kinds) - wide) + [2] * wide
        keys["feed_forward_length"] = [each * given["intermediate_size"] for each in widths]
        keys["attention.head_count_kv"] = [each["num_key_value_heads"] for each in layers]
        keys["attention.key_length"] = layers[-1]["head_dim"]
        keys["attention.key_length_swa"] = given["head_dim"]
    named = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    return {"general.architecture": architecture} | named


def _rope_factors(config, metadata):
    rope = _rope(config)
    if rope.get("rope_type") == "proportional":
        pairs = metadata["gemma4.attention.key_length"] // 2
        return np.where(np.arange(pairs) < pairs * rope["partial_rotary_factor"], 1, 1e30)
    if rope.get("rope_type") == "llama3":
        plain = rope["rope_theta"] ** -np.linspace(0, 1, config["head_dim"] // 2, endpoint=False)
        turns = rope["original_max_position_embeddings"] * plain / (2 * np.pi)
        ends = rope["low_freq_factor"], rope["high_freq_factor"]
        return 1 / np.interp(turns, ends, (1 / rope["factor"], 1))
    return None


def _vocabulary(folder, config):
    saved = json.loads((folder / "tokenizer.json").read_text())
    vocab, special = saved["model"]["vocab"], {each["id"] for each in saved["added_tokens"]}
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": sorted(vocab, key=vocab.get),
        "token_type": [int(kinds[index in special]) for index in range(len(vocab))],
        "merges": [" ".join(pair) for pair in saved["model"]["merges"]],
        "bos_token_id": config["bos_token_id"],
        "eos_token_id": config["eos_token_id"],
        "add_bos_token": True,
    }
    template = {"tokenizer.chat_template": (folder / "chat_template.jinja").read_text()}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template
