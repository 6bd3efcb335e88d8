import asyncio
import itertools
import shutil
import ssl
import subprocess
import threading
import time

import pytest

from splitserve.bench.load.http import Endpoint
from splitserve.bench.load.run import LoadRun
from splitserve.bench.load.stream import CompletionStream
from splitserve.bench.load.target import find_target
from splitserve.bench.report import TOO_LONG
from splitserve.bench.workloads.requests import Workload, WorkloadRequest
from splitserve.bench.workloads.synthetic import synthetic
from splitserve.config.slo import SLOConfig
from splitserve.errors import ConfigError, PeerError
from tests.bench.load.other_server import DONE, OtherServer, data, event, prompt_length, tokens

PATIENT = SLOConfig(60, 60)


def workload(*outputs, gap_s=0.002):
    requests = (
        WorkloadRequest(index, index * gap_s, 105, each) for index, each in enumerate(outputs)
    )
    return Workload("test", tuple(requests), 1 / gap_s)


async def load(server, work, objectives=PATIENT, **settings):
    run = LoadRun(
        await find_target(Endpoint.parse(server.url), **settings), work, objectives, seed=1
    )
    await run.send_all()
    return run.report()


def usage(count):
    return data(choices=[], usage={"completion_tokens": count})


@pytest.mark.parametrize(
    ("events", "count", "times"),
    [
        ([event("a"), event("b"), event("c", "length"), usage(3)], 3, [0, 1, 2]),
        ([event(), event("é"), event("", "length"), usage(3)], 3, [0, 1, 2]),
        ([event(), event("é"), event("c"), event("", "length"), usage(3)], 3, [0, 1, 2]),
        ([event(), event("a"), event("b"), event("c"), event("", "stop"), usage(3)], 3, [1, 2, 3]),
        ([event(), b": ping\n\n", event("ab"), event("cdef", "length"), usage(6)], 6, [2, 3]),
        ([event("ab"), event("c", "length")], 3, [0, 1]),
        ([event("a"), event("b"), event("", "stop"), DONE], 2, [0, 1]),
    ],
)
def test_tokens_are_told_from_other_events_wherever_reads_end(events, count, times):
    stream = CompletionStream(max_tokens=3)
    for now, each in enumerate(events):
        for place in range(len(each)):
            stream.feed(each[place : place + 1], now)
    counted, when = stream.tokens()
    assert (counted, list(when)) == (count, times)


async def test_a_closed_loop_keeps_its_clients_busy_whatever_the_arrival_times():
    all_here, in_flight = threading.Barrier(3, timeout=30), []

    def answer(body):
        if body["max_tokens"] == 5:
            all_here.wait()
            in_flight.append(run.in_flight)
        return tokens(body)

    with OtherServer(answer) as server:
        target = await find_target(Endpoint.parse(server.url))
        run = LoadRun(target, workload(*[5] * 9, gap_s=3600), PATIENT, 1, max_concurrency=3)
        await run.send_all()
    report = run.report()
    assert (report.completed, report.rate, max(in_flight)) == (9, None, 3)
    # A request's wait for a client is no part of its latency.
    first_end_s = min(each.request.arrival_s + each.latency_s for each in run.results)
    assert sum(each.request.arrival_s < first_end_s for each in run.results) == 3


async def test_requests_leave_without_waiting_for_replies_and_ask_for_the_right_work():
    all_here = threading.Barrier(20, timeout=30)

    def answer(body):
        if body["max_tokens"] == 5:
            all_here.wait()
        return tokens(body)

    with OtherServer(answer) as server:
        report = await load(server, workload(*[5] * 20))
    assert (report.attainment, report.prompt_tokens, report.output_tokens) == (1, 2100, 100)
    assert report.phases is None
    assert len({tuple(body.pop("prompt")) for body in server.bodies}) == 21
    assert server.bodies[-1] == {
        "model": "theirs", "max_tokens": 5, "temperature": 0, "ignore_eos": True,
        "stream": True, "stream_options": {"include_usage": True},
    }  # fmt: skip


async def test_times_are_never_less_than_the_servers_delays():
    def answer(body):
        yield event()
        time.sleep(0.2)
        yield event("ab")
        time.sleep(0.3)
        yield from (event("cd", "length"), usage(4), DONE)

    with OtherServer(answer) as server:
        report = await load(server, workload(4), SLOConfig(0.1, 60))
    assert report.ttft.p50 >= 0.2
    assert report.latency.p50 >= 0.5
    assert report.tpot.p50 == pytest.approx(report.token_gap.max / 3, abs=1e-6)
    assert report.attainment == 0
    assert any("2.0 tokens a chunk" in each for each in report.warnings)


async def test_every_kind_of_failure_is_a_miss_with_its_cause():
    serial = itertools.count(100)

    def only_pings():
        while not server.closing.wait(0.05):
            yield b": ping\n\n"

    faults = {
        3: lambda: (429, f"busy\x1b with {next(serial)} waiting"),
        4: lambda: [event("a")],
        5: lambda: [event("a"), data(error={"message": "worker lost"}), DONE],
        6: only_pings,
        7: lambda: [b"data: <html>\n\n"],
        8: lambda: [event("a")] * 1000,
        9: lambda: [event("a", "abort"), DONE],
        10: lambda: [event("", "stop"), DONE],
    }
    with OtherServer(lambda b: faults.get(b["max_tokens"], lambda: tokens(b))()) as server:
        work = workload(1, 3, *faults, 999).limited(200, "miss")
        report = await load(server, work, timeout_s=4)
    busy, *others = report.failures.items()
    assert (busy[0][:22], busy[1]) == ("HTTP 429: busy? with 1", 2)
    assert dict(others) == {
        "the stream ended before its last token": 1,
        "in the stream: worker lost": 1,
        "no token for 4 s (--timeout)": 1,
        "an event is not the JSON of a completion": 1,
        "the stream ran far past max_tokens": 1,
        "the server ended it with finish_reason abort": 1,
        "the reply held no streamed token": 1,
        TOO_LONG: 1,
    }
    assert report.attainment == 1 / 11
    assert all(body["max_tokens"] != 999 for body in server.bodies)


