"""The AVX-512 kernels' own source, run over emulated intrinsics on any CPU with AVX2."""

from pathlib import Path

import pytest

from splitserve.backends.cpu.isa import available_isas
from tests.backends.cpu.building import TIMEOUT_S, build_extensions, run, run_tests

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.timeout(2 * TIMEOUT_S),
    pytest.mark.skipif("avx2" not in available_isas(), reason="the emulation needs AVX2"),
]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return build_extensions(
        tmp_path_factory.mktemp("emulated"),
        "-DCMAKE_BUILD_TYPE=Release",
        f"-DSPLITSERVE_EMULATED_INTRINSICS={Path(__file__).with_name('emulated')}",
    )


def test_each_build_of_the_kernels_shares_only_its_table_with_the_linker(build):
    """A shared inline function could bring one instruction set's code into another's path."""
    objects = list(build.glob("CMakeFiles/kernels_*.dir/**/kernels.cpp.o"))
    assert len(objects) == 4
    for path in objects:
        symbols = run("nm", "--demangle", "--extern-only", "--defined-only", path).splitlines()
        assert [symbol.rpartition("_")[2] for symbol in symbols] == ["kernels"], symbols
        assert "_GLOBAL__sub_I" not in run("nm", path)  # code that would run at import


@pytest.mark.parametrize("selection", ["avx512 and not avx512bf16", "avx512bf16"])
def test_the_avx512_kernels_pass_the_back_ends_suites(build, selection):
    if selection.split()[0] in available_isas():
        # This CPU runs those suites for real, so only the emulation itself needs a check.
        selection = f"({selection}) and every_height_of_tile"
    run_tests(build, "tests/backends", "-k", selection)
