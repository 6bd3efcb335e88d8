"""The command, against real routers, instances, etcd and a KV target."""

import json
import os
import shutil
import subprocess

import pytest

from testkit.server import COMMAND, Program, Server
from tests.runtime.discovery.parts import (
    ENV,
    TOKEN,
    Etcd,
    Instance,
    Router,
    assert_serves,
    reserved_port,
)

pytestmark = pytest.mark.heavy


def doctor(*flags, env=ENV):
    """The last result of each name."""
    command = [*COMMAND, "doctor", "--json", *flags]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=240, env=os.environ | env
    )
    report = json.loads(result.stdout)
    statuses = [each["status"] for each in report["checks"]]
    assert result.returncode == (not report["ok"]) == ("fail" in statuses), result.stderr
    assert all(each["fix"] for each in report["checks"] if each["status"] in ("warn", "fail"))
    assert TOKEN not in result.stdout
    return {each["name"]: each for each in report["checks"]}


def named(results, status):
    return {name for name, each in results.items() if each["status"] == status}


def test_a_server_with_a_key_and_a_kv_target(tiny_llama):
    with reserved_port() as port:
        listen = ("bench", "transfer", "--listen", f"127.0.0.1:{port}")
        with Program(*COMMAND, *listen, env=ENV), Server(tiny_llama, api_key="sesame") as server:
            found = doctor("--url", server.url, "--api-key=sesame", "--target", listen[-1])
            assert not named(found, "fail")
            assert named(found, "ok") >= {
                *("packages", "kernels", "shared memory", "kv shm", "kv tcp"),
                *("router", "health", "api key", "instances", "kv target"),
            }
            found = doctor("--url", server.url, "--api-key=barley", "--join", server.url)
            assert named(found, "fail") == {"api key", "cluster token"}
            found = doctor("--url", server.url, env=ENV | {"VLLM_API_KEY": "sesame"})
            assert found["api key"]["detail"] == "accepted"


def test_addresses_where_nothing_listens():
    with reserved_port() as port:
        where = f"127.0.0.1:{port}"
        found = doctor(f"--url=http://{where}", f"--join=etcd://{where}", f"--target={where}")
    assert named(found, "fail") == {"router", "etcd", "kv target"}


def test_a_routers_instances_and_the_path_between_them(tiny_llama):
    with (
        Router(tiny_llama) as router,
        Instance(tiny_llama, router.url, "--role=prefill") as prefill,
        Instance(tiny_llama, router.url, "--role=decode") as decode,
    ):
        router.wait_for(prefill, decode)
        found = doctor("--join", router.url)
        assert not named(found, "fail")
        assert named(found, "ok") >= {"cluster token", "instance addresses", "kv path"}
        found = doctor("--join", router.url, env={"SPLITSERVE_CLUSTER_TOKEN": "another"})
        assert named(found, "fail") == {"cluster token"}
        assert_serves(router, tiny_llama)
        assert router.status()["handoffs"]["failed"] == 0


@pytest.mark.skipif(not shutil.which("etcd"), reason="needs Debian's etcd-server")
def test_etcd_and_instances_that_share_no_transport(tiny_llama, tmp_path):
    with reserved_port() as port, reserved_port() as peer_port:
        etcd = Etcd(port, peer_port, tmp_path / "data")
        etcd.start()
        try:
            with (
                Instance(tiny_llama, etcd.url, "--role=prefill", "--transport=shm") as prefill,
                Instance(tiny_llama, etcd.url, "--role=decode", "--transport=tcp") as decode,
                Router(tiny_llama, "--join", etcd.url) as router,
            ):
                router.wait_for(prefill, decode)
                found = doctor("--join", etcd.url)
        finally:
            etcd.kill()
    assert named(found, "ok") >= {"etcd", "cluster token", "routers", "instances"}
    assert named(found, "fail") == {"kv path"}
    assert "--transport" in found["kv path"]["fix"]
