"""Writing FP8, MXFP4, compressed-tensors and ModelOpt checkpoints.

A writer takes a float checkpoint's tensors, and gives the quantised tensors, the values that the
format's library reads back from them, and the config.
"""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

E4M3 = torch.float8_e4m3fn
_MATRIX = re.compile(r"(layers\.\d+\..*|lm_head)\.weight$|_proj$")


def write_quantized(original, folder, writer):
    """Returns two folders: the quantised checkpoint, and a float32 one of the same values."""
    folders = Path(folder, "quantised"), Path(folder, "dequantised")
    tensors = load_file(Path(original, "model.safetensors"))
    matrices = {n: t for n, t in tensors.items() if _MATRIX.search(n) and t.ndim > 1}
    matrices = {n: t for n, t in matrices.items() if "conv1d" not in n}
    torch.manual_seed(0)
    stored, values, settings = writer(matrices)
    others = {name: tensor for name, tensor in tensors.items() if name not in values}
    for path, own in zip(folders, (stored, values), strict=True):
        shutil.copytree(original, path, ignore=shutil.ignore_patterns("*.safetensors"))
        own = {name: tensor.contiguous().clone() for name, tensor in own.items()}
        save_file(others | own, path / "model.safetensors", {"format": "pt"})
    if "quantization" in settings:
        (folders[0] / "hf_quant_config.json").write_text(json.dumps(settings))
    else:
        config = folders[0] / "config.json"
        keys = json.loads(config.read_text()) | {"quantization_config": settings}
        config.write_text(json.dumps(keys))
    return tuple(map(str, folders))


def fp8(block=None, *, end="_scale_inv", skip=r"lm_head|gate\.weight", **settings):
    """By transformers' quantiser. `block` may be "channel", and by default is the whole matrix."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    def write(matrices):
        stored, values = {}, {}
        for name, matrix in matrices.items():
            if re.search(skip, name):
                continue
            rows, columns = matrix.shape[-2:]
            size = {None: (rows, columns), "channel": (1, columns)}.get(block, block)
            config = SimpleNamespace(weight_block_size=size, scale_fmt=settings.get("scale_fmt"))
            owner = SimpleNamespace(quantization_config=config)
            # transformers takes only whole blocks, so the last are filled up as DeepSeek does.
            padded = torch.nn.functional.pad(matrix, (0, -columns % size[1], 0, -rows % size[0]))
            codes, scales = Fp8Quantize(owner).convert({name: padded}).values()
            read = Fp8Dequantize(owner)._dequantize_one(codes, scales, torch.float32)
            stored[name], values[name] = codes[..., :rows, :columns], read[..., :rows, :columns]
            stored[name + end] = scales if block else scales.squeeze()
            if not block:
                stored[name.removesuffix("weight") + "input_scale"] = torch.tensor(0.1)
        size = {"weight_block_size": block} if isinstance(block, tuple) else {}
        return stored, values, {"quant_method": "fp8"} | size | settings

    return write


def mxfp4(matrices):
    """Random codes for gpt-oss's experts."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored, values = {}, {}
    for name in filter(re.compile("experts").search, matrices):
        experts, inputs, outputs = matrices[name].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return stored, values, {"quant_method": "mxfp4"}


def modelopt(**settings):
    """As its `export_hf_checkpoint` does. The package itself would bring in much else."""
    layers = settings.get("quantized_layers")
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    levels = torch.cat([levels, -levels])

    def algorithm(path):
        if not layers:
            return None if path in settings["exclude_modules"] else settings["quant_algo"]
        return next(
            (layers[n]["quant_algo"] for n in layers if f"{path}.".startswith(f"{n}.")), None
        )

    def write(matrices):
        stored, values = {}, {}
        for name, matrix in matrices.items():
            path = name.removesuffix(".weight")
            if algorithm(path) == "FP8":
                scale = matrix.abs().max() / 448
                parts = {"weight": (matrix / scale).to(E4M3), "weight_scale": scale}
                values[name] = parts["weight"].float() * scale
            elif algorithm(path):
                blocks, whole = matrix.unflatten(1, (-1, 16)), matrix.abs().max() / 6 / 448
                scales = (blocks.abs().amax(2) / 6 / whole).to(E4M3)
                both = (scales.float() * whole)[..., None]
                codes = ((blocks / both)[..., None] - levels).abs().argmin(3)
                values[name] = (levels[codes] * both).flatten(1)
                pairs = (codes[..., ::2] | codes[..., 1::2] << 4).flatten(1).to(torch.uint8)
                parts = {"weight": pairs, "weight_scale": scales, "weight_scale_2": whole}
            else:
                continue
            parts["input_scale"] = torch.tensor(0.1)
            if path.endswith("k_proj"):
                parts["k_scale"] = torch.tensor(1.0)
            stored |= {f"{path}.{part}": tensor for part, tensor in parts.items()}
        return stored, values, {"quantization": settings | {"kv_cache_quant_algo": "FP8"}}

    return write


