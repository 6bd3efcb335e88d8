import contextlib
import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from testkit.checkpoints import SMOLLM
from testkit.oracle import oracle
from testkit.server import Server, wait_until

LONG = {"prompt": [5, 10], "max_tokens": 2000, "ignore_eos": True}


def send_raw(server, body, *, missing_bytes=0):
    """A request on a socket of its own, which nobody reads."""
    host, port = server.url.removeprefix("http://").split(":")
    connection = socket.create_connection((host, int(port)), timeout=30)
    content = json.dumps(body).encode()
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: {host}\r\nAuthorization: Bearer {server.api_key}"
        f"\r\nContent-Length: {len(content) + missing_bytes}\r\n\r\n"
    )
    connection.sendall(head.encode() + content)
    return connection


def wait_for_in_flight(server, count):
    wait_until(lambda: server.status()["requests_in_flight"] == count, f"{count} in flight")


@contextlib.contextmanager
def paused(server, role):
    """Holds requests where they are, for well under the time that counts as frozen."""
    [[pid]] = [each["pids"] for each in server.status()["instances"] if each["role"] == role]
    os.kill(pid, signal.SIGSTOP)
    try:
        yield pid
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def test_models_and_status_describe_the_deployment(server):
    [model] = server.client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", 2048)
    assert server.client.models.retrieve("tiny") == model

    server.wait_for_counters()
    before = server.status()["handoffs"]["completed"]
    server.http.post("/v1/completions", json=LONG | {"max_tokens": 4}).raise_for_status()
    wait_until(lambda: server.status()["handoffs"]["completed"] == before + 1, "the hand-off")
    instances = server.status()["instances"]
    assert [(each["role"], each["state"]) for each in instances] == [
        ("prefill", "ready"),
        ("decode", "ready"),
    ]
    assert {pid for each in instances for pid in each["pids"]} <= {
        process.pid for process in server.descendants()
    }


def test_every_listener_is_on_loopback(server):
    processes = [psutil.Process(server.process.pid), *server.descendants()]
    listening = [
        each.laddr.ip
        for process in processes
        for each in process.net_connections()
        if each.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)
    ]
    assert len(listening) >= 4
    assert set(listening) == {"127.0.0.1"}


def test_the_front_end_does_not_load_torch(server):
    libraries = [area.path for area in psutil.Process(server.process.pid).memory_maps()]
    assert any("tokenizers" in path for path in libraries)
    assert not any("libtorch" in path for path in libraries)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_clients_that_leave_while_they_wait_free_their_requests(server, tiny_llama, role):
    server.wait_until_idle()
    with paused(server, role):
        connections = [send_raw(server, LONG | {"stream": bool(n % 2)}) for n in range(50)]
        wait_for_in_flight(server, 50)
        for connection in connections:
            connection.close()
        wait_for_in_flight(server, 0)
    server.wait_until_idle()
    body = LONG | {"max_tokens": 8, "temperature": 0, "return_token_ids": True}
    [choice] = server.http.post("/v1/completions", json=body).json()["choices"]
    assert choice["token_ids"] == oracle(tiny_llama).greedy([5, 10], 8)


def test_a_client_that_leaves_mid_stream_or_mid_body_frees_all_its_prompts(server):
    def generated():
        server.wait_for_counters()
        return sum(each["tokens_generated"] for each in server.status()["instances"])

    before = generated()
    send_raw(server, LONG, missing_bytes=10).close()
    body = LONG | {"prompt": ["a"] * 8, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as reply:
        for _ in zip(range(100), reply.iter_lines(), strict=False):
            pass
    assert generated() - before < 8000


def test_a_full_queue_is_a_429_and_a_killed_worker_is_an_error_that_names_it(tiny_llama):
    flags = ("--mode", "split", "--no-restart", "--max-waiting-requests", "2")
    with Server(tiny_llama, *flags) as server:

        def ask(**more):
            fields = {"prompt": [5], "max_tokens": 2000, "extra_body": {"ignore_eos": True}}
            return server.client.completions.create(model=server.model, **fields | more)

        with paused(server, "prefill"), send_raw(server, LONG), send_raw(server, LONG):
            wait_for_in_flight(server, 2)
            with pytest.raises(openai.RateLimitError) as refusal:
                ask(stream=True)
        assert refusal.value.response.headers["retry-after"] == "1"
        server.wait_until_idle()

        with (
            ThreadPoolExecutor(1) as pool,
            paused(server, "decode") as decode,
            paused(server, "prefill") as prefill,
        ):
            stream, whole = ask(stream=True), pool.submit(ask)
            wait_for_in_flight(server, 2)
            os.kill(prefill, signal.SIGKILL)
            server.wait_for_log("prefill-0 rank 0 .* was killed")
            assert server.http.get("/health").status_code == 200
            os.kill(decode, signal.SIGKILL)
            with pytest.raises(openai.APIError, match="decode-0"):
                list(stream)
            assert whole.exception().status_code == 503
            assert "decode-0" in whole.exception().message

        health = server.http.get("/health")
        assert (health.status_code, server.http.get("/live").status_code) == (503, 200)
        assert "decode-0" in health.json()["error"]["message"]
        with pytest.raises(openai.InternalServerError, match="decode-0"):
            ask(stream=True)
    assert "Traceback" not in server.log


def test_a_real_model_answers_a_chat_from_the_cache_when_offline():
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = oracle(SMOLLM).tokenizer.apply_chat_template(chat, add_generation_prompt=True)
    with Server(SMOLLM, env={"HF_HUB_OFFLINE": "1"}) as server:
        reply = server.client.chat.completions.create(model=SMOLLM, messages=chat, temperature=0)
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == (
        "The capital of France is Paris.",
        "stop",
    )
    assert reply.usage.prompt_tokens == len(prompt["input_ids"])
