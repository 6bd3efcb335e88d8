"""Building the extensions another way, and running tests on that build."""

import os
import subprocess
import sys
from pathlib import Path

from splitserve.backends.cpu.isa import available_isas

ROOT = Path(__file__).parents[3]
TIMEOUT_S = 2400
COMPILER = os.environ.get("CXX", "c++")
TAKING_TURNS = ("-p", "tests.backends.cpu.taking_turns")


def attempt(*command, **variables):
    return subprocess.run(
        command,
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
    )


def run(*command, **variables):
    result = attempt(*command, **variables)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-8000:]
    return result.stdout


def absent_isas():
    return [isa for isa in ("avx2", "avx512", "avx512bf16") if isa not in available_isas()]


def build_extensions(folder, flags, *definitions, unused_isas):
    run(
        *("cmake", "-S", ROOT, "-B", folder, f"-DPython_EXECUTABLE={sys.executable}"),
        *("-DCMAKE_BUILD_TYPE=Test", f"-DCMAKE_CXX_FLAGS={flags}", *definitions),
        f"-DCMAKE_PROJECT_INCLUDE={Path(__file__).with_name('quicker.cmake')}",
        f"-DUNUSED_ISAS={';'.join(unused_isas)}",
    )
    run("cmake", "--build", folder, "--parallel", str(len(os.sched_getaffinity(0))))
    return folder


def run_tests(build, *words, **variables):
    return run(
        *(sys.executable, "-m", "pytest", "-q", "-p", "tests.backends.cpu.other_build"),
        *("-m", "not heavy and not gpu", f"--timeout={TIMEOUT_S}", *words),
        OTHER_BUILD=str(build),
        **variables,
    )


def passed_tests(build, *words, **variables):
    """Like `run_tests`, for a sanitized build. Returns a line for each test that passed."""
    # A report is written to the descriptor as the process dies, so pytest must not hold that.
    output = run_tests(build, "-vv", "--capture=sys", *words, **variables)
    return [line for line in output.splitlines() if "PASSED" in line]


def run_python(build, code, **variables):
    return attempt(
        *(sys.executable, "-c", f"import tests.backends.cpu.other_build{code}"),
        OTHER_BUILD=str(build),
        **variables,
    )


def library(name):
    """The path of one of the compiler's own shared libraries."""
    return run(COMPILER, f"-print-file-name={name}.so").strip()
