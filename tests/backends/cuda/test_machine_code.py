"""Each check of machine code finds its fault, and passes code that lacks it."""

import re
import tomllib
from pathlib import Path

import pytest

from tests.backends.cuda.compiling import compile_kernels
from tests.backends.cuda.machine_code import register_hazards

CASES = ("sound", "spills", "unbuffered", "single-buffered", "serialised", "left-running")
FIRST = "HGMMA.64x16x16.F32.BF16 R24, R32, gdesc[UR4], R24, gsb0"
SECOND = "HGMMA.64x16x16.F32.BF16 R24, R36, gdesc[UR4], R24, gsb0"
WAIT_FOR_ALL, WAIT_FOR_ALL_BUT_ONE = (f"WARPGROUP.DEPBAR.LE gsb0, {n:#x}" for n in range(2))


def hazards(*lines):
    """Without their addresses."""
    sass = [
        line if line.endswith(":") else f"  /*{16 * index:04x}*/  {line} ;"
        for index, line in enumerate([*lines, "EXIT"])
    ]
    return [each.split(": ")[1] for each in register_hazards("\n".join(sass))]


@pytest.mark.parametrize(
    "write",
    [
        "MOV R35, R1",
        "FADD R31, R1, R2",  # the last of its sums
        "LDS.128 R32, [R1]",
        "LOP3.LUT P0, R33, R1, 0xf, RZ, 0xc0, !PT",
        "SHFL.BFLY PT, R34, R1, 0x1, 0x1f",
    ],
)
def test_a_write_is_a_hazard_until_the_wgmma_is_waited_for(write):
    assert hazards(FIRST, write, WAIT_FOR_ALL) == [write]
    assert hazards(FIRST, WAIT_FOR_ALL, write) == []


@pytest.mark.parametrize("write", ["LDS.128 R32, [R1]", "LDSM.16.M88.4 R32, [R1]", "CS2R R34, SRZ"])
def test_a_wide_write_is_a_hazard_through_its_last_register(write):
    assert hazards("HGMMA.64x16x16.F32.BF16 R8, R35, gdesc[UR4], R8, gsb0", write) == [write]


def test_reads_and_other_registers_are_no_hazard():
    reads = "STS [R32], R33", "ISETP.GE.AND P0, PT, R32, R33, PT", "MOV R36, R32", "MOV R23, R1"
    assert hazards(FIRST, *reads) == []


def test_a_wait_leaves_the_last_groups_running():
    writes = "MOV R32, R1", "MOV R36, R1"
    assert hazards(FIRST, SECOND, WAIT_FOR_ALL_BUT_ONE, *writes) == ["MOV R36, R1"]
    one_group = FIRST.removesuffix(", gsb0"), SECOND
    assert hazards(*one_group, WAIT_FOR_ALL_BUT_ONE, *writes) == [*writes]


def test_a_hazard_is_found_across_a_loops_back_edge_and_round_a_wait():
    write, again = "MOV R32, R1", "@P0 BRA `(.L_x_0)"
    assert hazards(".L_x_0:", write, FIRST, WAIT_FOR_ALL_BUT_ONE, again) == [write]
    assert hazards(".L_x_0:", write, FIRST, again) == [write]
    assert hazards(".L_x_0:", write, FIRST, WAIT_FOR_ALL, again) == []
    assert hazards(FIRST, again, WAIT_FOR_ALL, ".L_x_0:", write) == [write]


@pytest.fixture(scope="module", params=["oldest", "installed"])
def compiled(request):
    return {each["case"]: each for each in compile_kernels(request.param, 90, *CASES)}


@pytest.mark.heavy
def test_a_sound_kernel_has_no_fault(compiled):
    sound = compiled["sound"]
    assert (sound["spilled_bytes"], sound["serialised"], sound["hazards"]) == (0, [], [])
    assert sorted(sound["buffer_depths"]) == [3, 4]


@pytest.mark.heavy
def test_spills_serialisation_and_shallow_buffers_are_found(compiled):
    assert compiled["spills"]["spilled_bytes"] > 0
    assert "C7515" in compiled["serialised"]["serialised"][0]
    assert compiled["unbuffered"]["buffer_depths"] == [0, 0]
    assert min(compiled["single-buffered"]["buffer_depths"]) == 1


@pytest.mark.heavy
@pytest.mark.parametrize("compiled", ["oldest"], indirect=True)
def test_the_oldest_triton_is_the_one_supported_and_its_ptxas_makes_the_hazard(compiled):
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    [oldest] = re.findall(r"triton>=([\d.]+)", " ".join(project["optional-dependencies"]["cuda"]))
    assert compiled["left-running"]["triton"] == f"{oldest}.0"
    assert compiled["left-running"]["hazards"]
