"""Integers with zero points, in 32-bit words: AWQ (GEMM), GPTQ and compressed-tensors.

    tensor    GPTQ                          AWQ                    compressed-tensors
    qweight   [inputs / per word, outputs]  [inputs, outputs / 8]  weight_packed
    qzeros    [groups, outputs / per word]  [groups, outputs / 8]  weight_zero_point
    scales    [groups, outputs]             [groups, outputs]      weight_scale
    g_idx     [inputs], each one's group                           weight_g_idx

A word is filled from its low end. GPTQ fills it in order, and AWQ with the even outputs and then
the odd ones. compressed-tensors' tensors are GPTQ's, transposed.
"""

import numpy as np
from numpy.typing import NDArray

from splitserve.models.loader.named import NamedTensors
from splitserve.models.loader.stores import TensorInfo
from splitserve.models.loader.tensors import Module
from splitserve.models.spec import Quantization, Scheme
from splitserve.models.weights import GroupQuantized, WeightArray

_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
_BLOCK_WORDS = 1 << 15  # unpacked together, so that every pass over them is in the cache
_COMPRESSED_NAMES = {
    ".qweight": ".weight_packed",
    ".qzeros": ".weight_zero_point",
    ".scales": ".weight_scale",
    ".g_idx": ".weight_g_idx",
}


class PackedReader:
    """Implements `Reader` for AWQ and GPTQ. Its matrices are views of inputs-major arrays."""

    def __init__(self, scheme: Quantization, tensors: NamedTensors, module: Module) -> None:
        self._scheme, self._store = scheme, tensors
        outputs, inputs = module.rows.stop, len(module.weight.inputs)
        groups, is_awq = scheme.groups(inputs), scheme.method == "awq"
        output_words, input_words = (len(_words(scheme, range(n))) for n in (outputs, inputs))
        words = (inputs, output_words) if is_awq else (input_words, outputs)
        self._parts = {
            ".qweight": TensorInfo(words, "int32"),
            ".qzeros": TensorInfo((groups, output_words), "int32"),
            ".scales": TensorInfo((groups, outputs), "float32"),
        }
        order = self._name(module, ".g_idx")
        if not is_awq and (order in tensors or (scheme.act_order and scheme.group_size)):
            is_wide = order in tensors and tensors.info(order).dtype == "int64"
            self._parts[".g_idx"] = TensorInfo((inputs,), "int64" if is_wide else "int32")

    @property
    def tensors(self) -> dict[str, TensorInfo]:
        return self._parts

    def read(self, module: Module, rows: range, columns: range) -> GroupQuantized:
        scheme, row_words = self._scheme, _words(self._scheme, rows)
        if scheme.method == "awq":
            codes = _codes(scheme, self._read(module, ".qweight", columns, row_words), rows, axis=1)
        else:
            words = self._read(module, ".qweight", _words(scheme, columns), rows)
            codes = _codes(scheme, words, columns, axis=0)
        groups = self._groups(module)[columns.start : columns.stop]
        used = range(int(groups.min()), int(groups.max()) + 1)
        if ".qzeros" in self._parts:
            zeros = _zeros(scheme, self._read(module, ".qzeros", used, row_words), rows)
        else:
            zeros = np.full((len(used), len(rows)), 1 << (scheme.bits - 1), np.int16)
        scales = self._read(module, ".scales", used, rows).astype(np.float32, order="C")
        return GroupQuantized(
            scheme.bits, codes.T, scales.T, zeros.T, groups - np.int32(used.start)
        )

    def _groups(self, module: Module) -> NDArray[np.int32]:
        name, count = self._name(module, ".g_idx"), self._parts[".scales"].shape[0]
        stored = self._store.read(name) if ".g_idx" in self._parts else None
        if stored is not None and (stored.min() < 0 or stored.max() >= count):
            raise self._store.refusal(f"{name} names a group beyond its {count}; download it again")
        return input_groups(self._scheme, len(module.weight.inputs), stored)

    def _name(self, module: Module, part: str) -> str:
        return module.path + part

    def _read(self, module: Module, part: str, *ranges: range) -> WeightArray:
        return self._store.read(self._name(module, part), *ranges)


class CompressedReader(PackedReader):
    """For compressed-tensors' `pack-quantized`, where `ScaledReader` will not do."""

    def __init__(self, scheme: Scheme, tensors: NamedTensors, module: Module) -> None:
        assert scheme.in_groups
        super().__init__(scheme.in_groups, tensors, module)
        if not scheme.zeros:
            del self._parts[".qzeros"]

    @property
    def tensors(self) -> dict[str, TensorInfo]:
        parts = self._parts.items()
        return {_COMPRESSED_NAMES[n]: TensorInfo(info.shape[::-1], info.dtype) for n, info in parts}

    def _name(self, module: Module, part: str) -> str:
        return module.path + _COMPRESSED_NAMES[part]

    def _read(self, module: Module, part: str, *ranges: range) -> WeightArray:
        return np.ascontiguousarray(super()._read(module, part, *reversed(ranges)).T)


def input_groups(
    scheme: Quantization, inputs: int, stored: WeightArray | None
) -> NDArray[np.int32]:
    # Early writers saved zeros in `g_idx` when there was no act-order.
    if stored is not None and stored.any():
        return np.array(stored, np.int32)
    return (np.arange(inputs) // (scheme.group_size or inputs)).astype(np.int32)


def _zeros(scheme: Quantization, words: WeightArray, outputs: range) -> NDArray[np.int16]:
    """Less the offset, a zero point of 0 wraps around. In GPTQModel it borrows from the next."""
    if scheme.zeros_borrow:
        offsets = np.uint32(scheme.zero_offset * (0x11111111 if scheme.bits == 4 else 0x01010101))
        return _codes(scheme, words.view(np.uint32) + offsets, outputs, axis=1).astype(np.int16)
    stored = _codes(scheme, words, outputs, axis=1).astype(np.int16)
    return (stored + np.int16(scheme.zero_offset)) & np.int16((1 << scheme.bits) - 1)


def _words(scheme: Quantization, codes: range) -> range:
    per_word = 32 // scheme.bits
    return range(codes.start // per_word, -(-codes.stop // per_word))


def _codes(scheme: Quantization, words: WeightArray, wanted: range, axis: int) -> NDArray[np.uint8]:
    """The `wanted` codes, from the words that hold them along `axis`."""
    per_word, mask = 32 // scheme.bits, (1 << scheme.bits) - 1
    order = _AWQ_ORDER if scheme.method == "awq" else range(per_word)
    rows, columns = words.shape
    codes = np.empty((rows, columns, per_word) if axis else (rows, per_word, columns), np.uint8)
    planes = np.moveaxis(codes, axis + 1, 0)
    step = max(_BLOCK_WORDS // columns, 1)
    for start in range(0, rows, step):
        block = slice(start, start + step)
        for position, plane in enumerate(order):
            planes[plane, block] = words[block] >> (position * scheme.bits)
        codes[block] &= mask
    kept = slice(wanted.start % per_word, wanted.start % per_word + len(wanted))
    return codes.reshape(rows, -1)[:, kept] if axis else codes.reshape(-1, columns)[kept]
