"""Each check against a machine or an installation that has the fault."""

import functools
import json
import os
import resource
import socket
import subprocess
import sys
import time

import pytest

from splitserve.config.engine import EngineConfig
from splitserve.config.network import TransferEngineConfig
from splitserve.doctor import addresses, gpus, kv, kv_store, machine, packages
from splitserve.doctor.results import Check, ok
from splitserve.protocol.instance_info import GpuReach
from tests.support.cgroups import fake_machine


def config(**options):
    return EngineConfig("none", **options)


def only(results):
    [result] = results
    assert result.status in ("ok", "skip") or result.fix
    return result


@pytest.mark.parametrize(("hard", "status"), [(100, "fail"), (1024, "warn"), (4096, "ok")])
def test_the_file_limit_is_held_against_the_queues(monkeypatch, hard, status):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (64, hard))
    assert only(machine.check_limits(config())).status == status


@pytest.mark.parametrize(("isa", "status"), [("portable", "warn"), ("mmx", "fail")])
def test_a_forced_instruction_set_is_pointed_out(monkeypatch, isa, status):
    if machine.available_isas() == ["portable"]:
        pytest.skip("this CPU has no other")
    monkeypatch.setenv(machine.ISA_VARIABLE, isa)
    result = only(Check("kernels", lambda: machine.check_kernels(config()), "a fix").results())
    assert result.status == status
    assert machine.ISA_VARIABLE in result.detail + result.fix


def test_a_small_limit_on_a_parent_cgroup_is_found(monkeypatch, tmp_path):
    files = {"pods/memory.max": 1 << 30, "pods/one/memory.max": "max"}
    fake_machine(monkeypatch, tmp_path, "0::/pods/one", files)
    result = only(machine.check_memory())
    assert (result.status, "cgroup limit of 1.0 GiB" in result.detail) == ("warn", True)


@pytest.mark.parametrize(
    ("version", "is_needed", "status", "fix"),
    [
        (None, False, "skip", None),
        (None, True, "fail", "pip install 'splitserve[ray]'"),
        ("2.9.0", False, "warn", "pip install 'ray>=2.60'"),
        ("2.9.0", True, "fail", "pip install 'ray>=2.60'"),
        ("99.0", True, "fail", "pip install --force-reinstall 'ray>=2.60'"),
    ],
)
def test_an_extra_that_is_missing_old_or_broken(monkeypatch, version, is_needed, status, fix):
    monkeypatch.setattr(packages, "_version", lambda _: version)
    monkeypatch.setitem(sys.modules, "ray", None)
    result = only(packages.check_extra("ray", TransferEngineConfig(), is_needed=is_needed))
    assert (result.status, result.fix) == (status, fix)


def test_an_address_of_another_machine_and_taken_ports_fail():
    assert only(addresses.check_addresses(config(node_ip="192.0.2.1"), None)).status == "fail"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        *_, ports = addresses.check_addresses(config(port_range=f"{port}-{port}"), None)
    assert (ports.status, ports.detail[:7]) == ("fail", "0 ports")


def test_gpus_that_cannot_map_each_other_are_named():
    cuts = [("c",), (), ()]
    reaches = {
        i: GpuReach(id="abc"[i], ipc_namespace=1, out_of_reach=cut) for i, cut in enumerate(cuts)
    }
    assert "between GPUs 0-2," in gpus._peer_access(reaches).detail
    del reaches[2]
    assert gpus._peer_access(reaches).status == "ok"


def misbehaving_checks():
    from splitserve.transport.tcp import TcpTransport

    def crash():
        yield ok("first", "a peer said \x1b[2J\nsesame")
        os.write(2, b"its last words\n")
        os.abort()

    def lose_bytes():
        TcpTransport.pull = lambda *_: None
        return kv.check_local_path(config(), "tcp")

    return [
        Check("crash", crash, "a fix"),
        Check("hang", lambda: time.sleep(600), "a fix", is_needed=False),
        Check("raise", lambda: 1 / 0, "a fix"),
        Check("kv", lose_bytes, "a fix"),
    ]


def test_a_check_that_crashes_hangs_or_raises_is_reported_and_the_rest_run():
    # In a fresh process, since the runner forks.
    script = (
        f"import msgspec, {__name__} as t; from splitserve.doctor.runner import run_checks\n"
        "found = [f for c in t.misbehaving_checks()"
        " for f in run_checks([c], 0.1 if c.name == 'hang' else 60, ['sesame'])]\n"
        "print(msgspec.json.encode(found).decode())"
    )
    found = json.loads(subprocess.check_output([sys.executable, "-c", script], timeout=120))
    assert [(each["status"], each["detail"]) for each in found[:4]] == [
        ("ok", "a peer said [2J ***"),
        ("fail", "the check crashed (Aborted): its last words"),
        ("warn", "the check gave no answer in 0.1 s"),
        ("fail", "ZeroDivisionError: division by zero"),
    ]
    assert (found[4]["status"], "arrived wrong" in found[4]["detail"]) == ("fail", True)


def test_a_kv_store_folder_is_tried_and_left_as_it_was(tmp_path):
    def check(size_bytes=None):
        run = functools.partial(kv_store.check_disk, str(tmp_path), size_bytes)
        return only(Check("folder", run, "a fix").results())

    assert (check().status, check(1 << 60).status) == ("ok", "warn")
    assert [path.name for path in tmp_path.rglob("*")] == ["splitserve-kv-v1"]
    tmp_path.chmod(0o777)
    assert (check().status, "chmod go-w" in check().fix) == ("fail", True)
