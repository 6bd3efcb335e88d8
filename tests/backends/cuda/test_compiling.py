"""Every kernel compiles for real GPUs, as real models launch it."""

import json
import os
import subprocess
import sys

import pytest

from tests.backends.cuda.shapes import DTYPES, SHARED_BYTES

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

EVERY_DTYPE = {"_embed", "_add_and_norm", "_rotate_and_store", "_attend", "_merge", "_activate"}
ANY_DTYPE = {"_count_tokens", "_apply_penalties", "_summarise", "_sample", "_copy_pages"}
PACKED = {"_multiply", "_add_splits", "_widen", "_reorder"}


@pytest.fixture(scope="module")
def compilers():
    """One for each kind of GPU, side by side. Triton's cache makes a second run quick."""
    running = {
        capability: subprocess.Popen(
            [sys.executable, "-m", "tests.backends.cuda.compiler", str(capability)],
            env=os.environ | {"TRITON_INTERPRET": "0"},
            stdout=subprocess.PIPE,
        )
        for capability in SHARED_BYTES
    }
    yield running
    for process in running.values():
        process.kill()
        process.communicate()


@pytest.fixture(scope="module", params=SHARED_BYTES, ids="sm_{}".format)
def capability(request):
    return request.param


@pytest.fixture(scope="module")
def kernels(compilers, capability):
    compiled = [json.loads(line) for line in compilers[capability].stdout]
    assert compilers[capability].wait() == 0
    return compiled


def test_every_kernel_compiles_in_every_dtype(kernels):
    for dtype in DTYPES:
        assert {k["kernel"] for k in kernels if k["case"] == f"llama-8b {dtype}"} >= EVERY_DTYPE
    assert {each["kernel"] for each in kernels} == EVERY_DTYPE | ANY_DTYPE | PACKED
    assert all(each["cubin_bytes"] for each in kernels)


def test_every_kernel_fits_in_shared_memory(kernels, capability):
    assert [each for each in kernels if each["shared_bytes"] > SHARED_BYTES[capability]] == []


def test_nothing_is_left_to_compile_once_an_instance_serves(kernels):
    assert [each for each in kernels if each["case"].startswith("serving")] == []


def test_matmuls_use_matrix_units_except_where_they_would_round_float32(kernels):
    for each in kernels:
        if each["kernel"] in ("_attend", "_multiply"):
            assert each["matrix_units"] != each["case"].endswith("float32"), each


def test_packed_weights_are_loaded_ahead_of_their_use(kernels):
    assert all(each["loads_ahead"] for each in kernels if each["kernel"] == "_multiply")


def test_kv_is_moved_sixteen_bytes_at_a_time(kernels):
    assert all(k["wide_loads"] for k in kernels if k["kernel"] in ("_attend", "_copy_pages"))
