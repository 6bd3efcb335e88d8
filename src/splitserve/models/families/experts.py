"""What the families with experts share: building their layers, and the ways to store experts."""

from collections.abc import Container

from msgspec.structs import replace

from splitserve.errors import ModelError
from splitserve.models.families.base import ExpertsForm, Parameter
from splitserve.models.layers.experts import ExpertsSpec
from splitserve.models.layers.layer import LayerStack
from splitserve.models.routing import Routing
from splitserve.models.spec import ModelSpec


def routing(count: int, top_k: int, key: str = "num_experts_per_tok") -> Routing:
    """Softmax, renormalised over the chosen experts."""
    if top_k > count:
        raise ModelError(f"{key} is {top_k}, and a layer has {count} experts; use at most {count}")
    return Routing(count=count, top_k=top_k)


def with_experts(model: ModelSpec, experts: ExpertsSpec, dense: Container[int] = ()) -> ModelSpec:
    """In place of the MLP of each layer but the `dense` ones."""
    layers = (
        layer if index in dense else replace(layer, ffn=experts)
        for index, layer in enumerate(model.layers)
    )
    return replace(model, layers=LayerStack.of(layers))


def shared_expert(module: str) -> dict[str, str]:
    return {f"shared_{part}": f"{module}.{part}_proj" for part in ("gate", "up", "down")}


def one_by_one(block: str, gate: str, up: str, down: str, **others: str) -> ExpertsForm:
    """Each expert has three modules of its own, which a quantiser can pack."""
    parts = {"expert_gate": gate, "expert_up": up, "expert_down": down}
    modules = {name: f"{block}.experts.{{}}.{part}" for name, part in parts.items()}
    return ExpertsForm({"router": f"{block}.gate", **modules, **others})


def fused(block: str, **others: str) -> ExpertsForm:
    """Two tensors hold all of a layer's experts, as transformers 5 has them in memory."""
    both, down = (Parameter(f"{block}.experts.{part}") for part in ("gate_up_proj", "down_proj"))
    modules = {"expert_gate": both, "expert_up": both, "expert_down": down}
    return ExpertsForm({"router": f"{block}.gate", **modules, **others})
