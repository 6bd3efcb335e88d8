"""A checkpoint's tensors under the decoder's names, checked against the model's shape."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from splitserve.models.decoder import Weights
from splitserve.models.dummy import DummyStore
from splitserve.models.families import FAMILIES
from splitserve.models.ops import Linear, Norm, Weight
from splitserve.models.stores import (
    FLOATS,
    PickleStore,
    SafetensorsStore,
    Store,
    are_pickles,
    weight_files,
)
from splitserve.spec.errors import ModelError
from splitserve.spec.model import DTYPE_BYTES, DType, ModelSource, ModelSpec

_SAMPLED_VALUES = 256


def open_weights(source: ModelSource) -> Weights:
    """Drop the result once the model is built: for `pytorch_model.bin` it holds a file open."""
    store: Store
    if source.dummy_weights:
        store = DummyStore(tensor_shapes(source.spec), source.stored_dtype)
    else:
        files = weight_files(Path(source.folder))
        store = PickleStore(files) if are_pickles(files) else SafetensorsStore(files)
    return Checkpoint(source.spec, store, source.name)


@dataclass(frozen=True)
class _Module:
    """Where one of the decoder's modules is stored: as rows of a tensor that others may share."""

    path: str
    rows: range
    inputs: int | None  # None for a norm
    biased: bool
    transposed: bool


def _dimensions(spec: ModelSpec) -> Iterator[tuple[str, int | None, int, int | None, bool]]:
    """The name, layer, outputs, inputs and presence of a bias, for each module."""
    hidden, norm_bias = spec.hidden_size, spec.norm == "layer"
    queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    yield "tokens", None, spec.vocab_size, hidden, False
    if spec.rope is None:
        yield "positions", None, spec.max_positions, hidden, False
    for layer in range(spec.num_layers):
        yield "attention_norm", layer, hidden, None, norm_bias
        yield "query", layer, queries, hidden, spec.attention_bias
        yield "key", layer, keys, hidden, spec.attention_bias
        yield "value", layer, keys, hidden, spec.attention_bias
        yield "attention_out", layer, hidden, queries, spec.attention_bias
        yield "mlp_norm", layer, hidden, None, norm_bias
        if spec.gated_mlp:
            yield "gate", layer, spec.mlp_size, hidden, spec.mlp_bias
        yield "up", layer, spec.mlp_size, hidden, spec.mlp_bias
        yield "down", layer, hidden, spec.mlp_size, spec.mlp_bias
    yield "final_norm", None, hidden, None, norm_bias
    if not spec.tied_embeddings:
        yield "head", None, spec.vocab_size, hidden, False


def _modules(spec: ModelSpec) -> dict[tuple[str, int | None], _Module]:
    family = FAMILIES[spec.family]
    modules = {}
    rows_taken: dict[str, int] = {}
    for name, layer, outputs, inputs, biased in _dimensions(spec):
        path = family.modules[name]
        if layer is not None:
            path = f"{family.layers}{layer}.{path}"
        first = rows_taken.get(path, 0)
        rows_taken[path] = first + outputs
        transposed = family.transposed and layer is not None
        rows = range(first, first + outputs)
        modules[name, layer] = _Module(path, rows, inputs, biased, transposed)
    return modules


def tensor_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """The tensors that a checkpoint must hold, named without the family's prefix."""
    shapes: dict[str, tuple[int, ...]] = {}
    for module in _modules(spec).values():  # of those that share a tensor, the last one ends it
        shape = (module.rows.stop,) if module.inputs is None else (module.rows.stop, module.inputs)
        shapes[f"{module.path}.weight"] = shape[::-1] if module.transposed else shape
        if module.biased:
            shapes[f"{module.path}.bias"] = shape[:1]
    return shapes


