"""One router, and instances that join it over HTTP."""

import os
import signal
from types import SimpleNamespace

import pytest

from splitserve.protocol.membership import JOIN_PATH, MAX_NOTICE_BYTES
from testkit.checkpoints import random_prompt
from testkit.server import wait_until
from tests.runtime.discovery.parts import (
    Instance,
    Router,
    assert_serves,
    begin_streams,
    completion,
    reserved_port,
    slowed,
)
from tests.runtime.discovery.refusals import assert_misfits_are_refused

PREFILL_LIMIT, DECODE_LIMIT = 1200, 1000


@pytest.fixture(scope="module")
def cluster(model, keep_for_module):
    """The prefill instance starts before the router, and each test leaves just those two."""
    with reserved_port() as port:
        url = f"http://127.0.0.1:{port}"
        flags = ("--role", "prefill", "--prefill-pp", "2")
        prefill = keep_for_module(Instance(model, url, *flags, "--max-model-len", PREFILL_LIMIT))
        prefill.wait_for_log(f"waiting for {url}: Connection refused")
        router = keep_for_module(Router(model, port=port))
        yield SimpleNamespace(url=url, port=port, router=router, prefill=prefill)


@pytest.fixture
def router(cluster):
    cluster.router.wait_for(cluster.prefill)
    return cluster.router


@pytest.fixture
def add_decode(model, cluster, router, keep):
    def add(*flags):
        decode = keep(Instance(model, cluster.url, "--role", "decode", *flags))
        router.wait_for(cluster.prefill, decode)
        return decode

    return add


def length_limit(router):
    return router.http.get("/v1/models").json()["data"][0]["max_model_len"]


def test_a_dense_models_data_parallel_groups_join_as_instances(model, cluster, router, keep):
    both = keep(Instance(model, cluster.url, "--role", "decode", "--data-parallel-size", "2"))
    names = both.wait_for_log(r"starting (\S+), (\S+) for").groups()
    router.wait_for(cluster.prefill, *(SimpleNamespace(id=name) for name in names))
    assert_serves(router, model)
    router.wait_until_idle()


def test_unlike_instances_hand_off_within_the_smaller_limit(model, cluster, router, add_decode):
    assert length_limit(router) == PREFILL_LIMIT
    decode = add_decode("--decode-tp", "3", "--max-model-len", DECODE_LIMIT)
    decode.wait_for_log(f"has joined {cluster.url}")
    assert [(router.of(i)["tp"], router.of(i)["pp"]) for i in (cluster.prefill, decode)] == [
        (1, 2),
        (3, 1),
    ]
    before = router.status()["handoffs"]["completed"]
    assert_serves(router, model)
    wait_until(lambda: router.status()["handoffs"]["completed"] == before + 1, "the hand-off")

    assert length_limit(router) == DECODE_LIMIT
    too_long = completion(random_prompt(DECODE_LIMIT, 0), 1)
    reply = router.http.post("/v1/completions", json=too_long)
    assert reply.status_code == 400
    assert str(DECODE_LIMIT) in reply.json()["error"]["message"]
    router.wait_until_idle()

    decode.press_ctrl_c()
    assert decode.wait() == 0
    router.wait_for(cluster.prefill)
    assert decode.id not in router.states()
    assert length_limit(router) == PREFILL_LIMIT
    assert router.http.post("/v1/completions", json=too_long).status_code == 200


def test_an_instance_that_differs_exits_and_names_how(model, tiny_gpt2, cluster, router):
    before = set(router.states())
    assert_misfits_are_refused(model, tiny_gpt2, cluster.url)
    assert set(router.states()) <= before


def test_junk_at_the_join_route_is_refused(model, router):
    for body, status in (
        (b"", 403),
        (b"0" * 64 + b"\n{}", 403),
        (bytes(MAX_NOTICE_BYTES + 1), 413),
    ):
        assert router.http.post(JOIN_PATH, content=body).status_code == status
    assert_serves(router, model)


