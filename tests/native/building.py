"""Building the extensions another way, and running tests on that build."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
TIMEOUT_S = 2400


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
        *(sys.executable, "-m", "pytest", "-q", "-p", "tests.native.other_build"),
        *("-m", "not heavy and not gpu", f"--timeout={TIMEOUT_S}", *words),
        OTHER_BUILD=str(build),
        **variables,
    )
