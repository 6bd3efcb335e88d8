"""The Ray launcher where `ray start` has not been run."""

import contextlib
import os
import signal

import psutil
import pytest

from testkit.server import wait_until
from tests.end_to_end.test_weights import mapped_weights
from tests.runtime.launchers.ray.cluster import outcome, refusal

pytestmark = pytest.mark.heavy

OWN_SESSION = """
import sys
import psutil, ray
from splitserve import LLM, SamplingParams

ray.init(num_cpus=1, include_dashboard=False, runtime_env={"env_vars": {"FROM_SESSION": "1"}})
with LLM(sys.argv[1], launcher="ray", mode="colocated") as llm:
    [result] = llm.generate("The harbour", SamplingParams(max_tokens=3, ignore_eos=True))
    assert len(result.outputs[0].token_ids) == 3
    [actor] = ray._private.state.actors().values()
    assert [actor["Pid"]] == llm.status().instances[0].pids
    assert psutil.Process(actor["Pid"]).environ()["FROM_SESSION"] == "1"
assert ray.get(ray.remote(num_cpus=1)(lambda: 7).remote(), timeout=60) == 7
"""


def test_a_local_cluster_stays_on_loopback_and_ends_with_a_killed_program(
    machine, tiny_llama, right_tokens
):
    with machine.drive(tiny_llama, stay=True) as driver:
        assert outcome(driver)["tokens"] == right_tokens
        assert "starting a new local Ray cluster" in driver.log
        assert "node 127.0.0.1: prefill-0 rank 0, decode-0 rank 0" in driver.log
        prefill, decode = (each["pids"][0] for each in outcome(driver)["instances"])
        assert mapped_weights(prefill) == mapped_weights(decode)
        # With none of Ray in the user's process, its signal handlers are its own.
        assert not [
            m.path for m in psutil.Process(driver.process.pid).memory_maps() if "/ray/" in m.path
        ]

        os.kill(driver.process.pid, signal.SIGKILL)
        wait_until(lambda: not machine.namespace.pids(), "the cluster to end")


def test_ctrl_c_while_a_local_cluster_starts_leaves_nothing(machine, tiny_llama):
    def is_starting():
        with contextlib.suppress(psutil.NoSuchProcess):
            return any(process.name() == "raylet" for process in driver.descendants())

    with machine.drive(tiny_llama, stay=True) as driver:
        wait_until(is_starting, "Ray's node to start", 90)
        driver.press_ctrl_c()
        assert driver.wait() == -signal.SIGINT
        wait_until(lambda: not machine.namespace.pids(), "the cluster to end")


def test_a_session_that_the_program_began_is_used_and_left_running(machine, tiny_llama):
    with machine.python("-c", OWN_SESSION, tiny_llama) as program:
        assert program.wait(200) == 0, program.log


def test_a_wrong_address_is_named_at_the_deadline(machine, tiny_llama):
    env = {"RAY_AUTH_TOKEN": "unused"}  # with none, Ray refuses before it dials
    driver = machine.drive(tiny_llama, env=env, ray_address="127.0.0.1:6390", ray_timeout=6)
    assert refusal(driver).startswith(
        "ConfigError: no answer from the Ray cluster at 127.0.0.1:6390 (from --ray-address) in 6 s"
    )
    assert "waiting for the Ray cluster at 127.0.0.1:6390" in driver.log
    assert not machine.namespace.pids()
