"""The walk-through in docs/cluster.md, as written, with a network namespace for each machine."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from testkit.checkpoints import random_prompt
from testkit.netns import Namespace, why_no_namespaces
from testkit.oracle import oracle
from testkit.server import COMMAND, Program, is_idle, wait_until
from tests.runtime.discovery.parts import (
    assert_greedy,
    completion,
    refusal,
    slowed,
    streamed_token_ids,
)

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]

PAGE = Path(__file__).parents[3] / "docs" / "cluster.md"
URL = "http://10.0.0.1:8000"


def walk_through(model):
    section = PAGE.read_text().partition("## Two machines")[2].partition("\n## ")[0]
    blocks = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    return [block.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)) for block in blocks]


@pytest.fixture(scope="module")
def machines(model, tmp_path_factory):
    if reason := why_no_namespaces():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("machines")
    path = os.pathsep.join((os.path.dirname(sys.executable), os.environ["PATH"]))

    def shell(machine, script):
        command = machine.command("bash", "-ec", f"cd {folder}\n{script}")
        return Program(*command, env={"PATH": path, "no_proxy": "*"})

    make_token, on_a, on_b, request = walk_through(model)
    # With drafts, a stream would end before its link is cut.
    on_a, on_b = (each.replace(" --role ", " --no-speculation --role ") for each in (on_a, on_b))
    with Namespace() as a, Namespace(beside=a) as b:
        a.link("10.0.0.1", b, "10.0.0.2")
        assert shell(a, make_token).wait() == 0
        shells = [shell(b, on_b), shell(a, on_a)]
        try:
            for each in shells:
                each.wait_for_log(f"has joined {URL}")
            shells[1].wait_for_log("ready in")
            token = (folder / "cluster-token").read_text()
            yield SimpleNamespace(a=a, b=b, shell=shell, request=request, token=token)
        finally:
            print(*(each.log for each in shells), sep="\n")


def curl(machines, route, body=None):
    data = ("-d", json.dumps(body)) if body else ()
    return machines.a.command("curl", "-sSN", "--noproxy", "*", URL + route, *data)


def fetch(machines, route, body=None):
    return json.loads(subprocess.check_output(curl(machines, route, body), timeout=60))


def decode_instance(machines):
    return next(i for i in fetch(machines, "/status")["instances"] if i["role"] == "decode")


def wait_for_handoffs(machines, count):
    wait_until(lambda: decode_instance(machines)["handoffs_completed"] == count, "the hand-off")


def test_the_walk_through_works_as_written(model, machines):
    client = machines.shell(machines.b, machines.request)
    assert client.wait() == 0, client.log
    tokenizer = oracle(model).tokenizer
    expected = oracle(model).greedy(tokenizer.encode("The capital of France is"), 8)
    assert json.loads(client.log)["choices"][0]["text"] == tokenizer.decode(expected)
    wait_for_handoffs(machines, 1)
    assert fetch(machines, "/status")["handoffs"]["transport"] == "tcp"


@contextlib.contextmanager
def cut_off(machine):
    machine.run("ip", "link", "set", "eth0", "down")
    try:
        yield
    finally:
        machine.run("ip", "link", "set", "eth0", "up")


def test_a_stream_outlives_a_cut_link_and_the_instance_returns(model, machines, keep):
    before, prompt, length = decode_instance(machines), random_prompt(40, 0), 1200

    def tokens():
        return [token for line in client.log.split("\n") for token in streamed_token_ids(line)]

    with contextlib.ExitStack() as until_it_returns:
        with slowed(before["pids"]):
            body = completion(prompt, length) | {"stream": True}
            client = keep(Program(*curl(machines, "/v1/completions", body)))
            wait_until(lambda: len(tokens()) > 20, "the stream to begin")
            with cut_off(machines.b):
                wait_until(lambda: decode_instance(machines)["state"] == "failed", "the loss")
                assert "cut off" in decode_instance(machines)["error"]
                # So that the instance returns while its old stream still runs elsewhere.
                prefill = fetch(machines, "/status")["instances"][0]
                until_it_returns.enter_context(slowed(prefill["pids"]))
        wait_until(lambda: decode_instance(machines)["state"] == "ready", "its return", 60)
    assert client.wait(60) == 0
    assert_greedy(model, prompt, tokens(), length)
    assert fetch(machines, "/status")["failovers"] == 1
    assert decode_instance(machines)["pids"] == before["pids"]

    # What it cached of that stream must be right too.
    longer = prompt + tokens()[:100]
    reply = fetch(machines, "/v1/completions", completion(longer, 20))
    assert_greedy(model, longer, reply["choices"][0]["token_ids"], 20)
    wait_for_handoffs(machines, before["handoffs_completed"] + 2)
    wait_until(lambda: is_idle(fetch(machines, "/status")), "the cluster to hold nothing")


def test_an_instance_that_the_router_cannot_reach_is_told_so(model, machines):
    flags = ("--join", URL, "--node-ip", "127.0.0.1", "--join-timeout", "4")
    command = machines.b.command(*COMMAND, "instance", model, *flags)
    line = refusal(Program(*command, env={"SPLITSERVE_CLUSTER_TOKEN": machines.token}))
    assert "is out of reach at 127.0.0.1:" in line
    assert "check --node-ip" in line
    assert len(fetch(machines, "/status")["instances"]) == 2
