"""A checkpoint's tensors under the decoder's names, checked against the model's shape."""

import hashlib
from collections.abc import Collection
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from splitserve.config.model import DTYPE_BYTES, DType
from splitserve.errors import ModelError
from splitserve.models.families import FAMILIES
from splitserve.models.layers.base import WeightSpec
from splitserve.models.loader import stores
from splitserve.models.loader.dummy import DummyStore, dummy_modules
from splitserve.models.loader.selection import text_tensors, weight_files
from splitserve.models.loader.tensors import Module, Modules, expected_tensors, modules_among
from splitserve.models.quantization import int8, packed
from splitserve.models.spec import ModelSource, ModelSpec
from splitserve.models.weights import (
    Dense,
    GroupQuantized,
    LinearWeights,
    WeightArray,
    WeightFormat,
    Weights,
    in_head_order,
)

_SAMPLED_VALUES = 256
_COMPARED_VALUES = 1 << 22
_USE_ITS_CONFIG = "use the config that was saved with these weights"


def open_weights(source: ModelSource) -> Weights:
    """Drop the result once the model is loaded: for `pytorch_model.bin` it holds a file open."""
    if source.gguf_file:
        return _open_gguf(source)
    if source.dummy_weights:
        return _DummyCheckpoint(source)
    files, listed = weight_files(Path(source.folder), source.spec)
    if not stores.are_pickles(files):
        return Checkpoint(source.spec, stores.SafetensorsStore(files), source.name, listed)
    # `find_model` has no torch, so it could not look at their head.
    checkpoint = Checkpoint(source.spec, stores.PickleStore(files), source.name, listed)
    return checkpoint.untie_if_head_differs()


def _open_gguf(source: ModelSource) -> Weights:
    from splitserve.models.loader.gguf.dummy import DummyGGUFWeights  # no other model needs `gguf`
    from splitserve.models.loader.gguf.weights import GGUFWeights

    if not source.dummy_weights:
        return GGUFWeights(source)
    in_floats = replace(source, spec=replace(source.spec, block_quantization=None))
    return DummyGGUFWeights(source, _DummyCheckpoint(in_floats))


