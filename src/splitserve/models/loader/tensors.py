"""The tensors that a model's spec calls for, and where each of the decoder's modules is in them."""

from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from splitserve.config.model import DType
from splitserve.models.families import FAMILIES
from splitserve.models.families.base import AcrossLayers, ExpertsForm, Parameter
from splitserve.models.layers.base import WeightSpec
from splitserve.models.loader.stores import TensorInfo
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
    def packed(self) -> tuple[str, ...]:
        """The names that quantisers give to its codes, if not that one."""
        return f"{self.path}.qweight", f"{self.values}_packed", f"{self.values}_blocks"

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
        if any(name in names for each in firsts for name in (each.values, *each.packed)):
            return found
    return modules(spec)


def expected_tensors(
    spec: ModelSpec,
    dtype: DType,
    within: Modules | None = None,
    quantized: Mapping[str, Mapping[str, TensorInfo]] | None = None,
    max_experts: int | None = None,
) -> dict[str, TensorInfo]:
    """`quantized` has, by a module's path, the ends of its tensors' names."""
    tensors: dict[str, TensorInfo] = {}
    # The last module of a shared tensor gives its size.
    for whole in (within or modules(spec)).values():
        weight, outputs = whole.weight, whole.rows.stop
        inputs = whole.columns(weight.inputs).stop
        experts = (len(whole.fused),) if whole.fused else ()
        matrix = (inputs, outputs) if whole.transposed else (outputs, inputs)
        shapes = {"vector": (outputs,), "conv": (outputs, 1, inputs)}
        values = TensorInfo(shapes.get(weight.kind, experts + matrix), dtype)
        parts = (quantized or {}).get(whole.path)
        for module in whole.stored(max_experts):
            if parts:
                tensors |= {module.path + end: info for end, info in parts.items()}
            elif weight.stored:
                tensors[module.values] = values
            if weight.bias:
                tensors[module.bias] = TensorInfo((*experts, outputs), dtype)
    return tensors
