"""The tensors that a model's spec calls for, and where each of the decoder's modules is in them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from splitserve.config.model import DType
from splitserve.models.families import FAMILIES
from splitserve.models.loader.stores import TensorInfo
from splitserve.models.quantization.packed import packed_tensors
from splitserve.models.spec import ModelSpec

_TABLES = ("tokens", "positions")


@dataclass(frozen=True)
class Module:
    """Stored as rows of a tensor that others may share."""

    name: str
    layer: int | None
    path: str  # without the family's prefixes
    rows: range
    inputs: int | None  # None for a norm
    biased: bool
    transposed: bool

    @property
    def is_linear(self) -> bool:
        return self.inputs is not None and self.name not in _TABLES


def modules(spec: ModelSpec) -> dict[tuple[str, int | None], Module]:
    family = FAMILIES[spec.family]
    found = {}
    rows_taken = {family.modules.get("positions"): family.position_offset}
    for name, layer, outputs, inputs, biased in _dimensions(spec):
        path = family.modules[name]
        if layer is not None:
            path = f"{family.layers}{layer}.{path}"
        first = rows_taken.get(path, 0)
        rows_taken[path] = first + outputs
        transposed = family.transposed and layer is not None
        rows = range(first, first + outputs)
        found[name, layer] = Module(name, layer, path, rows, inputs, biased, transposed)
    return found


def expected_tensors(
    spec: ModelSpec, dtype: DType, is_packed: Callable[[Module], bool] | None = None
) -> dict[str, TensorInfo]:
    """Unless `is_packed` says otherwise, the matrices that a quantiser usually packs are."""
    scheme = spec.quantization
    if scheme and scheme.method == "int8":
        scheme = None

    def is_usually_packed(module: Module) -> bool:
        return module.layer is not None or (module.name == "head" and bool(scheme and scheme.head))

    tensors: dict[str, TensorInfo] = {}
    for module in modules(spec).values():  # of those that share a tensor, the last one ends it
        outputs, inputs = module.rows.stop, module.inputs
        if inputs is None:
            own = {"weight": TensorInfo((outputs,), dtype)} if spec.affine_norms else {}
        elif scheme and module.is_linear and (is_packed or is_usually_packed)(module):
            own = packed_tensors(scheme, outputs, inputs)
        else:
            shape = (inputs, outputs) if module.transposed else (outputs, inputs)
            own = {"weight": TensorInfo(shape, dtype)}
        if module.biased:
            own["bias"] = TensorInfo((outputs,), dtype)
        tensors |= {f"{module.path}.{part}": info for part, info in own.items()}
    return tensors


def _dimensions(spec: ModelSpec) -> Iterator[tuple[str, int | None, int, int | None, bool]]:
    """The name, layer, outputs, inputs and presence of a bias, for each module."""
    hidden, norm_bias = spec.hidden_size, spec.norm == "layer" and spec.affine_norms
    queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    out_bias = spec.attention_bias and not spec.qkv_bias_only
    yield "tokens", None, spec.vocab_size, spec.table_width, False
    if spec.rope is None:
        yield "positions", None, spec.max_positions, hidden, False
    if spec.embedding_size:
        yield "project_in", None, hidden, spec.embedding_size, False
        yield "project_out", None, spec.embedding_size, hidden, False
    for layer in range(spec.num_layers):
        yield "attention_norm", layer, hidden, None, norm_bias
        yield "query", layer, queries, hidden, spec.attention_bias
        yield "key", layer, keys, hidden, spec.attention_bias
        yield "value", layer, keys, hidden, spec.attention_bias
        if spec.head_norms:
            yield "query_norm", layer, spec.head_dim, None, False
            yield "key_norm", layer, spec.head_dim, None, False
        yield "attention_out", layer, hidden, queries, out_bias
        yield "mlp_norm", layer, hidden, None, norm_bias
        if spec.gated_mlp:
            yield "gate", layer, spec.mlp_size, hidden, spec.mlp_bias
        yield "up", layer, spec.mlp_size, hidden, spec.mlp_bias
        yield "down", layer, hidden, spec.mlp_size, spec.mlp_bias
    if spec.final_norm:
        yield "final_norm", None, hidden, None, norm_bias
    if not spec.tied_embeddings:
        yield "head", None, spec.vocab_size, spec.table_width, False
