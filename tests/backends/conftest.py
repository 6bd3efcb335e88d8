"""A test that takes `target` runs on every back end, and with `dtype` in each of its types."""

from functools import partial

import pytest

from tests.support.devices import MARKS
from tests.support.ranks import Ranks, targets


def pytest_generate_tests(metafunc):
    if "target" not in metafunc.fixturenames:
        return
    chosen = [each for each in targets() if getattr(metafunc.module, "applies_to", bool)(each)]
    if "dtype" in metafunc.fixturenames:
        cases = [_case(each, dtype) for each in chosen for dtype in each.dtypes]
        metafunc.parametrize(("target", "dtype"), cases)
    else:
        metafunc.parametrize("target", [_case(each) for each in chosen], scope="module")


def _case(target, *dtype):
    name = "-".join(filter(None, (target.name, target.device, *dtype)))
    return pytest.param(target, *dtype, id=name, marks=MARKS.get(target.device, ()))


@pytest.fixture
def start(target, dtype):
    """`start(model, **options)` gives the `Ranks` of the back end and dtype under test."""
    return partial(Ranks, target, dtype=dtype)
