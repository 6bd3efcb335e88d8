import contextlib

import pytest

from testkit.oracle import oracle


@pytest.fixture(scope="session")
def model(tiny_llama):
    oracle(tiny_llama).logits([1])  # loaded now, and not while a stream runs
    return tiny_llama


def _keeper():
    with contextlib.ExitStack() as stack:

        def keep(program):
            stack.callback(lambda: print(program.log))
            stack.callback(program.stop)
            return program

        yield keep


@pytest.fixture
def keep():
    """Takes a program, stops it after the test, and shows its log if the test failed."""
    yield from _keeper()


@pytest.fixture(scope="module")
def keep_for_module():
    yield from _keeper()
