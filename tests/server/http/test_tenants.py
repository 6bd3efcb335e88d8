"""Several API keys on one server."""

from pathlib import Path

import pytest

from testkit.checkpoints import random_prompt
from testkit.server import Server

KEYS = ALICE, BOB = "alices-sesame", "bobs, barley"


@pytest.fixture(scope="module")
def server(chat_model):
    flags = ("--mode", "split", "--log-requests")
    with Server(chat_model, *flags, env={"VLLM_API_KEY": "\n".join(KEYS)}) as server:
        yield server
    assert "Traceback" not in server.log


def call(server, key, path, **body):
    headers = {"Authorization": f"Bearer {key}"}
    reply = server.http.request("POST" if body else "GET", path, json=body or None, headers=headers)
    return reply.raise_for_status()


def cached(server, key, path="/v1/completions", **body):
    usage = call(server, key, path, max_tokens=2, **body).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_vllms_variable_closes_the_server(server):
    for headers in ({}, {"Authorization": "Bearer"}, {"Authorization": "Bearer barley"}):
        reply = server.http.post("/v1/completions", json={"prompt": "a"}, headers=headers)
        assert reply.status_code == 401


@pytest.mark.parametrize("salt", [None, "shared"])
def test_keys_share_no_prefix_whatever_salt_they_send(server, salt):
    prompt = random_prompt(70, f"tenants {salt}")
    assert [cached(server, ALICE, prompt=prompt, cache_salt=salt) for _ in range(2)] == [0, 64]
    for guess in (None, "shared", ALICE):
        assert [cached(server, BOB, prompt=prompt, cache_salt=guess) for _ in range(2)] == [0, 64]


def test_chats_and_distserves_route_belong_to_their_key_too(server):
    chat = {"path": "/v1/chat/completions", "messages": [{"role": "user", "content": "tide " * 40}]}
    assert [cached(server, key, **chat) > 0 for key in (ALICE, BOB, ALICE)] == [False, False, True]
    prompt = random_prompt(70, "tenants generate")
    call(server, ALICE, "/generate", prompt=prompt, max_tokens=2)
    assert [cached(server, key, prompt=prompt) for key in (BOB, ALICE)] == [0, 64]


def test_monitoring_shows_no_text_of_another_key(server):
    body = {"prompt": "confidential", "guided_choice": ["classified"], "cache_salt": "private"}
    call(server, ALICE, "/v1/completions", **body, request_id="order-of-alice")
    assert (
        call(server, ALICE, "/dashboard.json").json()["ended"][0]["request_id"] == "order-of-alice"
    )
    assert call(server, BOB, "/dashboard.json").json()["ended"][0]["request_id"] == "(another key)"
    for path in ("/dashboard.json", "/status", "/metrics", "/openapi.json"):
        shown = call(server, BOB, path).text
        secrets = ("confidential", "classified", "private", "order-of-alice", '"tenant"', *KEYS)
        assert [secret for secret in secrets if secret in shown] == [], path


def test_no_key_reaches_the_log_or_a_worker(server):
    call(server, BOB, "/v1/completions", prompt="a", request_id="logged")
    server.wait_for_log("request logged")
    workers = [Path(f"/proc/{process.pid}") for process in server.descendants()]
    assert len(workers) >= 2
    seen = [(worker / name).read_bytes() for worker in workers for name in ("cmdline", "environ")]
    for key in KEYS:
        assert not any(key.encode() in each for each in (*seen, server.log.encode()))
