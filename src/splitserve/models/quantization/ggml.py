"""GGUF's quantised types. Each block holds its scales, and then its codes, or the reverse."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from splitserve.models.block_quantized import (
    BitField,
    BlockQuantized,
    Encoding,
    Factor,
    read_fields,
)
from splitserve.models.loader.stores import numpy_dtype
from splitserve.models.quantization.encodings import DOUBLED_FP4, SIGNED_BYTES

_Blocks = NDArray[np.uint8]  # [outputs, blocks, block_bytes]
# The factors of the scales and of the offsets, each as `[outputs, blocks, values in a block]`.
_Factors = tuple[list[NDArray[Any]], list[NDArray[Any]]]

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class GGMLType(NamedTuple):
    encoding: Encoding
    factors: Callable[[_Blocks], _Factors]

    def matrix(self, rows: NDArray[np.uint8], inputs: range) -> BlockQuantized:
        """`rows` is `[outputs, bytes]`, as the file has them."""
        blocks = rows.reshape(len(rows), -1, self.encoding.block_bytes)
        scales, offsets = (
            tuple(
                Factor(each.reshape(len(rows), -1), self.encoding.block_size // each.shape[-1])
                for each in factors
            )
            for factors in self.factors(blocks)
        )
        return BlockQuantized(self.encoding, blocks, inputs, scales, offsets)


def _half(blocks: _Blocks, start: int) -> NDArray[np.float16]:
    return blocks[..., start : start + 2].view(np.float16)


def _less_32(blocks: _Blocks, count: int, *fields: BitField) -> NDArray[np.int8]:
    return read_fields(fields, blocks, count).view(np.int8) - np.int8(32)


def _scale(blocks: _Blocks) -> _Factors:
    return [_half(blocks, 0)], []


def _scale_and_offset(blocks: _Blocks) -> _Factors:
    return [_half(blocks, 0)], [_half(blocks, 2)]


def _q2_k(blocks: _Blocks) -> _Factors:
    pairs = BitField(0, 4, 16).read(blocks, 32).view(np.int8)
    return [_half(blocks, 80), pairs[..., :16]], [-_half(blocks, 82), pairs[..., 16:]]


def _q3_k(blocks: _Blocks) -> _Factors:
    return [_half(blocks, 108), _less_32(blocks, 16, BitField(96, 4, 8), BitField(104, 2, 4))], []


def _q4_k(blocks: _Blocks) -> _Factors:
    """Eight scales and eight minimums of 6 bits. The later four keep 2 bits above the first's."""
    words = np.ascontiguousarray(blocks[..., 4:16]).view(np.uint32)
    scales, minimums = (
        np.stack([first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030], -1).view(np.int8)
        for first, low in ((words[..., 0], words[..., 2]), (words[..., 1], words[..., 2] >> 4))
    )
    return [_half(blocks, 0), scales], [-_half(blocks, 2), minimums]


def _q6_k(blocks: _Blocks) -> _Factors:
    return [_half(blocks, 208), blocks[..., 192:208].view(np.int8)], []


def _iq4_xs(blocks: _Blocks) -> _Factors:
    return [_half(blocks, 0), _less_32(blocks, 8, BitField(4, 4), BitField(2, 2))], []


def _mxfp4(blocks: _Blocks) -> _Factors:
    return [halved_powers_of_two(blocks[..., :1])], []


def halved_powers_of_two(exponents: NDArray[np.uint8]) -> NDArray[Any]:
    """MXFP4's scales, for `DOUBLED_FP4`. bfloat16 holds each exactly."""
    powers = np.ldexp(np.float32(1), np.arange(256) - 128).astype(numpy_dtype("bfloat16"))
    return np.asarray(powers[exponents])


def _type(
    name: str,
    block: tuple[int, int],
    levels: range | tuple[int, ...],
    factors: Callable[[_Blocks], _Factors],
    *fields: tuple[int, int, int],
) -> tuple[str, GGMLType]:
    encoding = Encoding(name, *block, tuple(BitField(*each) for each in fields), tuple(levels))
    return name, GGMLType(encoding, factors)


# A block's codes and bytes, the levels, where the scales are, and each `BitField`.
GGML_TYPES = dict(
    [
        _type("Q8_0", (32, 34), SIGNED_BYTES, _scale, (2, 8, 32)),
        _type("Q4_0", (32, 18), range(-8, 8), _scale, (2, 4, 16)),
        _type("Q4_1", (32, 20), range(16), _scale_and_offset, (4, 4, 16)),
        _type("Q5_0", (32, 22), range(-16, 16), _scale, (6, 4, 16), (2, 1, 1)),
        _type("Q5_1", (32, 24), range(32), _scale_and_offset, (8, 4, 16), (4, 1, 1)),
        _type("Q2_K", (256, 84), range(4), _q2_k, (16, 2, 32)),
        _type("Q3_K", (256, 110), range(-4, 4), _q3_k, (32, 2, 32), (0, 1, 32)),
        _type("Q4_K", (256, 144), range(16), _q4_k, (16, 4, 32)),
        _type("Q5_K", (256, 176), range(32), _q4_k, (48, 4, 32), (16, 1, 32)),
        _type("Q6_K", (256, 210), range(-32, 32), _q6_k, (0, 4, 64), (128, 2, 32)),
        _type("IQ4_NL", (32, 18), _IQ4_LEVELS, _scale, (2, 4, 16)),
        _type("IQ4_XS", (256, 136), _IQ4_LEVELS, _iq4_xs, (8, 4, 16)),
        _type("MXFP4", (32, 17), DOUBLED_FP4, _mxfp4, (1, 4, 16)),
    ]
)
