"""Two routers that share their instances through a real etcd."""

import asyncio
import contextlib
import select
import shutil
import signal
import socket
from types import SimpleNamespace

import msgspec
import pytest

from splitserve.protocol.membership import (
    Announcement,
    Answer,
    CompatibilityKey,
    MemberStatus,
    new_registration_id,
    seal,
    unseal,
)
from testkit.server import wait_until
from tests.runtime.discovery.parts import (
    TOKEN,
    Etcd,
    Instance,
    Router,
    assert_serves,
    begin_streams,
    refusal,
    reserved_port,
)
from tests.runtime.discovery.refusals import assert_misfits_are_refused

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not shutil.which("etcd"), reason="needs Debian's etcd-server"),
]

INSTANCES, ROUTERS = b"/splitserve/instances/", b"/splitserve/routers/"


def ask(etcd, method, *arguments):
    import aetcd

    async def call():
        options = {"grpc.enable_http_proxy": 0, "grpc.use_local_subchannel_pool": 1}
        async with aetcd.Client("127.0.0.1", etcd.port, timeout=10, options=options) as client:
            return await getattr(client, method)(*arguments)

    return asyncio.run(call())


def entries(etcd, prefix):
    return {entry.key: entry.value for entry in ask(etcd, "get_prefix", prefix)}


def is_listed(etcd, instance):
    return any(instance.id.encode() in value for value in entries(etcd, INSTANCES).values())


