"""`splitserve profile` on real ranks. A loaded machine may give any timings, so few are judged."""

import json
import os
import signal

import pytest

from splitserve.config.engine import EngineConfig
from splitserve.config.parallel import Layout
from splitserve.models.loader.source import find_model
from splitserve.planning.costs.loading import load_costs, read_profile
from splitserve.planning.profiler.step_logs import read_logs
from splitserve.protocol.step_shape import decode_shape, prefill_shape
from splitserve.runtime.resources.cpu_placement import find_cores, place_on_cores
from testkit.server import COMMAND, Program, Server, wait_until


def profile(*words, env=None):
    with Program(*COMMAND, "profile", *words, env=env) as program:
        return program.wait(240), program.log


@pytest.mark.heavy
def test_a_measured_profile_covers_this_machine_and_drives_a_simulation(tiny_llama, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    path, env = tmp_path / "profile.json", {"TMPDIR": str(scratch)}
    status, log = profile(tiny_llama, "--output", path, "--duration", 2, env=env)
    assert status == 0, log
    assert "median error" in log
    assert not os.listdir(scratch)
    config, model = EngineConfig(str(tiny_llama)), find_model(tiny_llama)
    saved, cores = (
        read_profile(str(path), config, model),
        place_on_cores(1, find_cores())[0].threads,
    )
    assert saved.curves[0].threads == cores
    assert all(error.shapes >= 3 for error in saved.errors)
    assert (saved.collectives is not None) == (cores > 1)
    assert saved.host.request_s + saved.host.output_token_s > 0
    [stage] = load_costs(str(path), config, model).stages(Layout(), cores)
    assert 0 < stage(decode_shape(1, 10)) < stage(prefill_shape(2000))
    with Program(
        *COMMAND, "simulate", tiny_llama, "--profile", path, "--num-requests=20"
    ) as program:
        assert program.wait(120) == 0, program.log
        assert "measured on" in program.log


def test_a_servers_step_log_holds_its_work_and_can_be_fitted(tiny_llama, tmp_path):
    logs, path = tmp_path / "logs", tmp_path / "profile.json"
    flags = ("--mode", "split", "--no-speculation")
    with Server(tiny_llama, *flags, env={"SPLITSERVE_STEP_LOG": str(logs)}) as server:
        body = {"prompt": [5] * 100, "max_tokens": 41, "ignore_eos": True}
        server.http.post("/v1/completions", json=body).raise_for_status()
    decode, prefill = (log.steps for log in read_logs(logs))
    assert [step.shape for step in prefill] == [prefill_shape(100)]
    assert [step.shape for step in decode] == [decode_shape(1, n) for n in range(101, 141)]
    status, log = profile(tiny_llama, "--output", path, "--from-steps", logs, "--json")
    assert status == 0, log
    assert json.loads(log) == json.loads(path.read_text())
    status, log = profile(tiny_llama, "--output", path, "--from-steps", logs, "--quantization=int8")
    assert status == 1
    assert "not quantised" in log


def test_an_unwritable_output_is_refused_before_the_model_is_looked_for(tmp_path):
    status, log = profile(tmp_path / "no-model", "--output", tmp_path / "missing" / "profile.json")
    assert status == 1
    assert log.startswith("splitserve: error: can't write")


@pytest.mark.heavy
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_profile_leaves_no_process_and_no_file(tiny_llama, tmp_path, number):
    (output := tmp_path / "output").mkdir()
    words = ("profile", tiny_llama, "--output", output / "profile.json")
    with Program(*COMMAND, *words, env={"TMPDIR": str(tmp_path)}) as program:
        wait_until(lambda: list(tmp_path.glob("*/*.steps.jsonl")), "`serve` to load", 120)
        program.send_signal(number)
        assert program.wait(60) in (128 + number, -number)
    assert "Traceback" not in program.log
    assert not os.listdir(output)
