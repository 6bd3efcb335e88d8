"""Set-up for both `tests/` and `benchmarks/tests/`."""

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
