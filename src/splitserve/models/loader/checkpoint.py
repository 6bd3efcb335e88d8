"""A checkpoint's tensors under the decoder's names, checked against the model's shape."""

import hashlib
from collections.abc import Collection
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from splitserve.config.model import DTYPE_BYTES, DType
from splitserve.models.block_quantized import BlockQuantized
from splitserve.models.families import FAMILIES
from splitserve.models.layers.base import WeightSpec
from splitserve.models.loader import stores
from splitserve.models.loader.dummy import DummyStore, dummy_modules
from splitserve.models.loader.named import NamedTensors
from splitserve.models.loader.selection import text_tensors, weight_files
from splitserve.models.loader.tensors import Module, Modules, expected_tensors, modules_among
from splitserve.models.quantization import fp8, int8
from splitserve.models.quantization.readers import UNUSED_ENDS, Reader, is_quantized, reader_for
from splitserve.models.quantization.rules import summarize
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
        self.spec, self._listed = spec, listed
        self._family = family = FAMILIES[spec.family]
        names = text_tensors(spec, store.tensors, listed)
        self._tensors = NamedTensors(store, names, origin)
        self._modules = self._find_modules()
        self._check_experts_are_alike()
        self._readers = self._find_readers()
        tokens, head = (f"{family.modules[name]}.weight" for name in ("tokens", "head"))
        tied_head = spec.embedding.tied and head in names
        expected = self._expected()
        if tied_head:  # writers keep either name of a shared tensor, or both
            names.setdefault(tokens, names[head])
            expected[head] = expected[tokens]
        for name, info in expected.items():
            self._check_tensor(name, info)
        self._check_nothing_is_unused(names.keys() - expected.keys())
        self._tied = (tokens, head) if tied_head else None

    def untie_if_head_differs(self) -> "Checkpoint":
        """As in transformers, a head that differs from the token table is used, though "tied"."""
        if self._tied is None or self._are_equal(*self._tied):
            return self
        untied = replace(self.spec, embedding=replace(self.spec.embedding, tied=False))
        return Checkpoint(untied, self._tensors.store, self._tensors.origin, self._listed)

    def linear(self, weight: WeightSpec) -> LinearWeights:
        matrix, ordered = self._as_stored(weight), partial(in_head_order, weight)
        match matrix:
            case Dense(values):
                matrix = Dense(ordered(values))
            case GroupQuantized(bits, codes, scales, zeros, groups):
                matrix = GroupQuantized(
                    bits, ordered(codes), ordered(scales), ordered(zeros), groups
                )
                matrix = matrix.dequantized() if weight.kind == "dense" else matrix
            case BlockQuantized():
                matrix = matrix.map_rows(ordered)
                matrix = Dense(matrix.floats()) if weight.kind == "dense" else matrix
        return LinearWeights(matrix, self.bias(weight))

    def floats(self, weight: WeightSpec) -> WeightArray:
        module, rows = self._locate(weight)
        if weight.kind == "conv":
            return self._tensors.read(module.values, rows, range(1), weight.inputs).squeeze(1)
        if weight.kind != "vector":
            return self._matrix(module, rows, module.columns(weight.inputs))
        values = self._tensors.read(module.values, rows) if weight.stored else np.ones(len(rows))
        multiplier = np.resize(np.array(weight.multiplier, np.float32), len(rows))
        return in_head_order(weight, (values.astype(np.float32) + weight.offset) * multiplier)

    def bias(self, weight: WeightSpec) -> WeightArray | None:
        if not weight.bias:
            return None
        module, rows = self._locate(weight)
        return in_head_order(weight, self._tensors.read_own(module, module.bias, rows))

    def stored_spec(self) -> ModelSpec:
        """Quantised as its tensors are: it may have been dequantised, and kept its config.

        This reads a row of each quantised matrix, and so refuses what a rank would.
        """
        for whole in self._modules.values():
            if reader := self._readers.get(whole.path):
                reader.read(whole.expert(0), range(1), range(1))
        if blocks := self.spec.block_quantization:
            schemes = (
                (weight, blocks.likely_scheme(weight) if path in self._readers else None)
                for weight, path, *_ in self._modules.values()
            )
            return replace(self.spec, block_quantization=summarize(blocks.method, schemes))
        return self.spec if self._readers else replace(self.spec, quantization=None)

    @property
    def dtype(self) -> DType:
        """The type of the layers' matrices, which are most of a model, or else of its tokens."""
        up = self._modules.get(("up", 0)) or self._modules["expert_up", 0]
        module = self._modules["tokens", None] if up.path in self._readers else next(up.stored())
        stored = self._tensors.info(module.values).dtype
        return next((dtype for dtype in DTYPE_BYTES if dtype == stored), "float32")

    def digest(self) -> bytes:
        """Of a few values from each tensor, however they are named and spread over files."""
        # A model may have 50,000 experts' matrices, so only each layer's first is read.
        return hashlib.sha256(b"".join(map(self._sample, self._expected(max_experts=1)))).digest()

    def _find_modules(self) -> Modules:
        return modules_among(self.spec, self._tensors)

    def _find_readers(self) -> dict[str, Reader]:
        """Of the quantised matrices, by their paths."""
        readers = {}
        for path, whole in {module.path: module for module in self._modules.values()}.items():
            first = next(whole.stored())
            if whole.weight.kind in ("linear", "dense") and is_quantized(self._tensors, first):
                if (reader := reader_for(self.spec, self._tensors, first)) is None:
                    raise self._tensors.refusal(
                        f"{first.path} is quantised, and the config has no quantization_config "
                        f"that covers it; {_USE_ITS_CONFIG}"
                    )
                readers[path] = reader
        return readers

    def _expected(self, max_experts: int | None = None) -> dict[str, stores.TensorInfo]:
        quantized = {path: reader.tensors for path, reader in self._readers.items()}
        return expected_tensors(self.spec, "float32", self._modules, quantized, max_experts)

    def _as_stored(self, weight: WeightSpec) -> WeightFormat:
        module, rows = self._locate(weight)
        if reader := self._readers.get(self._modules[weight.name, weight.layer].path):
            return reader.read(module, rows, weight.inputs)
        groups, blocks = self.spec.quantization, self.spec.block_quantization
        if groups and groups.method == "int8" and groups.covers(weight):
            return int8.quantize(self._matrix(module, rows, module.weight.inputs), weight.inputs)
        if blocks and blocks.at_load and blocks.scheme(weight):
            return fp8.quantize(self._matrix(module, rows, module.weight.inputs), weight.inputs)
        return Dense(self._matrix(module, rows, module.columns(weight.inputs)))

    def _are_equal(self, first: str, second: str) -> bool:
        if self._tensors.names[first] == self._tensors.names[second]:
            return True
        rows, columns = map(range, self._tensors.info(first).shape)
        count = max(1, _COMPARED_VALUES // len(columns))
        for start in rows[::count]:
            parts = [self._tensors.read(n, rows[start : start + count]) for n in (first, second)]
            if parts[0].dtype != parts[1].dtype:
                parts = [part.astype(np.float32) for part in parts]
            # As bits: it is faster, and a NaN equals itself.
            bits = f"u{parts[0].itemsize}"
            if not np.array_equal(parts[0].view(bits), parts[1].view(bits)):
                return False
        return True

    def _check_experts_are_alike(self) -> None:
        """Kernels take a layer's experts all in floats, or none."""
        firsts: dict[tuple[int | None, range | None], tuple[str, bool]] = {}
        for whole in self._modules.values() if self.spec.any_quantization else ():
            key = whole.weight.layer, whole.weight.experts  # a shared expert is apart
            for module in whole.stored() if whole.weight.experts else ():
                quantized = is_quantized(self._tensors, module)
                first, is_first = firsts.setdefault(key, (module.path, quantized))
                if quantized != is_first and (quantized or module.values in self._tensors):
                    raise self._tensors.refusal(
                        f"only one of {first} and {module.path} is quantised; use a "
                        "checkpoint that quantises all of a layer's experts, or none"
                    )

    def _check_tensor(self, name: str, expected: stores.TensorInfo) -> None:
        if name not in self._tensors:
            raise self._tensors.refusal(
                f"the weights lack {name}, which the config calls for; {_USE_ITS_CONFIG}"
            )
        info, is_float = self._tensors.info(name), expected.dtype == "float32"
        if info.dtype not in (stores.FLOATS if is_float else [expected.dtype]):
            raise self._tensors.refusal(
                f"{name} is stored as {info.dtype!r}, where only "
                f"{'a float of 16 bits or more' if is_float else expected.dtype} is supported; "
                "docs/quantization.md lists the formats that are"
            )
        if info.shape != expected.shape:
            raise self._tensors.refusal(
                f"{name} has shape {list(info.shape)}, and config.json calls for "
                f"{list(expected.shape)}; {_USE_ITS_CONFIG}"
            )

    def _check_nothing_is_unused(self, names: set[str]) -> None:
        unused = (*self._family.buffers, *UNUSED_ENDS)
        for name in sorted(names):
            if not (name.endswith(unused) or self._is_all_zeros(name)):
                raise self._tensors.refusal(
                    f"the weights hold {name!r}, which config.json has no place for; "
                    + _USE_ITS_CONFIG
                )

    def _is_all_zeros(self, name: str) -> bool:
        """AutoGPTQ gives each matrix a bias, and early compressed-tensors its zero points."""
        is_readable = self._tensors.info(name).dtype in (*stores.FLOATS, "int8", "float8_e4m3fn")
        is_offset = name.endswith((".bias", ".weight_zero_point"))
        return is_offset and is_readable and not self._tensors.read(name).any()

    def _matrix(self, module: Module, rows: range, columns: range) -> WeightArray:
        if module.transposed:
            return self._tensors.read_own(module, module.values, columns, rows).T
        return self._tensors.read_own(module, module.values, rows, columns)

    def _locate(self, weight: WeightSpec) -> tuple[Module, range]:
        """The module, and the rows of its tensor that hold the weight's outputs."""
        module = self._modules[weight.name, weight.layer]
        if weight.experts:
            [number] = weight.experts
            module = module.expert(number)
        return module, module.rows[weight.stored_outputs.start : weight.stored_outputs.stop]

    def _sample(self, name: str) -> bytes:
        *rows, columns = self._tensors.info(name).shape
        middle_row = [range(count // 2, count // 2 + 1) for count in rows]
        part = self._tensors.read(name, *middle_row, range(min(columns, _SAMPLED_VALUES)))
        return (part if part.dtype == np.int32 else part.astype(np.float32)).tobytes()


class _DummyCheckpoint(Checkpoint):
    """Makes quantised matrices as back ends take them: unpacking or quantising takes a minute."""

    def __init__(self, source: ModelSource) -> None:
        self._dummy = DummyStore(source.spec, source.stored_dtype)
        super().__init__(source.spec, self._dummy, source.name)

    def _find_modules(self) -> Modules:
        return dummy_modules(self.spec)

    def _as_stored(self, weight: WeightSpec) -> WeightFormat:
        groups, blocks = self.spec.quantization, self.spec.block_quantization
        scheme = groups if groups and groups.covers(weight) else blocks and blocks.scheme(weight)
        if not scheme or weight.kind != "linear":
            return super()._as_stored(weight)
        module, rows = self._locate(weight)
        shape = module.rows.stop, len(module.weight.inputs)
        index = tuple(slice(each.start, each.stop) for each in (rows, weight.inputs))
        return self._dummy.quantized(scheme, f"{module.path}.{weight.name}", shape, index)
