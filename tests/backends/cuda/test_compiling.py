"""Every kernel compiles to sound machine code for real GPUs, as real models launch it."""

import ast
from pathlib import Path

import pytest

import splitserve
from tests.backends.cuda.compiling import compile_kernels
from tests.backends.cuda.shapes import SHARED_BYTES

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

# The oldest Triton's faults are Hopper's, so on other GPUs it gets only the commonest cases.
COMMONEST = ("llama-8b bfloat16", "gptq bfloat16", "fp8 bfloat16")
BUILDS = {
    **{f"installed-sm_{capability}": ("installed", capability) for capability in SHARED_BYTES},
    "oldest-sm_90": ("oldest", 90),
    "oldest-sm_89": ("oldest", 89, *COMMONEST),
}


@pytest.fixture(scope="module", params=BUILDS.values(), ids=BUILDS)
def build(request):
    return request.param


@pytest.fixture(scope="module")
def kernels(build):
    return compile_kernels(*build)


def kernels_in_the_source():
    """The Triton functions that no other calls."""
    folder = Path(splitserve.__file__).parent / "backends/cuda/kernels"
    functions = [
        node
        for path in folder.rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef)
        and any(".jit" in ast.unparse(each) for each in node.decorator_list)
    ]
    nodes = [node for function in functions for node in ast.walk(function)]
    called = {node.id for node in nodes if isinstance(node, ast.Name)}
    called |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return {function.name for function in functions} - called


def assert_none(kernels):
    lines = list(map(str, kernels))
    assert not lines, "\n".join(lines)


def test_every_kernel_is_among_those_checked(kernels, build):
    missing = kernels_in_the_source() - {each["kernel"] for each in kernels}
    assert {"_multiply", "_copy_pages"} <= kernels_in_the_source() - missing
    if build[1] == 90:  # some kernels are only for Hopper
        assert missing == set()


def test_every_kernel_fits_in_shared_memory(kernels, build):
    assert_none(each for each in kernels if each["shared_bytes"] > SHARED_BYTES[build[1]])


def test_nothing_is_left_to_compile_once_an_instance_serves(kernels):
    assert_none(each for each in kernels if each["serving"])


def test_no_kernel_spills_registers(kernels):
    assert_none(each for each in kernels if each["spilled_bytes"])


def test_no_wgmma_is_serialised(kernels):
    assert_none(each for each in kernels if each["serialised"])


def test_no_register_is_written_while_a_wgmma_reads_it(kernels):
    assert_none(each for each in kernels if each["hazards"])


def test_matrices_are_loaded_while_those_before_them_are_multiplied(kernels):
    multiplying = [each for each in kernels if each["multiplies"]]
    assert multiplying
    assert_none(each for each in multiplying if min(each["buffer_depths"], default=0) < 2)


def test_matmuls_use_matrix_units_except_where_they_would_round_float32(kernels):
    for each in kernels:
        if each["multiplies"]:
            assert each["matrix_units"] != each["case"].endswith("float32"), each


def test_fp8_weights_use_fp8_instructions_on_a_gpu_that_has_them(kernels, build):
    products = [each for each in kernels if each["kernel"] in ("_multiply", "_multiply_grouped")]
    assert any(each["case"].startswith("fp8") for each in products)
    for each in products:
        assert each["fp8_units"] == (each["case"].startswith("fp8") and build[1] >= 89), each


def test_matrices_and_kv_are_moved_sixteen_bytes_at_a_time(kernels):
    moving = [each for each in kernels if each["multiplies"] or each["kernel"] == "_copy_pages"]
    assert_none(each for each in moving if not each["wide_loads"])
