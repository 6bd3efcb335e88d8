"""Runs the tests that are marked `isolated`, each file in a namespace with no route out."""

import sys
from pathlib import Path

import pytest

from testkit.netns import Namespace, why_no_namespaces
from testkit.server import Program
from tests.support.isolation import VARIABLE

TESTS = Path(__file__).parents[1]


@pytest.mark.heavy
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "path",
    [
        "transport/test_conformance.py",
        "transport/transfer_engines/test_libraries.py",
        "transport/kv_store/test_stores.py",
        "transport/test_two_machines.py",
        "end_to_end/test_kv_store.py",
        "runtime/external_proxy/test_proxies.py",
    ],
)
def test_in_a_namespace(path):
    if why := why_no_namespaces():
        pytest.skip(why)
    command = (sys.executable, "-m", "pytest", "-q", "-m", "isolated", TESTS / path)
    with Namespace() as inside, Program(*inside.command(*command), env={VARIABLE: "1"}) as suite:
        assert suite.wait(840) == 0, suite.log
