"""The kernels' suites under AddressSanitizer and UBSan, and proof that an overrun would show."""

from functools import partial

import pytest

from splitserve.backends.cpu.isa import available_isas
from tests.backends.cpu.building import (
    COMPILER,
    ROOT,
    TAKING_TURNS,
    TIMEOUT_S,
    absent_isas,
    attempt,
    build_extensions,
    library,
    passed_tests,
    run,
    run_python,
)

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(2 * TIMEOUT_S)]

# UBSan's checks of every pointer are slow to compile, and AddressSanitizer catches what they would.
FLAGS = (
    "-O1 -g1 -fsanitize=address,undefined -fno-sanitize=null,vptr,pointer-overflow,object-size "
    "-fno-sanitize-recover=all"
)

FORBIDDEN_KV = """
import ctypes
from tests.backends.cpu.single_rank import chunk, start
backend, pool = start()
backend.forward([chunk(0, 20, [0, 1])])
print("the first step ran", flush=True)
ctypes.CDLL(None).__asan_poison_memory_region(ctypes.c_void_p(pool.ctypes.data), pool[0].nbytes)
backend.forward([chunk(20, 21, [0, 1])])
"""
LONG_COPY = """
import numpy as np
from splitserve.transport.pieces import copy_pieces
source, target = np.zeros(4096, np.uint8), np.zeros(8192, np.uint8)
copy_pieces(np.array([[source.ctypes.data, target.ctypes.data, 4096 + 128]]))
"""


@pytest.fixture(scope="module")
def build():
    """It is kept, so that a second run compiles only what has changed."""
    return build_extensions(ROOT / "build" / "sanitized", FLAGS, unused_isas=absent_isas())


@pytest.fixture(scope="module")
def variables():
    return {
        # Python links neither, and the sanitizer must find C++'s `throw` as it starts.
        "LD_PRELOAD": f"{library('libasan')} {library('libstdc++')}",
        # Python frees little as it exits, and noting who made each of its objects is slow.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }


@pytest.fixture(scope="module")
def overrun(tmp_path_factory):
    program = tmp_path_factory.mktemp("overrun") / "overrun"
    sources = ("tests/backends/cpu/overrun.cpp", "csrc/memory.cpp")
    run(COMPILER, "-std=c++20", *FLAGS.split(), "-iquote", "csrc", *sources, "-o", program)
    return program


@pytest.fixture
def python(build, variables):
    return partial(run_python, build, **variables)


@pytest.mark.parametrize("memory", ["arena", "mapping"])
@pytest.mark.parametrize("offset", [-1, 0, 99, 100, 128, 10_000])
def test_a_write_outside_a_piece_is_caught(overrun, memory, offset):
    result = attempt(overrun, memory, str(offset), ASAN_OPTIONS="detect_leaks=0")
    is_outside = not 0 <= offset < 100
    assert ("use-after-poison" in result.stderr) == bool(result.returncode) == is_outside


def test_a_kernel_that_reads_forbidden_memory_is_caught(python, isa):
    result = python(FORBIDDEN_KV)
    assert result.stdout == "the first step ran\n"
    assert "use-after-poison" in result.stderr
    assert "csrc/kernels/" in result.stderr


def test_a_copy_that_runs_past_its_source_is_caught(python):
    result = python(LONG_COPY)
    assert "ERROR: AddressSanitizer" in result.stderr
    assert "stream_copy.cpp" in result.stderr


def test_the_suites_pass_on_every_instruction_set_of_this_cpu(build, variables):
    suites = ("tests/backends", "tests/transport/test_pieces.py")
    # `test_any_cutting.py` cuts in every way that `test_invariance.py` does, but is never as long.
    selection = "not [reference and (not test_invariance.py or long_contexts)"
    selection += " and not about_the_size"  # the sanitizer's guard zones take room
    passed = passed_tests(build, *suites, *TAKING_TURNS, "-k", selection, **variables)
    for isa in available_isas():
        assert any(f"[native-{isa}-" in line for line in passed)
    print(f"{len(passed)} tests passed on {', '.join(available_isas())}")