@pytest.mark.parametrize(
    ("accepts", "prompt_tokens"),
    [
        (lambda body: isinstance(body["prompt"], list) and max(body["prompt"]) < 256, 105),
        (lambda body: isinstance(body["prompt"], str), 104),
        (lambda body: "messages" in body, 105),
    ],
    ids=["small-vocabulary", "text", "chat"],
)
async def test_a_choosy_server_gets_prompts_of_the_right_length(accepts, prompt_tokens):
    def answer(body):
        if "ignore_eos" in body:
            return 400, "Unrecognized request argument supplied: ignore_eos"
        return tokens(body, 3) if accepts(body) else (400, "bad prompt")

    with OtherServer(answer) as server:
        report = await load(server, workload(8))
    assert (report.prompt_tokens, report.output_tokens) == (prompt_tokens, 3)
    assert any("1 of 1 replies had another output length" in each for each in report.warnings)


@pytest.mark.parametrize("limit", [48, 128, 512])
async def test_texts_are_sized_by_the_servers_count_under_a_short_length_limit(limit):
    def answer(body):
        return (400, "too long") if prompt_length(body) + 2 > limit else tokens(body)

    work = Workload("test", (WorkloadRequest(0, 0.0, limit - 3, 2),), None)
    with OtherServer(answer, max_model_len=limit) as server:
        report = await load(server, work, prompt_format="chat")
    assert (report.failures, report.prompt_tokens) == ({}, limit - 3)


async def test_a_passing_fault_does_not_change_the_form_but_a_lasting_one_is_an_error():
    calls = itertools.count()
    with OtherServer(lambda body: tokens(body) if next(calls) else (503, "later")) as server:
        assert (await find_target(Endpoint.parse(server.url))).token_ids.stop > 1000
        server.answer = lambda body: (500, "broken")
        with pytest.raises(PeerError, match="a trial request failed: HTTP 500: broken"):
            await find_target(Endpoint.parse(server.url))


async def test_a_stalled_client_owns_up_and_does_not_hide_the_delay():
    with OtherServer() as server:
        target = await find_target(Endpoint.parse(server.url))
        run = LoadRun(target, workload(*[2] * 10), SLOConfig(1, 1), seed=1)
        asyncio.get_running_loop().call_later(0.1, time.sleep, 0.7)
        await run.send_all()
    report = run.report()
    assert report.ttft.p50 > 0.4
    assert "the client was a bottleneck" in report.warnings[0]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
async def test_https_checks_the_certificate(tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext"
    words = [*make.split(), "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(words, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with OtherServer(tls=tls) as server:
        with pytest.raises(PeerError, match="SSL_CERT_FILE"):
            await load(server, workload(4))
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert (await load(server, workload(4))).output_tokens == 4


def test_urls_as_people_type_them():
    for url in ("localhost:80/api", "http://localhost:80/api/v1/", " HTTP://localhost:80/api/ "):
        assert Endpoint.parse(url).request("/v1/models").startswith(b"GET /api/v1/models HTTP/1.1")
    for url in ("", "ftp://localhost", "http://localhost:port", "http://me:secret@localhost"):
        with pytest.raises(ConfigError, match="--url"):
            Endpoint.parse(url)
    with pytest.raises(ConfigError, match="API key"):
        Endpoint.parse("localhost", "a\r\nb")


@pytest.mark.parametrize("prompt_format", ["ids", "text", "chat"])
async def test_an_agents_turn_resends_the_last_one_with_the_servers_own_answer(prompt_format):
    serials, turns = itertools.count(50_000), []

    def answer(body):
        said = [next(serials) for _ in range(body["max_tokens"])]
        for number in said:
            time.sleep(0.0005)  # so that a turn is due while the one before it runs
            yield data(choices=[{"text": f"<{number}>", "token_ids": [number]}])
        if prompt_format == "ids":
            turns.append((body["prompt"], said))
        else:
            texts = [each["content"] for each in body.get("messages", ())] or [body["prompt"]]
            turns.append((" ".join(texts), " " + "".join(f"<{number}>" for number in said)))
        counts = {"prompt_tokens": prompt_length(body), "completion_tokens": len(said)}
        yield data(choices=[], usage=counts | {"prompt_tokens_details": {"cached_tokens": 7}})
        yield DONE

    work = synthetic("agent", 8, working_set_tokens=1).at_rate(1000)
    with OtherServer(answer) as server:
        report = await load(server, work, prompt_format=prompt_format, needs_answers=True)
    assert (report.completed, report.cached_tokens) == (8, 56)
    assert server.bodies[-1]["return_token_ids"]
    # The first of these brings the session's history, and is not scored.
    for (prompt, said), (later, _) in itertools.pairwise(turns[-9:]):
        assert later[: len(prompt) + len(said)] == prompt + said
