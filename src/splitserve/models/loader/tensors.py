"""The tensors that a model's spec calls for, and where each of the decoder's modules is in them."""

from collections.abc import Callable
from typing import NamedTuple

from splitserve.config.model import DType
from splitserve.models.families import FAMILIES
from splitserve.models.layers.base import WeightSpec
from splitserve.models.loader.stores import TensorInfo
from splitserve.models.quantization.packed import packed_tensors
from splitserve.models.spec import ModelSpec


class Module(NamedTuple):
    """A weight as a checkpoint stores it: rows of a tensor that others may share."""

    weight: WeightSpec  # unsharded
    path: str  # without the family's prefixes
    rows: range
    transposed: bool


def modules(spec: ModelSpec) -> dict[tuple[str, int | None], Module]:
    family = FAMILIES[spec.family]
    found = {}
    rows_taken = {family.modules.get("positions"): family.position_offset}
    for weight in spec.weights():
        path, layer = family.modules[weight.name], weight.layer
        if layer is not None:
            path = f"{family.layers}{layer}.{path}"
        first = rows_taken.get(path, 0)
        rows_taken[path] = end = first + len(weight.outputs)
        transposed = family.transposed and layer is not None
        found[weight.name, layer] = Module(weight, path, range(first, end), transposed)
    return found


def expected_tensors(
    spec: ModelSpec, dtype: DType, is_packed: Callable[[Module], bool] | None = None
) -> dict[str, TensorInfo]:
    """Unless `is_packed` says otherwise, the matrices that a quantiser usually packs are."""
    scheme = None if spec.quantization_name == "int8" else spec.quantization
    tensors: dict[str, TensorInfo] = {}
    for module in modules(spec).values():  # the last module of a fused tensor gives its size
        weight, outputs = module.weight, module.rows.stop
        inputs = len(weight.inputs)
        packed = is_packed(module) if is_packed else scheme and scheme.covers(weight)
        if weight.kind == "vector":
            own = {"weight": TensorInfo((outputs,), dtype)} if weight.stored else {}
        elif scheme and weight.kind == "linear" and packed:
            own = packed_tensors(scheme, outputs, inputs)
        else:
            shape = (inputs, outputs) if module.transposed else (outputs, inputs)
            own = {"weight": TensorInfo(shape, dtype)}
        if weight.bias:
            own["bias"] = TensorInfo((outputs,), dtype)
        tensors |= {f"{module.path}.{part}": info for part, info in own.items()}
    return tensors
