"""What other clients and the operator see of a greedy client, or of a model that gives NaN."""

import contextlib

import pytest
from safetensors.numpy import load_file, save_file

from testkit.checkpoints import make_llama
from testkit.oracle import oracle
from testkit.server import Server, wait_until

PROMPT = [5, 6, 7]


def complete(server, prompt, max_tokens=1):
    fields = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    return server.http.post("/v1/completions", json=fields | {"return_token_ids": True})


def test_a_request_that_fills_every_slot_makes_room_for_another(tiny_llama):
    greedy = {"prompt": [[n] for n in range(4)], "n": 128, "max_tokens": 2000, "ignore_eos": True}
    with Server(tiny_llama) as server, contextlib.ExitStack() as stack:
        reply = server.http.stream("POST", "/v1/completions", json=greedy | {"stream": True})
        stack.enter_context(reply)

        def loads():
            return server.http.get("/status").json()["instances"]

        wait_until(lambda: [each["running"] for each in loads()] == [256, 256], "every slot")
        [choice] = complete(server, PROMPT, 4).json()["choices"]
        assert choice["token_ids"] == oracle(tiny_llama).greedy(PROMPT, 4)
        wait_until(lambda: any(each["preemptions"] for each in loads()), "a preemption")
        assert server.http.get("/status").json()["requests_in_flight"] == 512


@pytest.mark.heavy
def test_missed_objectives_are_logged_with_advice_that_would_help(tiny_llama):
    with Server(tiny_llama, "--ttft-slo", "0") as server:
        assert complete(server, PROMPT).status_code == 200
        line = server.wait_for_log(r"objectives are being missed.*")[0]
        assert "1 missed --ttft-slo 0" in line
        sentence = server.http.get("/status").json()["bottleneck"]["sentence"]
        assert "--instances" not in sentence  # they would only divide the same cores


def with_nan(folder, name, rows):
    make_llama(folder, tie_word_embeddings=False)
    tensors = load_file(folder / "model.safetensors")
    tensors[name][rows] = float("nan")
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_a_model_that_always_gives_nan_is_unhealthy_and_says_why(tmp_path):
    with Server(with_nan(tmp_path, "model.norm.weight", 0)) as server:
        failure = complete(server, PROMPT)
        assert failure.status_code == 503
        assert "the checkpoint probably holds NaN" in failure.text
        assert "--dtype" not in failure.text
        assert server.http.get("/health").status_code == 503
        server.wait_for_log("no prompt gives a token")
        assert "the checkpoint probably holds NaN" in server.http.get("/health").text
        assert server.http.get("/status").json()["bottleneck"]["cause"] == "model"


def test_a_client_whose_prompts_give_nan_cannot_make_the_server_unhealthy(tmp_path):
    with Server(with_nan(tmp_path, "model.embed_tokens.weight", 9)) as server:
        assert [complete(server, [1, 9]).status_code for _ in range(5)] == [503] * 5
        wait_until(
            lambda: server.http.get("/health").status_code == 200, "the router's own prompts"
        )
        assert complete(server, [1, 9]).status_code == 503
        assert server.http.get("/health").status_code == 200
