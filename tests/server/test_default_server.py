"""A loopback server with no key, started as vLLM's users start one."""

import json
import shutil
import subprocess

import pytest

from testkit.server import Server
from tests.server.openai.test_refusals import refusal

BODY = {"prompt": "a", "max_tokens": 2, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny_llama):
    flags = ("--served-model-name", "a", "b", "--allowed-hosts", "LLM.test:8443")
    with Server(f"--model={tiny_llama}", *flags) as server:
        yield server
    assert "Traceback" not in server.log


def test_the_model_is_served_under_each_name(server, tiny_llama):
    assert server.status()["model"] == str(tiny_llama)
    assert [model.id for model in server.client.models.list()] == ["a", "b"]
    for name in "ab":
        assert server.client.models.retrieve(name).id == name
        assert server.client.completions.create(model=name, prompt="a", max_tokens=1).model == "a"
    other = server.http.post("/v1/completions", json=BODY | {"model": "c"})
    assert "'a' or 'b'" in refusal(other, 404)["message"]


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"Origin": "https://other.example"}, "--allowed-origins"),
        ({"Origin": "null"}, "--allowed-origins"),
        ({"Host": "other.example"}, "--allowed-hosts"),
    ],
)
def test_a_foreign_origin_or_host_is_a_403_that_names_the_flag(server, headers, flag):
    for path in ("/v1/completions", "/v1/chat/completions", "/generate", "/cluster/join"):
        assert flag in refusal(server.http.post(path, json=BODY, headers=headers), 403)["message"]
    for path in ("/", "/dashboard.json", "/status", "/metrics", "/health", "/absent"):
        refusal(server.http.get(path, headers=headers), 403)
    asks = headers | {"Access-Control-Request-Method": "POST"}
    refusal(server.http.options("/v1/completions", headers=asks), 403)


def test_its_own_page_is_served_directly_and_behind_a_tls_proxy(server):
    for headers in ({"Origin": server.url}, {"Origin": "https://llm.test", "Host": "llm.test"}):
        assert server.http.post("/v1/completions", json=BODY, headers=headers).status_code == 200


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_is_answered_over_http_1_when_it_offers_http_2(server):
    command = ["curl", "-sS", "--noproxy", "*", "--http2", "-w", "\n%{http_code} %{http_version}"]
    command += ["-d", json.dumps(BODY), f"{server.url}/v1/completions"]
    reply, outcome = subprocess.check_output(command, text=True, timeout=60).splitlines()
    assert outcome == "200 1.1"
    assert json.loads(reply)["usage"]["completion_tokens"] == 2
