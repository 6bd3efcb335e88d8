import itertools

import numpy as np
import pytest

from splitserve.core.costs.least_squares import nonnegative_least_squares


def solve(terms, target):
    gram, rhs = terms.T @ terms, terms.T @ target
    return np.array(nonnegative_least_squares(gram.tolist(), rhs.tolist()))


@pytest.mark.parametrize("rows", [3, 8])
def test_no_subset_of_the_columns_fits_better(rows):
    rng = np.random.default_rng(0)
    for _ in range(40):
        terms, target = rng.normal(size=(rows, 5)) + 1, rng.normal(size=rows) + 1
        best = np.linalg.norm(target)
        for size in range(1, 6):
            for some in map(list, itertools.combinations(range(5), size)):
                weights = np.linalg.lstsq(terms[:, some], target, rcond=None)[0]
                if weights.min() >= 0:
                    best = min(best, np.linalg.norm(terms[:, some] @ weights - target))
        found = solve(terms, target)
        assert found.min() >= 0
        assert np.linalg.norm(terms @ found - target) == pytest.approx(best, abs=1e-7)


def test_columns_may_be_zero_collinear_or_of_any_scale():
    counts = np.arange(1.0, 30)
    terms = np.column_stack([counts**0, 0 * counts, counts, 2 * counts, 1e9 * counts**2])
    target = 3 + 2 * counts + counts**2
    found = solve(terms, target)
    assert found.min() == found[1] == 0
    assert terms @ found == pytest.approx(target)


def test_a_target_that_no_column_helps_with_gives_zeros():
    assert solve(np.ones((4, 2)), -np.ones(4)).tolist() == [0, 0]
    assert solve(np.ones((4, 2)), np.zeros(4)).tolist() == [0, 0]