class Checkpoint:
    """Implements `Weights`. Making one proves that the store holds exactly this model."""

    def __init__(self, spec: ModelSpec, store: Store, origin: str) -> None:
        self._family = FAMILIES[spec.family]
        self._store = store
        self._modules = _modules(spec)
        self._shapes = tensor_shapes(spec)
        self._names = {name.removeprefix(self._family.prefix): name for name in store.tensors}
        tokens, head = (f"{self._family.modules[name]}.weight" for name in ("tokens", "head"))
        tied_head = spec.tied_embeddings and head in self._names
        if tied_head:  # writers keep either name of a shared tensor, or both
            self._names.setdefault(tokens, self._names[head])
        self._check(self._shapes | ({head: self._shapes[tokens]} if tied_head else {}), origin)
        if tied_head and self._sample(head) != self._sample(tokens):
            raise ModelError(
                f"{origin}: config.json ties the embeddings, but {head} differs from {tokens}; "
                "set tie_word_embeddings to false"
            )

    def table(self, name: str, rows: range | None = None) -> Weight:
        return self._matrix(self._modules[name, None], rows, None)

    def norm(self, name: str, layer: int | None = None) -> Norm:
        module = self._modules[name, layer]
        return Norm(self._read(f"{module.path}.weight", module.rows), self._bias(module, None))

    def linear(
        self,
        name: str,
        layer: int | None = None,
        *,
        outputs: range | None = None,
        inputs: range | None = None,
    ) -> Linear:
        module = self._modules[name, layer]
        return Linear(self._matrix(module, outputs, inputs), self._bias(module, outputs))

    @property
    def dtype(self) -> DType:
        """The type of the layers' matrices, which are most of a model."""
        name = self._names[f"{self._modules['up', 0].path}.weight"]
        stored = self._store.tensors[name].dtype
        return next((dtype for dtype in DTYPE_BYTES if dtype == stored), "float32")

    def digest(self) -> bytes:
        """Of a few values from each tensor, however they are named and spread over files."""
        return hashlib.sha256(b"".join(map(self._sample, self._shapes))).digest()

    def _check(self, shapes: dict[str, tuple[int, ...]], origin: str) -> None:
        for name, shape in shapes.items():
            if name not in self._names:
                raise ModelError(
                    f"{origin}: the weights lack {name}, which config.json calls for; "
                    "use the config and weights of one unquantised checkpoint"
                )
            info = self._store.tensors[self._names[name]]
            if info.dtype not in FLOATS:
                raise ModelError(
                    f"{origin}: {name} is quantised to {info.dtype!r}, which is not supported; "
                    "use the model's unquantised checkpoint"
                )
            if info.shape != shape:
                raise ModelError(
                    f"{origin}: {name} has shape {list(info.shape)}, and config.json calls for "
                    f"{list(shape)}; use the config that was saved with these weights"
                )
        # Heads for other tasks may ride along, but nothing within the decoder may go unused.
        within = (self._family.layers, *(f"{path}." for path in self._family.modules.values()))
        for name in sorted(self._names.keys() - shapes.keys()):
            if name.startswith(within) and not name.endswith(self._family.buffers):
                raise ModelError(
                    f"{origin}: the weights hold {name!r}, which config.json has no place for; "
                    "use the config that was saved with these weights"
                )

    def _matrix(self, module: _Module, outputs: range | None, inputs: range | None) -> Weight:
        assert module.inputs is not None
        name = f"{module.path}.weight"
        rows, columns = _part(module.rows, outputs), _part(range(module.inputs), inputs)
        if module.transposed:
            return self._read(name, columns, rows).T
        return self._read(name, rows, columns)

    def _bias(self, module: _Module, outputs: range | None) -> Weight | None:
        if not module.biased:
            return None
        return self._read(f"{module.path}.bias", _part(module.rows, outputs))

    def _read(self, name: str, *ranges: range) -> Weight:
        index = tuple(slice(each.start, each.stop) for each in ranges)
        part = self._store.read(self._names[name], index)
        return part.astype(np.float32) if part.dtype == np.float64 else part

    def _sample(self, name: str) -> bytes:
        *rows, columns = self._store.tensors[self._names[name]].shape
        middle_row = [range(count // 2, count // 2 + 1) for count in rows]
        part = self._read(name, *middle_row, range(min(columns, _SAMPLED_VALUES)))
        return part.astype(np.float32).tobytes()


def _part(whole: range, part: range | None) -> range:
    return whole if part is None else whole[part.start : part.stop]
