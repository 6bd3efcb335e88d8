"""The AVX-512 kernels' own source, run over emulated intrinsics on any CPU with AVX2."""

from pathlib import Path

import pytest

from splitserve.backends.cpu.isa import available_isas
from tests.backends.cpu.building import TAKING_TURNS, TIMEOUT_S, build_extensions, run_tests

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.timeout(2 * TIMEOUT_S),
    pytest.mark.skipif("avx2" not in available_isas(), reason="the emulation needs AVX2"),
]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return build_extensions(
        tmp_path_factory.mktemp("emulated"),
        "-O1",
        f"-DSPLITSERVE_EMULATED_INTRINSICS={Path(__file__).with_name('emulated')}",
        unused_isas={"avx2", "avx512"} & set(available_isas()),
    )


def test_the_avx512_kernels_pass_the_back_ends_suites(build):
    selection = "avx512"
    if "avx512bf16" in available_isas():
        # This CPU runs those suites for real, so only the emulation itself needs a check.
        selection = "avx512bf16 and every_height_of_tile"
    elif "avx512" in available_isas():
        selection = "avx512bf16"
    run_tests(build, "tests/backends", *TAKING_TURNS, "-k", selection)