def test_sigterm_lets_streams_finish_and_takes_no_new_ones(model, router, add_decode):
    decode = add_decode("--drain-timeout", "100")
    failovers = router.status()["failovers"]
    with slowed(router.of(decode)["pids"]):
        streams = begin_streams(router, 2, 700)
        decode.send_signal(signal.SIGTERM)
        wait_until(lambda: router.of(decode)["state"] == "draining", "the drain")
        handoffs = router.status()["handoffs"]["completed"]
        assert_serves(router, model)
        assert router.of(decode)["running"] == 2
    for stream in streams:
        stream.check(model)
    assert decode.wait() == 0
    wait_until(lambda: decode.id not in router.states(), "the router to forget it")
    status = router.status()
    assert (status["failovers"], status["handoffs"]["completed"]) == (failovers, handoffs)


@pytest.mark.heavy
def test_a_drain_migrates_streams_to_another_decode_instance(
    model, cluster, router, add_decode, keep
):
    decode, before = add_decode("--drain-timeout", "100"), router.status()
    other = keep(Instance(model, cluster.url, "--role", "decode", "--decode-pp", "2"))
    router.wait_for(cluster.prefill, decode, other)
    with slowed(router.of(decode)["pids"]):
        streams = begin_streams(router, 2, 1100)  # one on each
        decode.send_signal(signal.SIGTERM)
        assert decode.wait() == 0
    for stream in streams:
        stream.check(model)
    router.wait_until_idle()
    status = router.status()
    assert status["migrations"]["reasons"]["drain"] == 1
    assert status["failovers"] == before["failovers"]
    assert router.of(other)["prompt_tokens_computed"] == 0


def test_streams_that_outlast_a_drain_move(model, router, add_decode):
    decode = add_decode("--drain-timeout", "0")
    failovers = router.status()["failovers"]
    with slowed(router.of(decode)["pids"]):
        streams = begin_streams(router, 2, 900)
        decode.send_signal(signal.SIGTERM)
        assert decode.wait() == 0
    for stream in streams:
        stream.check(model)
    assert router.status()["failovers"] == failovers + 2
    assert decode.id not in router.states()
    router.wait_until_idle()


def test_a_killed_rank_is_replaced_and_a_killed_instance_leaves_none(
    model, cluster, router, add_decode
):
    decode = add_decode()
    too_long = completion(random_prompt(PREFILL_LIMIT, 0), 1)  # for the prefill instance alone
    assert router.http.post("/v1/completions", json=too_long).status_code == 400
    [rank] = router.of(decode)["pids"]
    os.kill(rank, signal.SIGKILL)
    wait_until(lambda: router.of(decode)["pids"] != [rank], "its replacement")
    router.wait_for(cluster.prefill, decode)

    failovers = router.status()["failovers"]
    ranks = router.of(decode)["pids"]
    assert ranks == [process.pid for process in decode.descendants()]
    with slowed(ranks):
        [stream] = begin_streams(router, 1, 500)
        decode.send_signal(signal.SIGKILL)
        assert decode.wait() == -signal.SIGKILL
    assert not decode.descendants()
    stream.check(model)
    assert router.status()["failovers"] == failovers + 1
    assert router.of(decode)["state"] == "failed"


def test_instances_return_to_a_router_that_restarts(model, cluster, router, keep_for_module):
    pids = router.of(cluster.prefill)["pids"]
    begin_streams(router, 1, 1100)
    router.send_signal(signal.SIGKILL)
    router.wait()
    cluster.prefill.wait_for_log("out of touch with")
    cluster.router = router = keep_for_module(Router(model, port=cluster.port))
    router.wait_for(cluster.prefill)
    assert router.of(cluster.prefill)["pids"] == pids
    assert_serves(router, model)
    router.wait_until_idle()


def test_health_follows_the_last_instance(model, cluster, router, keep_for_module):
    assert router.http.get("/health").status_code == 200
    cluster.prefill.send_signal(signal.SIGTERM)
    assert cluster.prefill.wait() == 0
    router.wait_for()
    for reply in (
        router.http.get("/health"),
        router.http.post("/v1/completions", json=completion([1], 1)),
    ):
        assert reply.status_code == 503
        assert "no instance is ready" in reply.text
    assert router.http.get("/live").status_code == 200

    cluster.prefill = keep_for_module(Instance(model, cluster.url, "--role", "prefill"))
    router.wait_for(cluster.prefill)
    assert router.http.get("/health").status_code == 200
    assert_serves(router, model)
