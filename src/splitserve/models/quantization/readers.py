"""Which of a checkpoint's matrices are quantised, and what reads each.

The tensors decide the first. The config says only how, since its lists of modules are often loose.
"""

from collections.abc import Mapping
from typing import Protocol

from splitserve.models.loader.named import NamedTensors
from splitserve.models.loader.stores import FLOATS, TensorInfo
from splitserve.models.loader.tensors import Module
from splitserve.models.quantization.packed import CompressedReader, PackedReader
from splitserve.models.quantization.scaled import ScaledReader
from splitserve.models.spec import ModelSpec
from splitserve.models.weights import WeightFormat

# Tensors that a quantiser may add. Activations and KV are scaled as they are computed.
UNUSED_ENDS = (
    *(f".{of}_{part}" for of in ("input", "output", *"qkv") for part in ("scale", "zero_point")),
    ".input_global_scale",
    ".input_scale_ub",
    "activation_scale",
    ".kv_scale",
    ".prob_scale",
    ".weight_shape",
)


class Reader(Protocol):
    """Of one stored matrix, or of the same matrix in each of a layer's experts."""

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """By what follows the module's path in their names. "float32" admits any float."""

    def read(self, module: Module, rows: range, columns: range) -> WeightFormat: ...


def is_quantized(tensors: NamedTensors, module: Module) -> bool:
    name = module.values
    if name in tensors and tensors.info(name).dtype not in FLOATS:
        return True
    return any(each in tensors for each in (*module.packed, f"{name}_scale", f"{name}_scale_inv"))


def reader_for(spec: ModelSpec, tensors: NamedTensors, module: Module) -> Reader | None:
    """None if the config does not cover it. `module` is the last that shares its tensors."""
    if spec.quantization and spec.quantization.method != "int8" and not module.fused:
        return PackedReader(spec.quantization, tensors, module)
    blocks = spec.block_quantization
    scheme = blocks and not blocks.at_load and blocks.likely_scheme(module.weight)
    if not scheme:
        return None
    return (CompressedReader if scheme.in_groups else ScaledReader)(scheme, tensors, module)
