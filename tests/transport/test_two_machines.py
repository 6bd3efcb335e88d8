"""A producer in a second network namespace, over a link that refuses, stalls and is cut."""

import contextlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from splitserve.runtime.external_proxy.transfer_params import KVTicket
from testkit.netns import Namespace
from testkit.server import COMMAND, Program, wait_until
from tests.runtime.discovery.parts import ENV, TOKEN
from tests.runtime.external_proxy.parts import KVRoleServer, prompts, running
from tests.support.isolation import ISOLATED

pytestmark = ISOLATED

HERE, THERE = "10.77.0.1", "10.77.0.2"
# Or UCX would see that the two share a kernel, and go around the link.
LINK_ENV = ENV | {"UCX_TLS": "tcp"}


def run(command):
    subprocess.run(command.split(), check=True, timeout=30, stdout=subprocess.DEVNULL)


@pytest.fixture(scope="module")
def there():
    with Namespace() as other:
        run(f"ip link add eth0 type veth peer eth0 netns {other.pid}")
        run(f"ip address add {HERE}/24 dev eth0")
        run("ip link set eth0 up")
        other.run("ip", "address", "add", f"{THERE}/24", "dev", "eth0")
        other.run("ip", "link", "set", "eth0", "up")
        # Or its kernel would give a stalled connection up before the transfer's deadline.
        other.run("sh", "-c", "echo 200 > /proc/sys/net/ipv4/tcp_retries2")
        yield other
        run("ip link del eth0")


@contextlib.contextmanager
def firewall(*rules):
    rules = [f"pref {n} to {THERE} ipproto tcp {rule}" for n, rule in enumerate(rules, 1)]
    for rule in rules:
        run(f"ip rule add {rule}")
    try:
        yield
    finally:
        for rule in rules:
            run(f"ip rule del {rule}")


@contextlib.contextmanager
def losing_large_packets(there):
    """As a wrong MTU does: control messages arrive, and KV does not."""
    there.run("sh", "-c", "tc qdisc add dev eth0 root tbf rate 1gbit burst 1200 latency 10ms")
    try:
        yield
    finally:
        there.run("tc", "qdisc", "del", "dev", "eth0", "root")


def pair(model, there, *flags):
    common = ("--worker-timeout", "2", *flags)
    producer = ("--kv-role", "producer", "--host", THERE, "--node-ip", THERE, "--prefill-tp", "2")
    consumer = ("--kv-role", "consumer", "--node-ip", HERE, "--decode-pp", "2")
    return running(
        KVRoleServer(model, *producer, *common, env=LINK_ENV, inside=there),
        KVRoleServer(model, *consumer, *common, env=LINK_ENV),
    )


def producer_of(params):
    return KVTicket.verify(TOKEN, params["splitserve_ticket"]).producer


@pytest.mark.parametrize("transport", ["tcp", "mooncake", "nixl"])
def test_a_refused_cut_or_stalled_transfer_gives_the_right_tokens(tiny_llama, there, transport):
    fresh = prompts(200, transport)
    with pair(tiny_llama, there, "--transport", transport) as (producer, consumer):

        def hands_off():
            before = consumer.status()["handoffs"]
            consumer.consume(prompt := next(fresh), producer.produce(prompt))
            wait_until(lambda: consumer.status()["handoffs"] != before, "the counters")
            return consumer.status()["handoffs"]["completed"] > before["completed"]

        params = producer.produce(prompt := next(fresh))
        spared = (producer_of(params).address.port, producer.http.base_url.port)
        with (
            firewall(*(f"dport {port} lookup main" for port in spared), "prohibit"),
            consumer.counting(no_path=1),
        ):
            consumer.consume(prompt, params)
        consumer.wait_for_log(rf"at {HERE} can't read the KV .* at {THERE}:\d+: .*denied")
        wait_until(hands_off, "the KV handshake to pass")

        consumer.wait_until_idle()
        params = producer.produce(prompt := next(fresh))
        with (
            losing_large_packets(there),
            consumer.counting(transfer=1),
            ThreadPoolExecutor() as pool,
        ):
            reply = pool.submit(consumer.consume, prompt, params)
            wait_until(lambda: consumer.instance()["kv_blocks_in_use"], "the pull to begin")
            run(f"ss --kill --tcp dst {THERE}" + "".join(f" and dport != :{n}" for n in spared))
            reply.result()
        wait_until(hands_off, "the link to be used again")

        params = producer.produce(prompt := next(fresh))
        with losing_large_packets(there):
            with consumer.counting(transfer=1):
                consumer.consume(prompt, params)
            if transport != "tcp":
                wait_until(lambda: consumer.instance()["kv_blocks_quarantined"], "the quarantine")
        for server in (producer, consumer):
            server.wait_until_idle()
        assert hands_off()
        assert consumer.status()["handoffs"]["transport"] == transport
        assert consumer.instance()["restarts"] == 0


def test_auto_takes_a_library_on_a_trusted_network_and_falls_back_if_it_fails(tiny_llama, there):
    with pair(tiny_llama, there, "--trust-network") as (producer, consumer):
        params = producer.produce(prompt := next(prompts(100, "auto")))
        info = producer_of(params)
        closed = [info.endpoints[1].addresses[name] for name in ("nixl", "mooncake")]
        rules = [f"dport {address.rpartition(':')[2]} prohibit" for address in closed]
        with firewall(*rules), consumer.counting(completed=1):
            consumer.consume(prompt, params)
        assert consumer.status()["handoffs"]["transport"] == "nixl+tcp"
        consumer.wait_for_log("comes over tcp, because mooncake failed")


def test_bench_transfer_runs_between_two_machines(there):
    bench = (*COMMAND, "bench", "transfer", "--transport", "mooncake")
    with Program(*there.command(*bench, "--listen", f"{THERE}:0"), env=ENV) as target:
        address = target.wait_for_log(r"listening on (\S+)")[1]
        sizes = ("--piece-sizes", "4K,256K", "--batch-sizes", "20", "--seconds", "0")
        with Program(*bench, "--target", address, *sizes, "--json", env=ENV) as initiator:
            assert initiator.wait(60) == 0, initiator.log
    report = json.loads(initiator.log.splitlines()[-1])
    assert [each["piece_bytes"] for each in report["results"]] == [4096, 262144]
