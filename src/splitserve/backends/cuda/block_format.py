"""What a `BlockQuantized` matrix keeps in `DeviceMatrix.words`, and what its codes stand for.

The words' rows are, in order: two for each slice if codes have 3, 5 or 6 bits, with the bits that
`DeviceMatrix.codes` has no room for; and then each factor's values, as many to a word as fit.
A factor of the offsets has its values beside those of the scales.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from splitserve.backends.cuda.kernels.tiles import parts
from splitserve.models.block_quantized import BlockQuantized, Encoding, Factor
from splitserve.models.quantization.encodings import DOUBLED_FP4, FP8, SIGNED_BYTES

HIGH_BITS_IN_A_SLICE = 64

_EXPONENT = "exponent"  # a byte `e` that stands for `2 ** (e - 128)`
_FACTOR_TYPES = {
    **{name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "float8_e4m3fn")},
    "int8": torch.int8,
    _EXPONENT: torch.uint8,
}


@dataclass(frozen=True)
class PackedFactor:
    dtype: str
    row: int  # its first in `words`
    groups: int  # that share a value; 0 for all of them
    values: int  # for each span: the scale's, and perhaps the offset's

    @property
    def bits(self) -> int:
        return int(8 * _FACTOR_TYPES[self.dtype].itemsize)

    def floats(self, words: Tensor, groups: Tensor) -> Tensor:
        """`[outputs, len(groups), values]`."""
        stored = words[self.row :].T.flatten().view(_FACTOR_TYPES[self.dtype])
        spans = groups // self.groups if self.groups else torch.zeros_like(groups)
        values = stored.view(words.shape[1], -1, self.values).float()[:, spans]
        return (values.double() - 128).exp2().float() if self.dtype == _EXPONENT else values


@dataclass(frozen=True, kw_only=True)
class BlockFormat:
    """A constant of the kernels. A weight is `level * scale + offset`."""

    high_bits: int
    is_float: bool  # codes are E4M3, or E2M1 for half of their levels
    zero: int  # otherwise a level is its code less this
    table: int  # or that byte of this, less `zero`
    fp8_arithmetic: bool
    scale: PackedFactor
    subscale: PackedFactor | None = None  # a second factor

    @property
    def has_offsets(self) -> bool:
        return self.scale.values == 2

    def floats(self, codes: Tensor, bits: int, words: Tensor, groups: Tensor) -> Tensor:
        """From `codes`, which is `[outputs, slices, units in a slice, unit]`, in plain torch."""
        if self.high_bits:
            high = words[: 2 * codes.shape[1]].T.flatten().view(torch.uint8)
            high = high.view(len(codes), -1, 1, 2, 1, 4) >> _high_shifts(codes, self.high_bits)
            codes = codes | (high.reshape(codes.shape) & (1 << self.high_bits) - 1) << bits
        values = self._levels(bits).to(codes.device)[codes.flatten(1, 2).int()]
        factors = self.scale.floats(words, groups)
        if self.subscale:
            factors = factors * self.subscale.floats(words, groups)
        values *= factors[..., :1]
        return values + factors[..., 1:] if self.has_offsets else values

    def _levels(self, bits: int) -> Tensor:
        if self.is_float:
            return torch.tensor(FP8.levels if bits == 8 else DOUBLED_FP4, dtype=torch.float32)
        stored = self.table.to_bytes(16, "little") if self.table else range(256)
        return torch.tensor(list(stored), dtype=torch.float32) - self.zero


def low_bits(encoding: Encoding) -> int:
    """Of a code, those that go in `DeviceMatrix.codes`."""
    return 1 << encoding.bits.bit_length() - 1


def is_fp8(matrix: BlockQuantized) -> bool:
    return matrix.encoding.levels == FP8.levels and not matrix.offsets


class BlockPacker:
    """For trimmed matrices of one form. The work is torch's, on the device of `sources`."""

    def __init__(
        self,
        matrices: Sequence[BlockQuantized],
        group_starts: NDArray[np.int32],
        sources: Tensor,
        unit: int,
        fp8_arithmetic: bool,
    ) -> None:
        """`group_starts` are columns of the stored rows, and `sources` are as in the layout."""
        first = matrices[0]
        self._encoding, self._bits, self._unit = first.encoding, low_bits(first.encoding), unit
        self._sources, levels = sources + first.inputs.start, first.encoding.levels
        high_bits = first.encoding.bits - self._bits
        self.word_rows = len(sources) * high_bits // 32
        self._factors: list[tuple[PackedFactor, Tensor]] = []
        for same in zip(*(each.scales for each in matrices), strict=True):
            self._add_factor(same, group_starts // same[0].span, 2 if first.offsets else 1)
        is_float = levels in (FP8.levels, DOUBLED_FP4)
        zero = 0 if is_float else -int(min(levels))
        is_linear = levels in (SIGNED_BYTES, tuple(range(-zero, len(levels) - zero)))
        table = b"" if is_float or is_linear else bytes(int(each) + zero for each in levels)
        assert len(table) in (0, 16)
        self.format = BlockFormat(
            high_bits=high_bits,
            is_float=is_float,
            zero=zero,
            table=int.from_bytes(table, "little"),
            fp8_arithmetic=fp8_arithmetic,
            scale=self._factors[0][0],
            subscale=self._factors[1][0] if self._factors[1:] else None,
        )

    def _add_factor(self, same: Sequence[Factor], spans: NDArray[np.int32], values: int) -> None:
        """`spans` has each group's. A shard that begins inside a span repeats some values."""
        groups = int(np.gcd.reduce(np.flatnonzero(np.diff(spans)) + 1))
        is_mx = self._encoding.levels == DOUBLED_FP4 and all(map(_is_exponents, same))
        name = _EXPONENT if is_mx else same[0].values.dtype.name
        factor = PackedFactor(name, self.word_rows, groups, values)
        assert factor.bits * values <= 32
        kept = torch.from_numpy(spans[:: groups or len(spans)].copy())
        self._factors.append((factor, kept.to(self._sources.device)))
        self.word_rows += parts(len(kept) * values * factor.bits, 32)

    def __call__(self, matrix: BlockQuantized) -> tuple[Tensor, Tensor]:
        """Its low bits as `[outputs, slices, units in a slice, unit]`, and `[outputs, words]`."""
        codes = _read_codes(self._encoding, self._send(matrix.blocks).view(torch.uint8))
        codes = codes.index_select(1, self._sources)
        codes = codes.view(len(codes), -1, 8 // self._bits, self._unit)
        if self._encoding.levels == SIGNED_BYTES:
            codes ^= 128
        words = []
        if high_bits := self.format.high_bits:
            high = (codes >> self._bits).unflatten(3, (2, -1, 4)) << _high_shifts(codes, high_bits)  # type: ignore[no-untyped-call]
            words.append(high.sum((2, 4), dtype=torch.uint8).flatten(1))
            codes &= (1 << self._bits) - 1
        for index, (factor, spans) in enumerate(self._factors):
            both = [each[index].values for each in (matrix.scales, matrix.offsets) if each]
            assert both[0].dtype == both[-1].dtype
            values = torch.stack(list(map(self._send, both)), dim=2).index_select(1, spans)
            if factor.dtype == _EXPONENT:  # bfloat16's two least are subnormal
                values = ((values >> 7) + (values > 0x20)).to(torch.uint8)
            values = values.flatten().view(torch.uint8).view(len(values), -1)
            words.append(functional.pad(values, (0, -values.shape[1] % 4)))
        return codes, torch.cat(words, dim=1).view(torch.int32)

    def _send(self, values: NDArray[Any]) -> Tensor:
        """As integers of the same size."""
        bits = np.require(values.view(f"i{values.itemsize}"), requirements=("C", "A", "W"))
        return torch.from_numpy(bits).to(self._sources.device)


def _is_exponents(factor: Factor) -> bool:
    """Whether it holds only the powers of two that MXFP4's scales can be."""
    if factor.values.dtype.name != "bfloat16":
        return False
    bits = factor.values.view(np.uint16)
    return bool((((bits & 0x807F == 0) & (bits != 0)) | (bits == 0x20) | (bits == 0x40)).all())


def _read_codes(encoding: Encoding, blocks: Tensor) -> Tensor:
    """As `read_fields` does, but to `[outputs, stored inputs]`."""
    fields, shift = [], 0
    for start, width, run in encoding.fields:
        data = blocks[..., start : start + encoding.block_size * width // 8]
        shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=blocks.device)[:, None]
        values = (data.reshape(len(blocks), -1, 1, run) >> shifts) & (1 << width) - 1
        fields.append(values.flatten(1) << shift)
        shift += width
    return sum(fields[1:], fields[0])


def _high_shifts(codes: Tensor, high_bits: int) -> Tensor:
    """A word of high bits serves half of a slice's words of codes, each byte for the same byte.

    This gives the place in that byte as `[unit of the slice, 1, word of the half, 1]`.
    """
    shifts = torch.arange(0, 8, high_bits, dtype=torch.uint8, device=codes.device)
    return shifts.view(-1, codes.shape[2]).T[:, None, :, None]
