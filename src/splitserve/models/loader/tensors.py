"""The tensors that a model's spec calls for, and where each of the decoder's modules is in them."""

from collections.abc import Callable, Container, Iterator, Mapping
from typing import NamedTuple

from splitserve.config.model import DType
from splitserve.models.families import FAMILIES
from splitserve.models.families.base import AcrossLayers, ExpertsForm, Parameter
from splitserve.models.layers.base import WeightSpec
from splitserve.models.loader.stores import TensorInfo
from splitserve.models.quantization.packed import packed_tensors
from splitserve.models.spec import ModelSpec

Modules = Mapping[tuple[str, int | None], "Module"]  # by the weight's name and layer


class Module(NamedTuple):
    """A weight as a checkpoint stores it: rows of a tensor that others may share."""

    weight: WeightSpec  # unsharded
    path: str  # without the family's prefixes. `{}` stands for an expert's number
    rows: range
    transposed: bool
    is_parameter: bool = False
    fused: range | None = None  # the experts along its tensors' first axis, if they have one
    first_column: int = 0

    @property
    def values(self) -> str:
        """The name of its tensor, unless it is packed."""
        return self.path if self.is_parameter else f"{self.path}.weight"

    @property
    def bias(self) -> str:
        return f"{self.path}_bias" if self.is_parameter else f"{self.path}.bias"

    def columns(self, inputs: range) -> range:
        return range(self.first_column + inputs.start, self.first_column + inputs.stop)

    def expert(self, number: int) -> "Module":
        if self.fused:
            return self._replace(fused=range(number, number + 1))
        return self._replace(path=self.path.format(number))

    def stored(self, limit: int | None = None) -> Iterator["Module"]:
        """One for each expert that has tensors of its own, up to `limit`, or else just itself."""
        experts = None if self.fused else self.weight.experts
        return map(self.expert, experts[:limit]) if experts else iter([self])


def modules(spec: ModelSpec, form: ExpertsForm | None = None) -> Modules:
    """By default, experts are in the form that the family publishes."""
    family = FAMILIES[spec.family]
    form = form or next(iter(family.experts), ExpertsForm({}))
    paths, found = {**family.modules, **form.modules}, {}
    taken = {paths.get("positions"): family.position_offset}
    for weight in spec.weights():
        own, layer, count = paths[weight.name], weight.layer, len(weight.stored_outputs)
        is_shared = isinstance(own, AcrossLayers)
        path = own if layer is None or is_shared else f"{family.layers}{layer}.{own}"
        fused = weight.experts if weight.name in form.modules and "{}" not in path else None
        first, column = taken.get(path, 0), 0
        if weight.head_stride or (is_shared and weight.kind == "vector"):
            rows = range(count)
        elif is_shared and weight.kind == "table":
            rows, column, taken[path] = range(count), first, first + len(weight.inputs)
        elif fused and form.interleaved and weight.name != "expert_down":
            rows, taken[path] = range(first, 2 * count, 2), first + 1
        else:
            rows, taken[path] = range(first, first + count), first + count
        transposed = form.transposed if fused else family.transposed and layer is not None
        is_parameter = isinstance(own, Parameter)
        found[weight.name, layer] = Module(
            weight, path, rows, transposed, is_parameter, fused, column
        )
    return found


def modules_among(spec: ModelSpec, names: Container[str]) -> Modules:
    """With experts in the form that a checkpoint's tensor `names` show."""
    for form in FAMILIES[spec.family].experts:
        found = modules(spec, form)
        firsts = (module.expert(0) for (name, _), module in found.items() if name == "expert_up")
        if any(each.values in names or f"{each.path}.qweight" in names for each in firsts):
            return found
    return modules(spec)


def expected_tensors(
    spec: ModelSpec,
    dtype: DType,
    is_packed: Callable[[Module], bool] | None = None,
    within: Modules | None = None,
    max_experts: int | None = None,
) -> dict[str, TensorInfo]:
    """Unless `is_packed` says otherwise, the matrices that a quantiser usually packs are."""
    scheme = None if spec.quantization_name == "int8" else spec.quantization
    tensors: dict[str, TensorInfo] = {}
    # The last module of a shared tensor gives its size.
    for whole in (within or modules(spec)).values():
        weight, outputs = whole.weight, whole.rows.stop
        inputs = whole.columns(weight.inputs).stop
        experts = (len(whole.fused),) if whole.fused else ()
        matrix = (inputs, outputs) if whole.transposed else (outputs, inputs)
        shapes = {"vector": (outputs,), "conv": (outputs, 1, inputs)}
        values = TensorInfo(shapes.get(weight.kind, experts + matrix), dtype)
        can_pack = weight.kind in ("linear", "dense") and not whole.fused
        parts = packed_tensors(scheme, outputs, inputs) if scheme and can_pack else {}
        for module in whole.stored(max_experts):
            if parts and (is_packed(module) if is_packed else scheme and scheme.covers(weight)):
                tensors |= {f"{module.path}.{part}": info for part, info in parts.items()}
            elif weight.stored:
                tensors[module.values] = values
            if weight.bias:
                tensors[module.bias] = TensorInfo((*experts, outputs), dtype)
    return tensors
