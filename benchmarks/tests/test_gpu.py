"""The GPU benchmark runs from end to end, with none of what a bare GPU machine may lack."""

import json
import os
import subprocess
import sys

import pytest

from testkit.checkpoints import make_llama

HIDE = """
import sys
sys.modules.update(dict.fromkeys(["splitserve.backends.cpu._native", "fastapi", "uvicorn"]))
"""


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_it_reports_every_figure_without_the_extension_or_a_server(tmp_path):
    shape = {"num_hidden_layers": 2, "num_attention_heads": 3, "num_key_value_heads": 1}
    model = make_llama(tmp_path / "model", hidden_size=48, **shape)
    (tmp_path / "sitecustomize.py").write_text(HIDE)  # which reaches the workers too
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    flags = "--device cpu --batch 2 --context 16 --prompt 20 --rounds 1 --json"
    output = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.gpu", "--model", model, *flags.split()],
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
