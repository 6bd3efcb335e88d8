"""Choosing the part of a matrix that one program works on."""

from typing import NamedTuple


class Tile(NamedTuple):
    rows: int
    columns: int


def power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


def dot_size(least: int) -> int:
    """A side of a matmul's tile."""
    return max(16, power_of_two(least))


def parts(total: int, size: int) -> int:
    return -(-total // size)


def tile_of(width: int, elements: int, *, whole_rows: bool = False) -> Tile:
    """About `elements` in all: part of a wide row, or several narrow ones."""
    columns = power_of_two(width) if whole_rows else min(power_of_two(width), elements)
    return Tile(max(1, elements // columns), columns)
