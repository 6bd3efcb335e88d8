"""Writes AWQ and GPTQ checkpoints as their own tools do. Shares no code with the loader."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

_LAYER_MATRIX = re.compile(r"\.(layers|h)\.\d+\.")


@dataclass(frozen=True)
class Recipe:
    format: str = "gptq"  # or gptq_v2, or awq
    bits: int = 4
    group_size: int = 32
    symmetric: bool = False
    act_order: bool = False
    head: bool = False
    by_gptqmodel: bool = False
    skip: str | None = None  # a pattern for the matrices that stay in floats

    @property
    def settings(self):
        shared = {"bits": self.bits, "group_size": self.group_size}
        if self.format == "awq":
            return shared | {"quant_method": "awq", "version": "gemm", "zero_point": True}
        return shared | {
            "quant_method": "gptq",
            "checkpoint_format": self.format,
            "sym": self.symmetric,
            "desc_act": self.act_order,
            "lm_head": self.head,
            "meta": {"quantizer": ["gptqmodel:2.2.0"]} if self.by_gptqmodel else None,
        }


def pack_checkpoint(original, folder, recipe):
    """Returns two folders: the packed checkpoint, and a float32 one of the same values."""
    folders = Path(folder, "packed"), Path(folder, "dequantised")
    random, packed, floats = np.random.default_rng(0), {}, {}
    for name, tensor in load_file(Path(original, "model.safetensors")).items():
        packed[name], floats[name] = tensor, tensor.astype(np.float32)
        chosen = _LAYER_MATRIX.search(name) or (recipe.head and name == "lm_head.weight")
        if tensor.ndim != 2 or not chosen or (recipe.skip and re.search(recipe.skip, name)):
            continue
        is_conv1d = ".c_" in name
        parts, values = _quantise(floats[name] if is_conv1d else floats[name].T, recipe, random)
        floats[name] = np.ascontiguousarray(values if is_conv1d else values.T)
        del packed[name]
        packed |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
    for path, tensors in zip(folders, (packed, floats), strict=True):
        shutil.copytree(original, path, ignore=shutil.ignore_patterns("*.safetensors"))
        save_file(tensors, path / "model.safetensors", {"format": "pt"})
    config = folders[0] / "config.json"
    keys = json.loads(config.read_text()) | {"quantization_config": recipe.settings}
    config.write_text(json.dumps(keys))
    return tuple(map(str, folders))


def _quantise(weight, recipe, random):
    """`weight` is [inputs, outputs]. Rounds to the nearest code."""
    top, size = 2**recipe.bits - 1, len(weight) if recipe.group_size == -1 else recipe.group_size
    g_idx = np.arange(len(weight), dtype=np.int32) // size
    if recipe.act_order:
        random.shuffle(g_idx)
    groups = [weight[g_idx == group] for group in range(g_idx.max() + 1)]
    low = np.stack([group.min(0, initial=0) for group in groups])
    high = np.stack([group.max(0, initial=0) for group in groups])
    if recipe.symmetric:
        high = np.maximum(high, -low)
        low = -high
    scales = np.maximum((high - low) / top, 1e-6).astype(np.float16)
    zeros = np.full_like(low, (top + 1) // 2) if recipe.symmetric else np.rint(-low / scales)
    zeros = zeros.clip(0, top)
    if not recipe.symmetric:
        zeros[0, :2] = 0, top  # the ends of the range, where the conventions differ
    codes = (np.rint(weight / scales[g_idx]) + zeros[g_idx]).clip(0, top)
    values = (codes - zeros[g_idx]) * scales[g_idx].astype(np.float32)

    if recipe.format == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        parts = {"qweight": _words(codes, order), "qzeros": _words(zeros, order)}
    else:
        order = range(32 // recipe.bits)
        parts = {"qweight": _words(codes.T, order).T, "qzeros": _words(zeros, order)}
        parts["g_idx"] = g_idx
        if recipe.format == "gptq" and recipe.by_gptqmodel:
            parts["qzeros"] -= _words(np.ones_like(zeros), order)
        elif recipe.format == "gptq":
            parts["qzeros"] = _words((zeros - 1) % (top + 1), order)
    return {key: np.ascontiguousarray(t) for key, t in (parts | {"scales": scales}).items()}, values


def _words(codes, order):
    """Each row's codes, with the `order[i]`th of every word's at position `i` from the low end."""
    words = np.zeros((len(codes), codes.shape[1] // len(order)), np.uint32)
    for position, column in enumerate(order):
        words |= codes[:, column :: len(order)].astype(np.uint32) << (position * 32 // len(order))
    return words.view(np.int32)
