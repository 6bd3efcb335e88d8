"""The tensors in which AWQ (GEMM) and GPTQ store a matrix, and unpacking any part of it.

    tensor    GPTQ                          AWQ
    qweight   [inputs / per word, outputs]  [inputs, outputs / 8]
    qzeros    [groups, outputs / per word]  [groups, outputs / 8]
    scales    [groups, outputs]             [groups, outputs]
    g_idx     [inputs], each one's group

A word is 32 bits, and is filled from its low end. GPTQ fills it in order, and AWQ with the even
outputs and then the odd ones.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from splitserve.models.loader.stores import TensorInfo
from splitserve.models.spec import Quantization
from splitserve.models.weights import GroupQuantized, WeightArray

ReadTensor = Callable[..., WeightArray]  # (one of the names above, a range for each dimension)

_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
_BLOCK_WORDS = 1 << 15  # unpacked together, so that every pass over them is in the cache


def packed_tensors(scheme: Quantization, outputs: int, inputs: int) -> dict[str, TensorInfo]:
    """Without act-order, `g_idx` may be absent."""
    groups = scheme.groups(inputs)
    output_words, input_words = (len(_words(scheme, range(each))) for each in (outputs, inputs))
    awq = scheme.method == "awq"
    tensors = {
        "qweight": TensorInfo((inputs, output_words) if awq else (input_words, outputs), "int32"),
        "qzeros": TensorInfo((groups, output_words), "int32"),
        "scales": TensorInfo((groups, outputs), "float16"),
    }
    return tensors if awq else tensors | {"g_idx": TensorInfo((inputs,), "int32")}


def input_groups(
    scheme: Quantization, inputs: int, stored: WeightArray | None
) -> NDArray[np.int32]:
    # Early writers saved zeros in `g_idx` when there was no act-order.
    if stored is not None and stored.any():
        return np.array(stored, np.int32)
    return (np.arange(inputs) // (scheme.group_size or inputs)).astype(np.int32)


def unpack(
    scheme: Quantization, read: ReadTensor, groups: NDArray[np.int32], outputs: range, inputs: range
) -> GroupQuantized:
    """`groups` is of all the inputs. The result's matrices are views of inputs-major arrays."""
    output_words = _words(scheme, outputs)
    if scheme.method == "awq":
        codes = _codes(scheme, read("qweight", inputs, output_words), outputs, axis=1)
    else:
        codes = _codes(scheme, read("qweight", _words(scheme, inputs), outputs), inputs, axis=0)
    groups = groups[inputs.start : inputs.stop]
    used = range(int(groups.min()), int(groups.max()) + 1)
    return GroupQuantized(
        bits=scheme.bits,
        codes=codes.T,
        scales=read("scales", used, outputs).astype(np.float32).T,
        zeros=_zeros(scheme, read("qzeros", used, output_words), outputs).T,
        groups=groups - np.int32(used.start),
    )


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
