"""Writes a Llama or Granite MoE checkpoint with a byte-level BPE tokenizer as GGUF."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE}


def write(folder: Path, target: Path, precision: str) -> None:
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] not in _ARCHITECTURES or config.get("rope_scaling"):
        sys.exit("only Llama and Granite MoE, with unscaled rotary embeddings, can be made GGUF")
    unfinished = target.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, config["model_type"])
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{precision}"])
    _add_shape(writer, config)
    if config["model_type"] == "granitemoe":
        _add_granite(writer, config)
    _add_tokenizer(writer, json.loads((folder / "tokenizer.json").read_text()), config)
    for name, tensor in _tensors(folder, config):
        if tensor.ndim == 1 or "ffn_gate_inp" in name:  # as llama.cpp's converter keeps routers
            writer.add_tensor(name, tensor.astype(np.float32))
        elif precision == "F16":
            writer.add_tensor(name, tensor.astype(np.float16))
        else:
            raw = tensor.astype(ml_dtypes.bfloat16).view(np.uint8)
            writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.replace(target)


def _tensors(folder: Path, config: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """By their names in GGUF."""
    architecture = _ARCHITECTURES[config["model_type"]]
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for file in sorted(folder.glob("*.safetensors")):
        for source, tensor in load_file(file).items():
            parts = source.split(".")
            if heads := rotated.get(parts[-2]):
                tensor = _with_adjacent_pairs(tensor, heads)
            if parts[-2] == "input_linear":  # each expert's gate, and then its up
                for side, half in zip(("gate", "up"), np.split(tensor, 2, axis=1), strict=True):
                    yield f"blk.{parts[2]}.ffn_{side}_exps.weight", half
            else:
                yield names.get_name(source, try_suffixes=(".weight", ".bias")), tensor


def _with_adjacent_pairs(rows: np.ndarray, heads: int) -> np.ndarray:
    """transformers rotates row i of a head with row i + half; GGUF, with row i + 1."""
    halves = np.arange(len(rows)).reshape(heads, 2, -1)
    return rows[halves.transpose(0, 2, 1).ravel()]


def _add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_rope_freq_base(float(config.get("rope_parameters", config)["rope_theta"]))


def _add_granite(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])


def _add_tokenizer(writer: gguf.GGUFWriter, saved: dict[str, Any], config: dict[str, Any]) -> None:
    """Both peers refuse a file without one, though prompts reach them as token ids."""
    added = {token["id"]: token["content"] for token in saved["added_tokens"]}
    texts = {index: text for text, index in saved["model"]["vocab"].items()} | added
    ids = range(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([texts.get(index, f"[PAD{index}]") for index in ids])
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if index in added else kinds.NORMAL for index in ids])
    merges = saved["model"]["merges"]
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("precision", choices=("F16", "BF16"))
    write(**vars(parser.parse_args()))
