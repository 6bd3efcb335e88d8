"""The README's commands as they are written, with the real model. Only the port is changed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from testkit.server import Program

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
ENV = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
[MAKE, CURL, COMMANDS] = [text for language, text in BLOCKS if language == "sh"]
[SCRIPT] = [text for language, text in BLOCKS if language == "python"]


def output_of(*command):
    return subprocess.check_output(command, text=True, env=os.environ | ENV, timeout=600)


def test_make_serve_answers_the_curl():
    serve, test = (line.partition("#")[0].split() for line in MAKE.splitlines())
    assert "pytest" in output_of(*test, "--dry-run", "-C", ROOT)
    with Program(*serve, "-C", ROOT, env={"ARGS": "--port 0", "MAKEFLAGS": ""}) as server:
        url = server.wait_for_log(r"ready in .* at (\S+)", 600)[1]
        reply = json.loads(output_of("sh", "-c", CURL.replace("http://127.0.0.1:8000", url)))
    assert "Paris" in reply["choices"][0]["message"]["content"]


def test_the_commands_find_no_fault_and_answer():
    output = output_of("sh", "-e", "-c", COMMANDS)
    assert "0 failures" in output
    assert output.rpartition("0 failures")[2].partition("\n")[2].strip()


def test_the_script_answers():
    assert "Paris" in output_of(sys.executable, "-c", SCRIPT)
