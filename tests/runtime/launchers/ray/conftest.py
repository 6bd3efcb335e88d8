import importlib.util

import pytest

from testkit.netns import why_no_namespaces
from testkit.oracle import oracle
from tests.runtime.launchers.ray.cluster import Machine, TwoNodes
from tests.runtime.launchers.ray.drive import PROMPTS, TOKENS


def _need_ray_and_namespaces():
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs the extra `ray`")
    if reason := why_no_namespaces():
        pytest.skip(reason)


@pytest.fixture(scope="module")
def cluster():
    _need_ray_and_namespaces()
    with TwoNodes() as nodes:
        nodes.start()
        yield nodes


@pytest.fixture
def machine():
    """With no cluster."""
    _need_ray_and_namespaces()
    with Machine() as alone:
        yield alone


@pytest.fixture(scope="session")
def right_tokens(tiny_llama):
    return [oracle(tiny_llama).greedy(prompt, TOKENS) for prompt in PROMPTS]
