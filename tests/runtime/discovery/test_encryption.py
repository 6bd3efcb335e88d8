"""Two machines whose only link runs through a third, which records all that it relays."""

import json
import subprocess
import sys
from types import SimpleNamespace

import msgspec
import pytest

from splitserve.worker.kv import handshake
from testkit.checkpoints import random_prompt
from testkit.netns import Namespace, why_no_namespaces
from testkit.oracle import oracle
from testkit.server import COMMAND, Program, wait_until
from tests.runtime.discovery.parts import ENV, completion

pytestmark = pytest.mark.heavy

A, B = "10.0.1.2", "10.0.2.2"
URL = f"http://{A}:8000"


@pytest.fixture
def site(tmp_path):
    if reason := why_no_namespaces():
        pytest.skip(reason)
    with Namespace() as relay, Namespace(beside=relay) as a, Namespace(beside=relay) as b:
        for name, machine, host in (("to-a", a, A), ("to-b", b, B)):
            gateway = host.removesuffix("2") + "1"
            relay.run(
                "ip", "link", "add", name, "type", "veth", "peer", "eth0", "netns", machine.pid
            )
            for end, device, address in ((relay, name, gateway), (machine, "eth0", host)):
                end.run("ip", "address", "add", f"{address}/24", "dev", device)
                end.run("ip", "link", "set", device, "up")
            machine.run("ip", "route", "add", "10.0.0.0/22", "via", gateway)
        relay.run("sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
        file = tmp_path / "frames"
        command = relay.command(
            sys.executable, "-m", "tests.runtime.discovery.recorder", "to-a", file
        )
        with Program(*command) as recorder:
            recorder.wait_for_log("recording")
            yield SimpleNamespace(a=a, b=b, recording=file.read_bytes)


def start(machine, *words):
    return Program(*machine.command(*COMMAND, *words), env=ENV)


def fetch(site, route, body=None):
    data = ("-H", "Content-Type: application/json", "-d", json.dumps(body)) if body else ()
    command = site.a.command("curl", "-sS", "--noproxy", "*", URL + route, *data)
    return json.loads(subprocess.check_output(command, timeout=60))


@pytest.mark.parametrize("flags", [(), ("--trust-network",)], ids=["default", "trusted"])
def test_the_relay_sees_no_prompt_and_no_output(model, site, keep, flags):
    joining = ("instance", model, "--join", URL, "--threads", "1", "--transport", "tcp", *flags)
    router = keep(start(site.a, "router", model, "--host", A, "--mode", "split"))
    prefill = keep(start(site.a, *joining, "--role", "prefill"))
    decode = keep(start(site.b, *joining, "--role", "decode", "--decode-pp", "2"))
    for instance in (prefill, decode):
        instance.wait_for_log("has joined")
    router.wait_for_log("ready in")

    prompt = random_prompt(100, 0)
    [choice] = fetch(site, "/v1/completions", completion(prompt, 8))["choices"]
    assert choice["token_ids"] == oracle(model).greedy(prompt, 8)
    wait_until(lambda: fetch(site, "/status")["handoffs"]["completed"] == 1, "the hand-off")
    handoffs = fetch(site, "/status")["handoffs"]
    assert handoffs["transport"] == "tcp"
    # Notices are not encrypted, so one more of them shows that the recorder has caught up.
    notices = site.recording().count(b"Announcement")
    wait_until(lambda: site.recording().count(b"Announcement") > notices, "the next notice")

    seen = site.recording()
    assert b"splitserve/" in seen
    assert msgspec.msgpack.encode(prompt[:12])[1:] not in seen
    assert msgspec.msgpack.encode("Tokens") not in seen
    assert ENV["SPLITSERVE_CLUSTER_TOKEN"].encode() not in seen
    assert (handshake.pattern(0, 64) in seen) == bool(flags)


@pytest.mark.parametrize(("target_trusts", "initiator_trusts"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_the_relay_sees_kv_only_if_both_ends_trust_it(site, keep, target_trusts, initiator_trusts):
    trust = ["--trust-network"]
    target = keep(start(site.a, "bench", "transfer", "--listen", f"{A}:0", *trust * target_trusts))
    address = target.wait_for_log(r"listening on (\S+)")[1]
    sizes = ("--piece-sizes", "16K", "--batch-sizes", "1", "--seconds", "0")
    words = ("bench", "transfer", "--target", address, *sizes, *trust * initiator_trusts)
    assert keep(start(site.b, *words)).wait(120) == 0
    wait_until(lambda: len(site.recording()) > 4 << 14, "the recorder to catch up")
    is_seen = handshake.pattern(0, 1 << 14)[:64] in site.recording()
    assert is_seen == bool(target_trusts and initiator_trusts)


def test_doctor_reads_kv_from_another_machine(site, keep):
    target = keep(start(site.a, "bench", "transfer", "--listen", f"{A}:0"))
    address = target.wait_for_log(r"listening on (\S+)")[1]
    doctor = keep(start(site.b, "doctor", "--json", "--transport", "tcp", "--target", address))
    doctor.wait(180)
    [check] = [each for each in json.loads(doctor.log)["checks"] if each["name"] == "kv target"]
    assert check["status"] == "ok", check
    assert handshake.pattern(0, 64) not in site.recording()
