"""Weights that are codes into a table of levels, with scales for runs of inputs.

One description covers GGUF's types, FP8, MXFP4 and NVFP4. It says where the bits lie in the
checkpoint's own bytes, so a back end packs them without a decoder for each format.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class BitField(NamedTuple):
    """`width` bits of each of a block's values, from the byte `start` on.

    The lowest bits of `run` bytes hold `run` values in order. Their next bits hold the next `run`,
    and when those bytes are full, the next `run` bytes follow.
    """

    start: int
    width: int  # 1, 2, 4 or 8
    run: int = 1

    def read(self, blocks: NDArray[np.uint8], count: int) -> NDArray[np.uint8]:
        """From `[..., bytes of a block]` to `[..., count]`."""
        *outer, _ = blocks.shape
        size = count * self.width // 8
        data = blocks[..., self.start : self.start + size]
        runs = data.reshape(*outer, size // self.run, 1, self.run)
        shifts = np.arange(0, 8, self.width, dtype=np.uint8)[:, None]
        return ((runs >> shifts) & np.uint8((1 << self.width) - 1)).reshape(*outer, count)


def read_fields(
    fields: tuple[BitField, ...], blocks: NDArray[np.uint8], count: int
) -> NDArray[np.uint8]:
    """The first field has the lowest bits."""
    values, shift = fields[0].read(blocks, count), fields[0].width
    for field in fields[1:]:
        values |= field.read(blocks, count) << np.uint8(shift)
        shift += field.width
    return values


class Encoding(NamedTuple):
    """How a row's codes are stored, and what each stands for."""

    name: str
    block_size: int  # codes in a block
    block_bytes: int  # which may hold its scales too
    fields: tuple[BitField, ...]
    levels: tuple[float, ...]  # by code: whole numbers that fit an int8, or else those of FP8

    @property
    def bits(self) -> int:
        return sum(field.width for field in self.fields)


class Factor(NamedTuple):
    """A number for each output and each `span` inputs. The last span may be shorter."""

    values: NDArray[Any]  # [outputs, spans], in the narrow type that the checkpoint has
    span: int


@dataclass(frozen=True)
class BlockQuantized:
    """The columns `inputs` of `levels[codes] * scales + offsets`.

    Its arrays are of whole stored rows, so `inputs` may begin and end inside a block or a span.
    `scales` and `offsets` are each the product of their factors. With two factors, the first has
    float values, and a span that is the whole row or a multiple of the second's. The second's
    values take one byte. Offsets have the same spans as scales.
    """

    encoding: Encoding
    blocks: NDArray[np.uint8]  # [outputs, blocks, block_bytes]; a row's bytes are contiguous
    inputs: range
    scales: tuple[Factor, ...]  # one or two
    offsets: tuple[Factor, ...] = ()

    @property
    def outputs(self) -> int:
        return len(self.blocks)

    @property
    def form(self) -> tuple[object, ...]:
        """Equal for matrices that one kernel can take together."""
        scales, offsets = (
            tuple((each.values.dtype.name, each.span) for each in factors)
            for factors in (self.scales, self.offsets)
        )
        return self.encoding, self.inputs, scales, offsets

    def map_rows(self, select: Callable[[NDArray[Any]], NDArray[Any]]) -> "BlockQuantized":
        """With `select` applied to the first axis of every array."""
        scales, offsets = (
            tuple(Factor(select(each.values), each.span) for each in factors)
            for factors in (self.scales, self.offsets)
        )
        return replace(self, blocks=select(self.blocks), scales=scales, offsets=offsets)

    def trimmed(self) -> "BlockQuantized":
        """Without the blocks and spans that `inputs` does not reach. It copies nothing."""
        size, inputs = self.encoding.block_size, self.inputs
        spans = (each.span for each in self.scales if each.values.shape[1] > 1)
        start = inputs.start - inputs.start % math.lcm(size, *spans)

        def cut(values: NDArray[Any], span: int) -> NDArray[Any]:
            return values[:, start // span : -(-inputs.stop // span)]

        scales, offsets = (
            tuple(Factor(cut(*each), each.span) for each in factors)
            for factors in (self.scales, self.offsets)
        )
        kept = range(inputs.start - start, inputs.stop - start)
        return BlockQuantized(self.encoding, cut(self.blocks, size), kept, scales, offsets)

    def codes(self) -> NDArray[np.uint8]:
        """`[outputs, len(inputs)]`, a byte each."""
        size, inputs = self.encoding.block_size, self.inputs
        blocks = self.blocks[:, inputs.start // size : -(-inputs.stop // size)]
        codes = read_fields(self.encoding.fields, blocks, size)
        codes = codes.reshape(len(blocks), blocks.shape[1] * size)
        return codes[:, inputs.start % size :][:, : len(inputs)]

    def floats(self) -> NDArray[np.float32]:
        """Bit for bit what the format's own library gives."""
        values = np.array(self.encoding.levels, np.float32)[self.codes()]
        values *= self._expand(self.scales)
        if self.offsets:
            values += self._expand(self.offsets)
        return values

    def _expand(self, factors: tuple[Factor, ...]) -> NDArray[np.float32]:
        inputs = np.arange(self.inputs.start, self.inputs.stop)
        first, *others = (e.values.astype(np.float32)[:, inputs // e.span] for e in factors)
        return first * others[0] if others else first
