"""Every quantised format as the one that the kernels pack: blocks, with scales for whole strips."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from splitserve.backends.cpu._native import CODE_BLOCK, STRIP, Codes
from splitserve.models.block_quantized import BitField, BlockQuantized, Encoding, Factor
from splitserve.models.loader.stores import numpy_dtype
from splitserve.models.quantization.encodings import FP8, SIGNED_BYTES
from splitserve.models.weights import GroupQuantized, WeightFormat

_PADDING = -1
_TABLE_SIZE = 16
_BYTE_ZERO = 128  # what the kernels take for the zero of any code that fills a byte
_BYTES = (BitField(0, 8),)


class LevelCoding(NamedTuple):
    is_signed: bool
    codes: Codes
    zero: int
    table: Sequence[int] = (0,) * _TABLE_SIZE


@cache
def level_coding(levels: tuple[float, ...]) -> LevelCoding:
    if levels == SIGNED_BYTES:
        return LevelCoding(True, Codes.bits8, _BYTE_ZERO)
    if len(levels) == len(FP8.levels) and np.array_equal(levels, FP8.levels, equal_nan=True):
        return LevelCoding(False, Codes.fp8, 0)
    zero = -int(min(levels))
    if levels == tuple(range(-zero, len(levels) - zero)):
        assert len(levels) < 256 or zero == _BYTE_ZERO
        return LevelCoding(False, Codes[f"bits{len(levels).bit_length() - 1}"], zero)
    is_small = max(levels) + zero < 32
    codes, zero = (Codes.small_table, zero) if is_small else (Codes.table, _BYTE_ZERO)
    return LevelCoding(False, codes, zero, [int(level) + zero for level in levels])


def as_blocks(parts: Sequence[WeightFormat]) -> tuple[list[BlockQuantized], list[int]]:
    """For parts that can be stacked. The list is `Matrix::order`, or empty if they need none."""
    if groups := [part for part in parts if isinstance(part, GroupQuantized)]:
        return _from_groups(groups)
    blocks = [part for part in parts if isinstance(part, BlockQuantized)]
    inputs, span = blocks[0].inputs, blocks[0].scales[-1].span
    is_one_span = inputs.start // span == inputs[-1] // span
    if is_one_span or math.gcd(inputs.start, span) % STRIP == 0:
        return blocks, []
    runs = _runs_of((np.array(inputs, np.int32) // span).tobytes())

    def of_runs(factors: tuple[Factor, ...]) -> tuple[Factor, ...]:
        return tuple(runs.factor(each.values, runs.groups * span // each.span) for each in factors)

    return [
        replace(
            runs.matrix(part.encoding.levels, part.codes()),
            scales=of_runs(part.scales),
            offsets=of_runs(part.offsets),
        )
        for part in blocks
    ], runs.order


def _from_groups(parts: list[GroupQuantized]) -> tuple[list[BlockQuantized], list[int]]:
    """A zero point other than the middle code becomes an offset: the scale times a whole number."""
    runs, middle = _runs_of(parts[0].groups.astype(np.int32).tobytes()), 1 << parts[0].bits - 1
    scales = _narrowed([part.scales for part in parts], "float16", "bfloat16")
    shifts = _narrowed([middle - part.zeros for part in parts], "int8", "float16")
    has_offsets = any(each.any() for each in shifts)
    matrices = []
    for part, part_scales, part_shifts in zip(parts, scales, shifts, strict=True):
        scale = runs.factor(part_scales, runs.groups)
        offsets = (scale, runs.factor(part_shifts, runs.groups)) if has_offsets else ()
        matrix = runs.matrix(tuple(range(-middle, middle)), part.codes)
        matrices.append(replace(matrix, scales=(scale,), offsets=offsets))
    return matrices, runs.order


def _narrowed(arrays: list[NDArray[Any]], *names: str) -> list[NDArray[Any]]:
    """In the first of these types that holds them all exactly, or else as they are."""
    for name in names:
        with np.errstate(over="ignore"):
            narrow = [each.astype(numpy_dtype(name)) for each in arrays]
        if all(map(np.array_equal, narrow, arrays)):
            return narrow
    return arrays


class _Runs:
    """A matrix's inputs, sorted by group, padded, and cut into spans of one length."""

    def __init__(self, groups: NDArray[np.int32]) -> None:
        ranked = np.argsort(groups, kind="stable")
        members = np.split(ranked, np.flatnonzero(np.diff(groups[ranked])) + 1)
        are_whole_strips = all(len(inputs) % STRIP == 0 for inputs in members[:-1])
        unit = STRIP if are_whole_strips else CODE_BLOCK  # the faster, where it must pad anyway
        padded = [np.pad(x, (0, -len(x) % unit), constant_values=_PADDING) for x in members]
        order = np.concatenate(padded)
        self.span = math.gcd(*map(len, padded[:-1] or padded))
        self.groups = groups[order[:: self.span]]  # of each span
        is_in_order = np.array_equal(order[: len(groups)], np.arange(len(groups)))
        self.order: list[int] = [] if is_in_order else order.tolist()

    def matrix(self, levels: tuple[float, ...], codes: NDArray[np.uint8]) -> BlockQuantized:
        """As yet with no scales. `codes` takes a byte each."""
        codes = codes.T[self.order].T if self.order else codes
        encoding = Encoding("bytes", 1, 1, _BYTES, levels)
        return BlockQuantized(encoding, codes[..., None], range(codes.shape[1]), ())

    def factor(self, values: NDArray[Any], columns: NDArray[Any]) -> Factor:
        return Factor(values[:, columns], self.span)


@lru_cache(4)  # thousands of experts have the same groups
def _runs_of(groups: bytes) -> _Runs:
    return _Runs(np.frombuffer(groups, np.int32))
