"""The GPU benchmark runs from end to end, with none of what a bare GPU machine may lack."""

import json
import os
import subprocess
import sys

import msgspec
import pytest

from benchmarks.gpu import write_llama_8b
from splitserve.models.loader.source import find_model
from tests.backends.cuda.shapes import LLAMA_8B

HIDE = """
import sys
sys.modules.update(dict.fromkeys(["splitserve.backends.cpu._native", "fastapi", "uvicorn"]))
"""


def test_its_default_model_is_the_one_that_the_kernels_are_compiled_for(tmp_path):
    spec = find_model(write_llama_8b(tmp_path), dummy_weights=True).spec
    assert msgspec.structs.replace(spec, rope=LLAMA_8B.rope) == LLAMA_8B


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_it_reports_every_figure_without_the_extension_or_a_server(small_llama, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HIDE)  # which reaches the workers too
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    flags = "--device cpu --batch 2 --context 16 --prompt 20 --rounds 1 --json"
    output = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.gpu", "--model", small_llama, *flags.split()],
        env=os.environ | {"PYTHONPATH": path},
    )
    figures = json.loads(output)["figures"]
    steps = ["decode, batch 1, context 16", "decode, batch 2, context 16", "prefill, 20 tokens"]
    assert [each["name"] for each in figures] == [
        *(weights + step for weights in ("", "4-bit ", "int8 ") for step in steps),
        "hand-off, 20 tokens, shm",
    ]
    assert all(each["milliseconds"]["median"] > 0 for each in figures)
    assert all(0 < each["share"]["median"] < 1 for each in figures[:-1])