@pytest.fixture(scope="module")
def proxy():
    """Every process is told to use it, and none may."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        names = ("grpc_proxy", "https_proxy", "http_proxy", "all_proxy")
        env = dict.fromkeys(names, url) | {"no_proxy": "", "no_grpc_proxy": ""}
        yield SimpleNamespace(
            env=env | {name.upper(): value for name, value in env.items()},
            was_called=lambda: bool(select.select([listener], [], [], 0)[0]),
        )


@pytest.fixture(scope="module")
def cluster(model, proxy, tmp_path_factory, keep_for_module):
    """etcd starts last."""
    with reserved_port() as port, reserved_port() as peer_port:
        etcd = Etcd(port, peer_port, tmp_path_factory.mktemp("etcd") / "data")
        routers = [Router(model, "--join", etcd.url, env=proxy.env) for _ in range(2)]
        instances = [
            Instance(model, etcd.url, "--role", role, env=proxy.env)
            for role in ("prefill", "decode")
        ]
        for program in [keep_for_module(each) for each in (*routers, *instances)]:
            program.wait_for_log(f"waiting for {etcd.url}: ")
        try:
            etcd.start()
            yield SimpleNamespace(etcd=etcd, routers=routers, instances=instances)
        finally:
            etcd.kill()


@pytest.fixture
def etcd(cluster):
    wait_for(cluster)
    return cluster.etcd


def wait_for(cluster, *more):
    for router in cluster.routers:
        router.wait_for(*cluster.instances, *more)


def assert_all_serve(cluster, model):
    for router in cluster.routers:
        assert_serves(router, model)
    for program in (*cluster.routers, *cluster.instances):
        assert program.process.poll() is None
        assert "Traceback" not in program.log


def test_routers_share_the_instances_past_any_proxy(model, cluster, etcd, proxy, keep):
    streams = [s for router in cluster.routers for s in begin_streams(router, 2, 200)]
    for stream in streams:
        stream.check(model)
    for router in cluster.routers:
        router.wait_until_idle()
        assert router.of(cluster.instances[1])["handoffs_completed"] >= 4

    direct = keep(Instance(model, cluster.routers[0].url, env=proxy.env))
    cluster.routers[0].wait_for(*cluster.instances, direct)
    assert not proxy.was_called()


def test_an_instance_that_differs_exits_and_names_how(model, tiny_gpt2, etcd):
    assert_misfits_are_refused(model, tiny_gpt2, etcd.url)
    assert len(entries(etcd, INSTANCES)) == 2


@pytest.mark.parametrize("fate", ["with its data", "empty"])
def test_serving_goes_on_while_etcd_restarts(model, cluster, etcd, keep, fate):
    pids = [cluster.routers[0].of(each)["pids"] for each in cluster.instances]
    outages = [router.log.count("serving on") for router in cluster.routers]
    etcd.kill()
    wait_until(
        lambda: [r.log.count("serving on") - 1 for r in cluster.routers] == outages, "the outage"
    )
    assert_all_serve(cluster, model)

    if fate == "empty":
        shutil.rmtree(etcd.folder)
    etcd.start()
    wait_until(lambda: len(entries(etcd, b"/")) == 4, "every entry to be back")
    wait_until(
        lambda: all(r.log.count("in touch") == r.log.count("serving on") for r in cluster.routers),
        "the routers to have listed etcd again, so that only a watch can show a newcomer",
    )
    newcomer = keep(Instance(model, etcd.url))
    wait_for(cluster, newcomer)
    assert [cluster.routers[0].of(each)["pids"] for each in cluster.instances] == pids
    assert_all_serve(cluster, model)


def test_a_clean_exit_removes_an_entry_and_a_death_lets_it_expire(model, cluster, etcd, keep):
    leaving, dying = (keep(Instance(model, etcd.url)) for _ in range(2))
    router = keep(Router(model, "--join", etcd.url))
    router.wait_for(*cluster.instances, leaving, dying)
    assert is_listed(etcd, leaving)
    assert len(entries(etcd, ROUTERS)) == 3

    for program in (leaving, router):
        program.send_signal(signal.SIGTERM)
        assert program.wait() == 0
    assert not is_listed(etcd, leaving)
    assert len(entries(etcd, ROUTERS)) == 2

    dying.send_signal(signal.SIGKILL)
    dying.wait()
    assert is_listed(etcd, dying)
    wait_until(lambda: not is_listed(etcd, dying), "its lease to lapse")
    assert all(is_listed(etcd, each) for each in cluster.instances)


def test_an_entry_that_is_overwritten_or_loses_its_lease_is_put_back(etcd):
    before = entries(etcd, INSTANCES)
    first, second = before
    ask(etcd, "put", first, b"junk")
    ask(etcd, "revoke_lease", ask(etcd, "get", second).lease)
    wait_until(lambda: entries(etcd, INSTANCES) == before, "the entries to be back")


@contextlib.contextmanager
def planted(etcd, prefixes, values):
    # These keys sort first, so that they are read before the true ones.
    keys = [prefix + b"-" for prefix in prefixes]
    try:
        for key in keys:
            for number, value in enumerate(values):
                ask(etcd, "put", b"%s%d" % (key, number), value)
        yield
    finally:
        for key in keys:
            ask(etcd, "delete_prefix", key)


def test_an_entry_alone_admits_nobody_and_harms_nobody(model, cluster, etcd, keep):
    genuine = next(iter(entries(etcd, INSTANCES).values()))
    info = unseal(TOKEN, genuine, Announcement).instance

    def notice(token, **changes):
        return seal(
            token, Announcement(new_registration_id(), msgspec.structs.replace(info, **changes))
        )

    with socket.create_server(("127.0.0.1", 0)) as lure, reserved_port() as dead_port:
        other_terms = CompatibilityKey(model="another", dtype="bfloat16", block_size=8)
        old_answer = Answer(other_terms, {new_registration_id(): MemberStatus(has_joined=True)})
        values = [
            notice(TOKEN, id="earlier-run", incarnation=1),  # at a live instance's address
            notice(TOKEN, id="gone", incarnation=2, address=("127.0.0.1", dead_port)),
            notice("a guess", id="forged", incarnation=3, address=lure.getsockname()),
            genuine.replace(b"%d" % info.address.port, b"%d" % lure.getsockname()[1]),
            genuine,
            seal(TOKEN, old_answer),
            seal("a guess", old_answer),
            b"",
            b"\xff" * 100,
            b"[" * 200_000,
            *[b"x" * 1_400_000] * 4,  # together, more than gRPC takes by default
            *[b"{}"] * 30,  # more than a page
        ]
        apart = f"{etcd.url}/apart"
        prefixes = (INSTANCES, ROUTERS, b"/apart" + ROUTERS)
        with planted(etcd, prefixes, values):
            router = keep(Router(model, "--join", etcd.url))
            newcomer = keep(Instance(model, etcd.url))
            lonely = keep(Instance(model, apart, "--join-timeout", "3"))
            router.wait_for(*cluster.instances, newcomer)
            wait_for(cluster, newcomer)
            assert len(router.states()) == 3
            assert_serves(router, model)
            assert_all_serve(cluster, model)
            assert f"can't join {apart} after 3 s: no router" in refusal(lonely)
        assert not select.select([lure], [], [], 0)[0]


def test_a_mistyped_etcd_is_named_until_the_deadline(model, keep):
    with reserved_port() as port:
        url = f"etcd://127.0.0.1:{port}"
        router = keep(Router(model, "--join", url, "--join-timeout", "2"))
        for program in (router, keep(Instance(model, url, "--join-timeout", "2"))):
            assert f"can't join {url} after 2 s: Connection refused" in refusal(program)
            assert f"waiting for {url}: Connection refused" in program.log


def test_a_url_with_the_wrong_scheme_says_so(model, cluster, etcd, keep):
    as_http = etcd.url.replace("etcd:", "http:")
    as_etcd = cluster.routers[0].url.replace("http:", "etcd:")
    one, other = (keep(Instance(model, url, "--join-timeout", "1")) for url in (as_http, as_etcd))
    assert "that is no `splitserve router`" in refusal(one)
    assert "it does not answer as etcd does" in refusal(other)
