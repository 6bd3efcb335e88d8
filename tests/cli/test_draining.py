"""SIGTERM lets streams finish. `Program.wait` also proves that no worker is left."""

import contextlib
import importlib.util
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from testkit.netns import why_no_namespaces
from testkit.server import Server, wait_until
from tests.runtime.discovery.parts import Instance, Router, begin_streams, completion, slowed
from tests.runtime.external_proxy.parts import KVRoleServer, prompts, running
from tests.runtime.launchers.ray.cluster import Machine

FLAGS = ("--dtype", "float32", "--threads", "1", "--no-speculation")
PATIENT = ("--drain-timeout", "300")


def worker_pids(server):
    return [pid for each in server.status()["instances"] for pid in each["pids"]]


def terminate_all(program):
    """As systemd does it: every process, whatever its group."""
    for process in program.descendants():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    program.send_signal(signal.SIGTERM)


def terminate_alone(program):
    program.send_signal(signal.SIGTERM)


def wait_until_draining(server):
    wait_until(lambda: server.http.get("/health").status_code == 503, "the drain")


def assert_drains(server, model, terminate=terminate_all):
    with slowed(worker_pids(server)), ThreadPoolExecutor(1) as pool:
        streams = begin_streams(server, 2, 1000)
        whole = pool.submit(server.http.post, "/v1/completions", json=completion([5], 50))
        wait_until(lambda: whole.done() or server.status()["requests_in_flight"] == 3, "a third")
        terminate(server)
        wait_until_draining(server)
        assert server.http.get("/live").status_code == 200
        for path in ("/v1/completions", "/generate", "/tokenize"):
            reply = server.http.post(path, json={"prompt": "a"})
            assert (reply.status_code, reply.json()["error"]["code"]) == (503, "stopping")
        assert len(whole.result().json()["choices"][0]["token_ids"]) == 50
        assert server.status()["failovers"] == 0
    for stream in streams:
        stream.check(model)
    assert server.wait() == 0
    assert "Traceback" not in server.log
    assert "was killed" not in server.log


def test_streams_finish_though_every_process_gets_sigterm(tiny_llama):
    with Server(tiny_llama, "--mode", "split", *FLAGS, *PATIENT) as server:
        assert_drains(server, tiny_llama)


@pytest.mark.heavy
def test_a_router_drains_too(tiny_llama):
    with (
        Router(tiny_llama, *FLAGS, *PATIENT) as router,
        Instance(tiny_llama, router.url, *FLAGS) as instance,
    ):
        router.wait_for(instance)
        assert_drains(router, tiny_llama)


@pytest.mark.heavy
def test_a_deployment_on_ray_drains_too(tiny_llama):
    """Ray's own daemons exit at SIGTERM, so only the command may get it."""
    if reason := why_no_namespaces() or (not importlib.util.find_spec("ray") and "needs Ray"):
        pytest.skip(reason)
    script = (
        f"from {__name__} import *\n"
        f"with Server({str(tiny_llama)!r}, '--launcher=ray', '--mode=colocated', *FLAGS) as s:\n"
        f"    try: assert_drains(s, {str(tiny_llama)!r}, terminate_alone)\n"
        "    finally: print(s.log)"
    )
    with Machine() as machine, machine.python("-c", script) as program:
        assert program.wait(300) == 0, program.log
        wait_until(lambda: not machine.namespace.pids(), "the cluster to end")


@pytest.mark.heavy
def test_a_producer_stays_until_its_kv_is_fetched(tiny_llama, tmp_path):
    env = {"SPLITSERVE_CLUSTER_TOKEN": "a token"}
    servers = [
        KVRoleServer(tiny_llama, "--kv-role", role, env=env) for role in ("producer", "consumer")
    ]
    with running(*servers) as (producer, consumer):
        prompt = next(prompts(100, "drain"))
        ticket = producer.produce(prompt)
        terminate_all(producer)
        wait_until_draining(producer)
        with consumer.counting(completed=1):
            consumer.consume(prompt, ticket)
        assert producer.wait() == 0


@pytest.mark.parametrize(
    "cause", ["the timeout", pytest.param("a second signal", marks=pytest.mark.heavy)]
)
def test_what_outlasts_a_drain_ends_with_an_error(tiny_llama, cause):
    flags = ("--drain-timeout", "0.2") if cause == "the timeout" else PATIENT
    with Server(tiny_llama, "--mode", "colocated", *FLAGS, *flags) as server:
        address = (server.http.base_url.host, server.http.base_url.port)
        with socket.create_connection(address, 30) as halfway, slowed(worker_pids(server)):
            halfway.sendall(b"POST /generate HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
            streams = begin_streams(server, 4, 2000)
            server.send_signal(signal.SIGTERM)
            if cause == "a second signal":
                wait_until_draining(server)
                time.sleep(0.3)  # or it would pass for an echo of the first
                server.send_signal(signal.SIGTERM)
            assert server.wait() == 0
            assert halfway.recv(4096).startswith(b"HTTP/1.1 503")
    for stream in streams:
        wait_until(lambda stream=stream: stream.error, "the error event")
        assert "the deployment was closed" in str(stream.error)
    assert "Traceback" not in server.log
