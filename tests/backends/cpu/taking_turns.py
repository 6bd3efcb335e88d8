"""A pytest plugin for slow builds: the instruction sets take turns at some tests' cases.

These tests are of how work is cut into steps, ranks and pages. The rest, which are of the kernels'
own edges, still run on every instruction set.
"""

import re
from collections import defaultdict

import pytest

_IN_TURNS = re.compile(
    "any_cutting|invariance|shards|data_parallel|page_sizes|test_windows|real_model"
)
_ISA = re.compile(r"\[native-\w+")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    cases = defaultdict(list)
    for item in items:
        if _IN_TURNS.search(item.nodeid):
            cases[_ISA.sub("", item.nodeid)].append(item)
    chosen = {same[turn % len(same)] for turn, same in enumerate(cases.values())}
    left_out = {item for same in cases.values() for item in same} - chosen
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
