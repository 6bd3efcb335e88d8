"""Set-up for both `tests/` and `benchmarks/tests/`."""

import gc
import os
import signal

import pytest

from testkit.checkpoints import make_gpt2, make_llama

# Before torch loads. Its spinning threads make the oracle crawl while workers share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Before Triton loads. It also keeps `--device auto` on the CPU. `make test-gpu` sets it to 0.
os.environ.setdefault("TRITON_INTERPRET", "1")
# A shell's background job ignores Ctrl-C, and so would every program that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
# At the default, a seventh of the time that torch and transformers take to load goes to this.
gc.set_threshold(50_000)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Workers take the longest files first, so that none is left with one at the end.

    A long file is one that raises its time-out, or else has many tests.
    """
    if not hasattr(config, "workerinput"):
        return
    files = {}
    for item in items:
        files.setdefault(item.path, []).append(item)

    def length(tests):
        timeouts = [mark.args[0] for test in tests for mark in test.iter_markers("timeout")]
        return max(timeouts, default=0), len(tests)

    items[:] = [
        test for tests in sorted(files.values(), key=length, reverse=True) for test in tests
    ]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and os.environ["TRITON_INTERPRET"] == "1":
        pytest.skip("needs a GPU; run `make test-gpu`")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """6 layers, 9 query heads over 3 KV heads of size 16, 2,048 positions and 512 tokens."""
    return make_llama(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    """4 layers, 6 heads of size 16, 1,024 positions and 512 tokens."""
    return make_gpt2(tmp_path_factory.mktemp("tiny-gpt2"))
