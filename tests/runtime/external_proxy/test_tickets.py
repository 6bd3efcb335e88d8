"""vLLM's contract, with the test as the proxy. Whatever the ticket, the tokens are right."""

import json
import os
import signal
import stat

import pytest
from msgspec.structs import replace

from splitserve.errors import ConfigError
from splitserve.runtime.external_proxy.transfer_params import KVTicket
from splitserve.runtime.rpc.token_file import shared_token
from testkit.checkpoints import random_prompt
from testkit.oracle import oracle
from testkit.server import wait_until
from tests.runtime.discovery.parts import completion
from tests.runtime.external_proxy.parts import KVRoleServer, running

FIELD = "splitserve_ticket"


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def pair(tiny_llama, state):
    """With no token set, and unequal layouts."""
    env = {"XDG_STATE_HOME": str(state), "SPLITSERVE_CLUSTER_TOKEN": ""}
    with running(
        KVRoleServer(tiny_llama, "--kv-role", "producer", "--worker-timeout", "2", env=env),
        KVRoleServer(tiny_llama, "--kv-role", "consumer", "--decode-pp", "2", env=env),
    ) as servers:
        yield servers


def test_the_consumer_computes_only_each_prompts_last_token(pair):
    producer, consumer = pair
    lengths = (1, 2, 15, 16, 17, 17, 32, 32, 33, 300)
    with consumer.counting(completed=len(lengths)):
        for length in lengths:
            prompt = random_prompt(length, "kept")
            consumer.consume(prompt, producer.produce(prompt))
    for server in pair:
        server.wait_until_idle()
    assert consumer.instance()["prompt_tokens_computed"] == len(lengths)
    assert consumer.status()["handoffs"]["transport"] == "shm"


def test_one_ticket_covers_a_batch_and_the_producers_token_is_not_used(pair):
    producer, consumer = pair
    batch = [random_prompt(40, seed) for seed in range(3)]
    fields = {"temperature": 5, "kv_transfer_params": {"do_remote_decode": True}}
    params = producer.complete(batch, 1, **fields)["kv_transfer_params"]
    with consumer.counting(completed=3):
        choices = consumer.complete(batch, 5, kv_transfer_params=params)["choices"]
    expected = [oracle(consumer.folder).greedy(prompt, 5) for prompt in batch]
    assert [choice["token_ids"] for choice in choices] == expected


def test_a_ticket_that_is_absent_forged_spent_or_for_another_prompt_costs_only_time(pair, state):
    producer, consumer = pair
    prompt, other = random_prompt(50, "mine"), random_prompt(50, "other")
    params = producer.produce(prompt)
    token = (state / "splitserve/cluster-token").read_text()
    ticket = KVTicket.verify(token, params[FIELD])
    forged = (ticket.sign("a guess"), params[FIELD][:-9], "", "\u00e9", 7, None, {})
    with consumer.counting(no_ticket=2, bad_ticket=len(forged), other_prompt=1):
        consumer.consume(prompt)
        consumer.consume(prompt, {"do_remote_prefill": True, "remote_block_ids": [1]})
        for text in forged:
            consumer.consume(prompt, {FIELD: text})
        consumer.consume(other, params)
    consumer.wait_for_log("set the same SPLITSERVE_CLUSTER_TOKEN")

    unlike = replace(ticket.producer.fingerprint, block_size=8)
    ticket = replace(ticket, producer=replace(ticket.producer, fingerprint=unlike))
    with consumer.counting(mismatch=1):
        consumer.consume(prompt, {FIELD: ticket.sign(token)})
    consumer.wait_for_log("block_size is 8, and that of this consumer is 16")

    params = producer.produce(other)
    with consumer.counting(completed=1, missing=1):
        consumer.consume(other, params)
        consumer.consume(other, params)
    # The first prompt expires. Its log line may trail the status, and the next test counts those.
    producer.wait_for_log("no consumer took")


def test_a_producer_keeps_only_what_a_consumer_will_fetch(pair):
    producer, consumer = pair
    producer.wait_until_idle()
    expired = producer.log.count("no consumer took")
    prompt, asked = random_prompt(50, "choices"), {"do_remote_decode": True}
    params = producer.complete(prompt, 1, n=3, kv_transfer_params=asked)["kv_transfer_params"]
    producer.complete(prompt[:30], 1, prompt_logprobs=0, kv_transfer_params=asked)
    with consumer.counting(completed=1):
        choices = consumer.complete(prompt, 5, n=3, kv_transfer_params=params)["choices"]
    right = oracle(consumer.folder).greedy(prompt, 5)
    assert [choice["token_ids"] for choice in choices] == [right] * 3
    producer.wait_until_idle()
    assert producer.log.count("no consumer took") == expired


def test_parameters_that_are_no_object_are_refused(pair):
    body = completion([1, 2], 1) | {"kv_transfer_params": json.dumps({})}
    assert pair[0].http.post("/v1/completions", json=body).status_code == 400


def test_kv_that_nobody_claims_expires(pair):
    producer, consumer = pair
    prompt = random_prompt(50, "unclaimed")
    params = producer.produce(prompt)
    wait_until(lambda: producer.instance()["kv_blocks_in_use"], "the KV to be kept")
    producer.wait_for_log("no consumer took")
    producer.wait_until_idle()
    with consumer.counting(missing=1):
        consumer.consume(prompt, params)


@pytest.mark.heavy
@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_producer_that_fails_with_the_kv_costs_only_time(pair, harm):
    producer, consumer = pair
    prompt = random_prompt(50, f"harmed {harm}")
    params = producer.produce(prompt)
    os.kill(producer.instance()["pids"][0], harm)
    with consumer.counting(unreachable=1):
        consumer.consume(prompt, params)
    with consumer.counting(completed=1):
        consumer.consume(prompt, producer.produce(prompt))
    for server in pair:
        server.wait_until_idle()


def test_the_shared_token_is_for_its_user_alone(tmp_path, monkeypatch):
    monkeypatch.delenv("SPLITSERVE_CLUSTER_TOKEN", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    token = shared_token()
    [path] = (tmp_path / "splitserve").iterdir()
    assert (shared_token(), len(token)) == (token, 64)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.chmod(0o644)
    with pytest.raises(ConfigError, match="open to others"):
        shared_token()
