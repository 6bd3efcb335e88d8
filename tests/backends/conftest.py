"""A test that takes `target` runs on every back end, and with `dtype` in each of its types."""

from functools import partial

import pytest

from tests.support.ranks import Ranks, targets


def pytest_generate_tests(metafunc):
    if "target" not in metafunc.fixturenames:
        return
    chosen = [each for each in targets() if getattr(metafunc.module, "applies_to", bool)(each)]
    if "dtype" in metafunc.fixturenames:
        cases = [(each, dtype) for each in chosen for dtype in each.dtypes]
        ids = [f"{each.name}-{dtype}" for each, dtype in cases]
        metafunc.parametrize(("target", "dtype"), cases, ids=ids)
    else:
        metafunc.parametrize("target", chosen, ids=[each.name for each in chosen], scope="module")


@pytest.fixture
def start(target, dtype):
    """`start(model, **options)` gives the `Ranks` of the back end and dtype under test."""
    return partial(Ranks, target, dtype=dtype)
