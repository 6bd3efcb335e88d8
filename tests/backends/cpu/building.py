"""Building the extensions another way, and running tests on that build."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
TIMEOUT_S = 2400
COMPILER = os.environ.get("CXX", "c++")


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


def build_extensions(folder, *definitions):
    run("cmake", "-S", ROOT, "-B", folder, f"-DPython_EXECUTABLE={sys.executable}", *definitions)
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
