import json
import sys
import time

import httpx
import pytest

from splitserve.frontend.lifetime import lifetime_events
from splitserve.protocol.request import Timeline
from testkit.oracle import oracle
from testkit.server import Program, is_idle, wait_until

COMMAND = (sys.executable, "-m", "distserve.api_server.distserve_api_server")
EVENTS = [
    "issued",
    "context_begin",
    "context_end",
    "migration_begin",
    "migration_end",
    "decoding_begin",
    "decoding_end",
]
PROMPT = "The harbour town"
# Every field that DistServe's own clients send.
BODY = {
    "prompt": PROMPT,
    "n": 1,
    "best_of": 1,
    "use_beam_search": False,
    "temperature": 0.0,
    "top_p": 1.0,
    "max_tokens": 12,
    "ignore_eos": True,
    "stream": False,
}


@pytest.fixture(scope="module")
def http(tiny_llama):
    flags = "--port 0 --dtype fp32 --context-pipeline-parallel-size 2 --max-num-blocks-per-req 100"
    flags += " --allowed-hosts llm.test --allowed-origins http://app.test"
    with Program(*COMMAND, "--model", tiny_llama, *flags.split()) as server:
        url = server.wait_for_log(r"ready in .* at (http://\S+)")[1]
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
            yield http
    assert server.process.returncode == 0
    assert "Traceback" not in server.log


def continuation(model, length):
    truth = oracle(model)
    token_ids = truth.greedy(truth.tokenizer.encode(PROMPT), length)
    return truth.tokenizer.decode(token_ids, skip_special_tokens=True)


def test_only_the_allowed_origins_and_host_names_are_served(http):
    allowed = {"Host": "llm.test", "Origin": "http://app.test"}
    others = ({}, {"Host": "other.test"}, {"Origin": "http://other.test"})
    replies = [http.post("/generate", json=BODY, headers=allowed | each) for each in others]
    assert [reply.status_code for reply in replies] == [200, 403, 403]


def test_the_flags_shape_the_deployment(http):
    status = http.get("/status").json()
    assert [len(instance["pids"]) for instance in status["instances"]] == [2, 1]
    assert status["max_model_len"] == 1600


@pytest.mark.parametrize("length", [1, 12])
def test_a_reply_has_the_text_and_its_times_on_the_clients_clock(http, tiny_llama, length):
    began = time.perf_counter()
    reply = http.post("/generate", json=BODY | {"max_tokens": length}).json()
    ended = time.perf_counter()
    assert reply["text"] == PROMPT + continuation(tiny_llama, length)
    assert len(reply["timestamps"]) == length
    assert [event["event_type"] for event in reply["lifetime_events"]] == EVENTS
    event_times = [event["timestamp"] for event in reply["lifetime_events"]]
    for times in (reply["timestamps"], event_times):
        assert [began, *times, ended] == sorted([began, *times, ended])
    assert (event_times[-1] > event_times[-2]) == (length > 1)


def test_a_prompt_may_be_token_ids(http, tiny_llama):
    body = BODY | {"prompt": oracle(tiny_llama).tokenizer.encode(PROMPT)}
    assert http.post("/generate", json=body).json()["text"] == PROMPT + continuation(tiny_llama, 12)


def test_each_streamed_chunk_is_the_output_so_far(http):
    body = BODY | {"max_tokens": 500}
    with http.stream("POST", "/generate", json=body | {"stream": True}) as reply:
        texts = [json.loads(chunk)["text"] for chunk in reply.iter_raw()]
    assert len(texts) > 1
    assert PROMPT + texts[-1] == http.post("/generate", json=body).json()["text"]
    assert all(map(str.startswith, texts[1:], texts))


def test_a_client_that_leaves_frees_its_request(http):
    def generated_once_idle():
        wait_until(lambda: is_idle(http.get("/status").json()), "the server to hold nothing")
        return http.get("/status").json()["instances"][-1]["tokens_generated"]

    before = generated_once_idle()
    body = BODY | {"stream": True, "max_tokens": 1500, "temperature": 2.0}  # it never repeats
    with http.stream("POST", "/generate", json=body) as reply:
        next(reply.iter_raw())
    assert generated_once_idle() - before < 1400


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("use_beam_search", True),
        ("n", 2),
        ("best_of", 2),
        ("logprobs", 1),
        ("prompt", None),
        ("max_tokens", 1600),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(http, name, value, stream):
    reply = http.post("/generate", json=BODY | {"stream": stream, name: value})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, name)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--decoding-sched-policy srpt", "policy = 'srpt' is not supported"),
        ("--context-pipeline-parallel-size 7", "needs 7 layers, and the model has 6"),
    ],
)
def test_a_bad_flag_ends_the_server_with_its_cause(tiny_llama, flags, cause):
    with Program(*COMMAND, "--model", tiny_llama, "--port", "0", *flags.split()) as server:
        assert server.wait() != 0
    assert cause in server.log.splitlines()[-1]
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("timeline", "times"),
    [
        (Timeline(1, 2, 3, 4, 5, 6), [1, 2, 3, 4, 5, 5, 6]),
        (Timeline(1, 2, 3, None, None, 6), [1, 2, 3, 3, 3, 3, 6]),  # no hand-off
        (Timeline(1, 2, 4, 3, 5, 6), [1, 2, 4, 4, 5, 5, 6]),  # it overlapped the prefill
        (Timeline(1, 2, 3, 4, None, 6), [1, 2, 3, 3, 3, 3, 6]),  # it was given up
        (Timeline(1, None, 3, None, None, 3), [1, 1, 3, 3, 3, 3, 3]),
    ],
)
def test_a_phase_that_was_skipped_or_overlapped_has_zero_length(timeline, times):
    assert list(lifetime_events(timeline).items()) == list(zip(EVENTS, times, strict=True))
