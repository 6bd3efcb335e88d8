"""Runs `compiler.py` with the installed Triton, or with the oldest that is supported."""

import json
import os
import subprocess
import sys

import pytest


def compile_kernels(release, capability, *cases):
    """Triton's cache makes a second run quick."""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    if release == "oldest":
        if not (folder := os.environ.get("SPLITSERVE_TEST_OLDEST_TRITON")):
            pytest.skip(
                "SPLITSERVE_TEST_OLDEST_TRITON names no folder; `make test-heavy` makes one"
            )
        paths = folder, os.environ.get("PYTHONPATH")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [sys.executable, "-m", "tests.backends.cuda.compiler", str(capability), *cases]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    kernels = [json.loads(line) for line in output.splitlines()]
    assert kernels
    return kernels
