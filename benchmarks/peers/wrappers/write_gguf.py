"""Writes a Llama checkpoint with a byte-level BPE tokenizer, such as SmolLM2's, as GGUF."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import load_file


def write(folder: Path, target: Path, precision: str) -> None:
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        sys.exit("only a Llama with unscaled rotary embeddings can be written as GGUF")
    unfinished = target.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, "llama")
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{precision}"])
    _add_shape(writer, config)
    _add_tokenizer(writer, json.loads((folder / "tokenizer.json").read_text()), config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for file in sorted(folder.glob("*.safetensors")):
        for source, tensor in load_file(file).items():
            if heads := rotated.get(source.split(".")[-2]):
                tensor = _with_adjacent_pairs(tensor, heads)
            name = names.get_name(source, try_suffixes=(".weight", ".bias"))
            if tensor.ndim == 1:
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