def compressed(*groups, ignore=("lm_head",), dtype=torch.bfloat16, act_order=False):
    """By the library. A group is its targets, a preset's name, and changes to its `weights`."""

    def write(matrices):
        from compressed_tensors import quantization as q
        from compressed_tensors.compressors import ModelCompressor

        schemes = {}
        for targets, preset, changes in groups:
            keys = q.preset_name_to_scheme(preset, targets).model_dump()
            keys["weights"] |= changes
            schemes[f"group_{len(schemes)}"] = q.QuantizationScheme(**keys)
        model = _linear_modules({name: matrix.to(dtype) for name, matrix in matrices.items()})
        q.apply_quantization_config(
            model, q.QuantizationConfig(config_groups=schemes, ignore=ignore)
        )
        chosen = {n: m for n, m in model.named_modules() if hasattr(m, "quantization_scheme")}
        for module in chosen.values():
            _calibrate(module)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        stored, values = {}, {}
        for path, module in chosen.items():
            parts = module.state_dict()
            values[f"{path}.weight"] = _decompress(parts, module.quantization_scheme)
            if act_order:
                values[f"{path}.weight"] = _scatter(parts, values[f"{path}.weight"])
            stored |= {f"{path}.{part}": tensor for part, tensor in parts.items()}
        settings = compressor.quantization_config.model_dump(mode="json") | {"ignore": ignore}
        for group in settings["config_groups"].values() if act_order else ():
            group["weights"]["actorder"] = "group"
        return stored, values, settings

    return write


def _linear_modules(matrices):
    """Under the checkpoint's names, with a module for each expert, as llm-compressor has them."""
    model = torch.nn.Module()
    for name, matrix in matrices.items():
        *parents, last, _ = name.split(".")
        parent = model
        for each in parents:
            if not hasattr(parent, each):
                parent.add_module(each, torch.nn.Module())
            parent = getattr(parent, each)
        parent.add_module(
            last, torch.nn.Linear(*matrix.shape[::-1], bias=False, dtype=matrix.dtype)
        )
        getattr(parent, last).weight.data = matrix
    return model


def _calibrate(module):
    """The min-max observer, which is llm-compressor's and not the library's."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    matrix, args, shape = (
        module.weight.data,
        module.quantization_scheme.weights,
        module.weight_scale.shape,
    )
    rows, columns = matrix.shape
    size = args.block_structure or (rows // shape[0], args.group_size or columns)
    padded = torch.nn.functional.pad(matrix, (0, -columns % size[1], 0, -rows % size[0]))
    blocks = padded.unflatten(1, (-1, size[1])).unflatten(0, (-1, size[0]))
    whole = None
    if hasattr(module, "weight_global_scale"):
        whole = module.weight_global_scale.data = generate_gparam(matrix.min(), matrix.max())
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, whole)
    module.weight_scale.data.copy_(scales.reshape(shape))
    if not args.symmetric:
        module.weight_zero_point.data.copy_(zeros.reshape(shape))


def _decompress(parts, scheme):
    """In float32. Left to itself, the library rounds each product to its scale's type."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    scales = parts["weight_scale"]
    scales = scales if scales.dtype == torch.uint8 else scales.float()
    if (whole := parts.get("weight_global_scale")) is not None:
        rows, pairs = parts["weight_packed"].shape
        codes = unpack_fp4_from_uint8(parts["weight_packed"], rows, 2 * pairs).float()
        return dequantize(codes, scales, args=scheme.weights, global_scale=whole)
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    return compressor.decompress(parts | {"weight_scale": scales}, scheme)["weight"].float()


def _scatter(parts, values):
    """Act-order, which published checkpoints have and the library no longer writes."""
    from compressed_tensors.compressors.pack_quantized import pack_to_int32, unpack_from_int32

    order = torch.randperm(values.shape[1])
    codes = unpack_from_int32(parts["weight_packed"], 4, values.shape)
    parts["weight_packed"] = pack_to_int32(codes[:, order], 4)
    parts["weight_g_idx"] = (order // (len(order) // parts["weight_scale"].shape[1])).int()
    return values[:, order]
