"""The kernels under ThreadSanitizer, and proof that a race would show."""

import pytest

from splitserve.backends.cpu.isa import available_isas
from tests.backends.cpu.building import (
    ROOT,
    TIMEOUT_S,
    absent_isas,
    build_extensions,
    library,
    passed_tests,
    run_python,
)

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(2 * TIMEOUT_S)]

FLAGS = "-O1 -g1 -fsanitize=thread"
# Every op, the sampler, packing and the pool. None of these loads torch, which would take minutes.
SUITES = (
    "tests/backends/test_any_cutting.py",
    "tests/backends/cpu/test_expert_groups.py",
    "tests/backends/cpu/test_mixers.py",
    "tests/backends/cpu/test_packing.py",
    "tests/backends/cpu/test_threads.py::test_the_thread_count_may_change_at_every_step",
)

# No scheduler would give two sequences one block.
TWO_WRITERS = """
from tests.backends.cpu.single_rank import chunk, model_with, start
backend, _ = start(model_with(num_kv_heads=1), "bfloat16", threads=2)
backend.forward([chunk(0, 16, [0]), chunk(0, 16, [1], seed=1)])
print("the first step ran", flush=True)
backend.forward([chunk(0, 16, [0]), chunk(0, 16, [0], seed=1)])
"""


@pytest.fixture(scope="module")
def build():
    """It is kept, so that a second run compiles only what has changed."""
    return build_extensions(ROOT / "build" / "thread-sanitized", FLAGS, unused_isas=absent_isas())


@pytest.fixture(scope="module")
def variables():
    return {"LD_PRELOAD": library("libtsan"), "TSAN_OPTIONS": "halt_on_error=1"}


def test_two_threads_that_write_one_slot_are_caught(build, variables, isa):
    result = run_python(build, TWO_WRITERS, **variables)
    assert result.stdout == "the first step ran\n"
    assert "ThreadSanitizer: data race" in result.stderr
    assert "csrc/kernels/kv_pages.h" in result.stderr


def test_no_kernel_races_on_any_instruction_set_of_this_cpu(build, variables):
    best = available_isas()[0]
    # In float32, instruction sets differ only in the size of a tile, so one stands for all.
    selection = f"not (native- and -float32-) or native-{best}-"
    passed = passed_tests(build, *SUITES, "-k", selection, **variables)
    for case in (f"{best}-float32", *(f"{isa}-bfloat16" for isa in available_isas())):
        assert any(f"[native-{case}-" in line for line in passed)