class Checkpoint:
    """Implements `Weights`. The constructor checks that the store holds exactly this model."""

    def __init__(
        self, spec: ModelSpec, store: stores.Store, origin: str, listed: Collection[str] = ()
    ) -> None:
        """`listed` is that of `WeightFiles`."""
        self.spec, self._store, self._origin, self._listed = spec, store, origin, listed
        self._family = family = FAMILIES[spec.family]
        self._names = text_tensors(spec, store.tensors, listed)
        self._modules = self._find_modules()
        self._check_experts_are_alike()
        # A model may have 50,000 experts' matrices, so only each layer's first is read here.
        self._expected, self._sampled = self._tensors(), self._tensors(max_experts=1)
        tokens, head = (f"{family.modules[name]}.weight" for name in ("tokens", "head"))
        tied_head = spec.embedding.tied and head in self._names
        if tied_head:  # writers keep either name of a shared tensor, or both
            self._names.setdefault(tokens, self._names[head])
        expected = self._expected | ({head: self._expected[tokens]} if tied_head else {})
        for name, info in expected.items():
            self._check_tensor(name, info)
        self._check_nothing_is_unused(self._names.keys() - expected.keys())
        self._tied = (tokens, head) if tied_head else None

    def untie_if_head_differs(self) -> "Checkpoint":
        """As in transformers, a head that differs from the token table is used, though "tied"."""
        if self._tied is None or self._are_equal(*self._tied):
            return self
        untied = replace(self.spec, embedding=replace(self.spec.embedding, tied=False))
        return Checkpoint(untied, self._store, self._origin, self._listed)

    def linear(self, weight: WeightSpec) -> LinearWeights:
        matrix, ordered = self._as_stored(weight), partial(in_head_order, weight)
        if isinstance(matrix, GroupQuantized) and weight.kind == "dense":
            matrix = matrix.dequantized()
        if isinstance(matrix, Dense):
            return LinearWeights(Dense(ordered(matrix.values)), self.bias(weight))
        codes, scales, zeros = map(ordered, (matrix.codes, matrix.scales, matrix.zeros))
        matrix = GroupQuantized(matrix.bits, codes, scales, zeros, matrix.groups)
        return LinearWeights(matrix, self.bias(weight))

    def floats(self, weight: WeightSpec) -> WeightArray:
        module, rows = self._locate(weight)
        if weight.kind == "conv":
            return self._read(module.values, rows, range(1), weight.inputs).squeeze(1)
        if weight.kind != "vector":
            return self._matrix(module, rows, module.columns(weight.inputs))
        values = self._read(module.values, rows) if weight.stored else np.ones(len(rows))
        multiplier = np.resize(np.array(weight.multiplier, np.float32), len(rows))
        return in_head_order(weight, (values.astype(np.float32) + weight.offset) * multiplier)

    def bias(self, weight: WeightSpec) -> WeightArray | None:
        if not weight.bias:
            return None
        module, rows = self._locate(weight)
        return in_head_order(weight, self._read_own(module, module.bias, rows))

    @property
    def is_packed(self) -> bool:
        return any(name.endswith(".qweight") for name in self._sampled)

    @property
    def dtype(self) -> DType:
        """The type of the layers' matrices, which are most of a model, or else of its tokens."""
        up = next((self._modules.get(("up", 0)) or self._modules["expert_up", 0]).stored())
        module = self._modules["tokens", None] if self._is_packed(up) else up
        stored = self._info(module.values).dtype
        return next((dtype for dtype in DTYPE_BYTES if dtype == stored), "float32")

    def digest(self) -> bytes:
        """Of a few values from each tensor, however they are named and spread over files."""
        return hashlib.sha256(b"".join(map(self._sample, self._sampled))).digest()

    def _find_modules(self) -> Modules:
        return modules_among(self.spec, self._names)

    def _tensors(self, max_experts: int | None = None) -> dict[str, stores.TensorInfo]:
        found = expected_tensors(self.spec, "float32", self._is_packed, self._modules, max_experts)
        return {
            n: info for n, info in found.items() if n in self._names or not self._is_optional(n)
        }

    def _as_stored(self, weight: WeightSpec) -> WeightFormat:
        module, rows = self._locate(weight)
        if self._is_packed(module):
            return self._unpacked(module, rows, weight.inputs)
        scheme = self.spec.quantization
        if scheme and scheme.method == "int8" and scheme.covers(weight):
            return int8.quantize(self._matrix(module, rows, module.weight.inputs), weight.inputs)
        return Dense(self._matrix(module, rows, module.columns(weight.inputs)))

    def _are_equal(self, first: str, second: str) -> bool:
        if self._names[first] == self._names[second]:
            return True
        rows, columns = map(range, self._info(first).shape)
        count = max(1, _COMPARED_VALUES // len(columns))
        for start in rows[::count]:
            parts = [self._read(n, rows[start : start + count], columns) for n in (first, second)]
            if parts[0].dtype != parts[1].dtype:
                parts = [part.astype(np.float32) for part in parts]
            # As bits: it is faster, and a NaN equals itself.
            bits = f"u{parts[0].itemsize}"
            if not np.array_equal(parts[0].view(bits), parts[1].view(bits)):
                return False
        return True

    def _is_packed(self, module: Module) -> bool:
        return f"{module.path}.qweight" in self._names

    def _is_optional(self, name: str) -> bool:
        scheme = self.spec.quantization
        is_scattered = scheme and scheme.act_order and scheme.group_size
        return name.endswith(".g_idx") and not is_scattered

    def _check_experts_are_alike(self) -> None:
        """Kernels take a layer's experts in one format."""
        firsts: dict[tuple[int | None, range | None], Module] = {}
        for whole in self._modules.values() if self.spec.quantization else ():
            for module in whole.stored() if whole.weight.experts else ():
                first = firsts.setdefault((whole.weight.layer, whole.weight.experts), module)
                is_there = module.values in self._names or self._is_packed(module)
                if is_there and self._is_packed(module) != self._is_packed(first):
                    raise self._refusal(
                        f"only one of {first.path} and {module.path} is quantised; use a "
                        "checkpoint that quantises all of a layer's experts, or none"
                    )

    def _check_tensor(self, name: str, expected: stores.TensorInfo) -> None:
        path = name.rpartition(".")[0]
        if name not in self._names:
            if name.endswith(".weight") and f"{path}.qweight" in self._names:
                raise self._refusal(
                    f"{path} is quantised, and the config has no quantization_config that covers "
                    f"it; {_USE_ITS_CONFIG}"
                )
            raise self._refusal(
                f"the weights lack {name}, which the config calls for; {_USE_ITS_CONFIG}"
            )
        info = self._info(name)
        if expected.dtype in stores.FLOATS and info.dtype not in stores.FLOATS:
            raise self._refusal(
                f"{name} is quantised to {info.dtype!r}, which is not supported; "
                "use the model's unquantised, AWQ or GPTQ checkpoint"
            )
        is_wide_index = name.endswith(".g_idx") and info.dtype == "int64"
        if expected.dtype not in (*stores.FLOATS, info.dtype) and not is_wide_index:
            raise self._refusal(f"{name} is packed in {info.dtype!r}; only int32 is supported")
        if info.shape != expected.shape:
            raise self._refusal(
                f"{name} has shape {list(info.shape)}, and config.json calls for "
                f"{list(expected.shape)}; {_USE_ITS_CONFIG}"
            )
        if name.endswith(".g_idx") and name in self._sampled:
            self._groups(path)

    def _groups(self, path: str) -> WeightArray:
        name = f"{path}.g_idx"
        groups, count = self._whole(name), self._expected[f"{path}.scales"].shape[0]
        if groups.min() < 0 or groups.max() >= count:
            raise self._refusal(f"{name} names a group beyond its {count}; download it again")
        return groups

    def _check_nothing_is_unused(self, names: set[str]) -> None:
        for name in sorted(names):
            if not (name.endswith(self._family.buffers) or self._is_zero_bias(name)):
                raise self._refusal(
                    f"the weights hold {name!r}, which config.json has no place for; "
                    + _USE_ITS_CONFIG
                )

    def _is_zero_bias(self, name: str) -> bool:
        """AutoGPTQ gives a bias of zeros to each matrix that has none."""
        info = self._info(name)
        is_bias = name.endswith(".bias") and info.dtype in stores.FLOATS and len(info.shape) == 1
        return is_bias and not self._whole(name).any()

    def _refusal(self, reason: str) -> ModelError:
        return ModelError(f"{self._origin}: {reason}")

    def _matrix(self, module: Module, rows: range, columns: range) -> WeightArray:
        if module.transposed:
            return self._read_own(module, module.values, columns, rows).T
        return self._read_own(module, module.values, rows, columns)

    def _read_own(self, module: Module, name: str, *ranges: range) -> WeightArray:
        if module.fused:
            return self._read(name, module.fused, *ranges).squeeze(0)
        return self._read(name, *ranges)

    def _unpacked(self, module: Module, rows: range, columns: range) -> GroupQuantized:
        def read(part: str, *ranges: range) -> WeightArray:
            return self._read(f"{module.path}.{part}", *ranges)

        scheme, order = self.spec.quantization, f"{module.path}.g_idx"
        assert scheme is not None
        stored = self._groups(module.path) if order in self._expected else None
        groups = packed.input_groups(scheme, len(module.weight.inputs), stored)
        return packed.unpack(scheme, read, groups, rows, columns)

    def _locate(self, weight: WeightSpec) -> tuple[Module, range]:
        """The module, and the rows of its tensor that hold the weight's outputs."""
        module = self._modules[weight.name, weight.layer]
        if weight.experts:
            [number] = weight.experts
            module = module.expert(number)
        return module, module.rows[weight.stored_outputs.start : weight.stored_outputs.stop]

    def _info(self, name: str) -> stores.TensorInfo:
        return self._store.tensors[self._names[name]]

    def _whole(self, name: str) -> WeightArray:
        return self._read(name, *map(range, self._info(name).shape))

    def _read(self, name: str, *ranges: range) -> WeightArray:
        index = tuple(slice(each.start, each.stop, each.step) for each in ranges)
        part = self._store.read(self._names[name], index)
        return part.astype(np.float32) if part.dtype == np.float64 else part

    def _sample(self, name: str) -> bytes:
        *rows, columns = self._info(name).shape
        middle_row = [range(count // 2, count // 2 + 1) for count in rows]
        part = self._read(name, *middle_row, range(min(columns, _SAMPLED_VALUES)))
        return (part if part.dtype == np.int32 else part.astype(np.float32)).tobytes()


class _DummyCheckpoint(Checkpoint):
    """Makes quantised matrices as back ends take them: unpacking or quantising takes a minute."""

    def __init__(self, source: ModelSource) -> None:
        self._dummy = DummyStore(source.spec, source.stored_dtype)
        super().__init__(source.spec, self._dummy, source.name)

    def _find_modules(self) -> Modules:
        return dummy_modules(self.spec)

    def _as_stored(self, weight: WeightSpec) -> WeightFormat:
        scheme = self.spec.quantization
        if not (scheme and scheme.covers(weight)):
            return super()._as_stored(weight)
        module, rows = self._locate(weight)
        shape = module.rows.stop, len(module.weight.inputs)
        index = tuple(slice(each.start, each.stop) for each in (rows, weight.inputs))
        return self._dummy.quantized(scheme, f"{module.path}.{weight.name}", shape, index)
