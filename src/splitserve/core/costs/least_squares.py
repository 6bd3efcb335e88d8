"""Non-negative least squares, in plain Python because the core imports no numpy."""

from collections.abc import Sequence
from operator import mul

_TOLERANCE = 1e-10  # a gradient below this share of the largest is rounding error
_RIDGE = 1e-13  # keeps a pivot from being 0 when columns are collinear


def nonnegative_least_squares(gram: Sequence[Sequence[float]], rhs: Sequence[float]) -> list[float]:
    """The `x >= 0` that minimises `|Ax - b|`, by Lawson and Hanson's active sets.

    It takes the normal equations, `gram = A'A` and `rhs = A'b`, so its time does not depend on
    the number of rows. A column of zeros gets a weight of 0.
    """
    columns = range(len(rhs))
    norms = [gram[i][i] ** 0.5 or 1.0 for i in columns]
    gram = [
        [gram[i][j] / (norms[i] * norms[j]) + _RIDGE * (i == j) for j in columns] for i in columns
    ]
    rhs = [rhs[i] / norms[i] for i in columns]
    x = [0.0] * len(rhs)
    free: list[int] = []
    for _ in range(10 * len(rhs)):
        gains = [0.0 if i in free else rhs[i] - sum(map(mul, gram[i], x)) for i in columns]
        if max(gains) <= _TOLERANCE * max(map(abs, rhs)):
            break
        free.append(gains.index(max(gains)))
        while True:
            solution = _solve([[*(gram[i][j] for j in free), rhs[i]] for i in free])
            by_column = dict(zip(free, solution, strict=True))
            best = [by_column.get(i, 0.0) for i in columns]
            negative = [(x[i] / (x[i] - best[i]), i) for i in free if best[i] < 0]
            if not negative:
                break
            # Move towards it until a weight reaches 0, and hold that one there.
            share, blocked = min(negative)
            x = [max(0.0, x[i] + share * (best[i] - x[i])) for i in columns]
            free.remove(blocked)
        x = best
    return [x[i] / norms[i] for i in columns]


def _solve(rows: list[list[float]]) -> list[float]:
    """Gauss-Jordan elimination on the augmented rows of a positive definite system."""
    for pivot in range(len(rows)):
        top = rows[pivot] = [value / rows[pivot][pivot] for value in rows[pivot]]
        for index, row in enumerate(rows):
            if index != pivot:
                rows[index] = [a - row[pivot] * b for a, b in zip(row, top, strict=True)]
    return [row[-1] for row in rows]
