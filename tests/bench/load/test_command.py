import json
import os
import signal
import socket
import subprocess

import pytest

from testkit.server import COMMAND, Server, wait_until
from tests.bench.load.other_server import OtherServer, event, tokens


def start(url, *flags, **variables):
    words = [*COMMAND, "bench", "serve", "--url", url, "--json", *map(str, flags)]
    return subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=os.environ | variables
    )


def finish(process, status=0):
    """The JSON, if any, and the log."""
    try:
        output, log = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == status, log
    assert "Traceback" not in log
    return json.loads(output or "null"), log


def test_against_splitserve(tiny_llama, tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("time,prompt,output\n0,300,20\n1,40,1\n2,2040,9\n3,100,30\n")
    flags = ("--trace", trace, "--rate", 50, "--ttft-slo", 60, "--tpot-slo", 60)
    with Server(tiny_llama, "--mode", "split", "--dtype", "float32", api_key="sesame") as server:
        assert "give its key with --api-key" in finish(start(server.url, *flags), 1)[1]
        finish(start(server.url, *flags, VLLM_API_KEY="sesame"))
        report, log = finish(start(server.url, *flags, "--api-key", "sesame"))

        chat = {"prompt": "Hello", "max_tokens": 4, "ignore_eos": True}
        for asked in (True, False):
            reply = server.http.post("/v1/completions", json=chat | {"return_phases": asked})
            assert ("phase_seconds" in reply.json()["usage"]) == asked

    assert "1 of 4 requests are over the length limit of 2,048 tokens" in log
    totals = ("requests", "prompt_tokens", "output_tokens", "attainment", "prompt_format")
    assert [report[name] for name in totals] == [4, 440, 51, 0.75, "ids"]
    phases = {name: spread["mean"] for name, spread in report["phases"].items()}
    assert list(phases) == ["queueing", "prefill", "transfer", "decode"]
    assert min(phases["prefill"], phases["decode"]) > 0
    assert sum(phases.values()) < report["latency"]["mean"]


def test_max_concurrency_takes_the_place_of_a_rate():
    flags = ("--max-concurrency", 2, "--num-requests", 5)
    with OtherServer() as server:
        report, log = finish(start(server.url, *flags))
        assert "takes no --rate" in finish(start(server.url, *flags, "--rate", 1), 1)[1]
    assert (report["completed"], report["max_concurrency"], report["rate"]) == (5, 2, None)
    assert "5, 2 at a time" in log


def test_a_search_never_sends_a_prompt_twice(tmp_path):
    flags = ("--goodput", "--rate", 20, "--max-runs", 3, "--num-requests", 5, "--seed", 0)
    with OtherServer() as server:
        report, _ = finish(start(server.url, *flags, "--model", "mine", "--tpot-slo", 9))
    goodput = report["goodput"]
    assert len(goodput["trials"]) == 3
    assert len({tuple(body["prompt"][:4]) for body in server.bodies}) == len(server.bodies) == 16
    assert {body["model"] for body in server.bodies} == {"mine"}


@pytest.mark.parametrize("flags", [(), ("--goodput",)])
def test_ctrl_c_gives_the_report_so_far(tmp_path, flags):
    def answer(body):
        if body["max_tokens"] == 9:
            yield event("a")
            server.closing.wait()
        yield from tokens(body)

    trace = tmp_path / "trace.csv"
    trace.write_text("time,prompt,output\n0,10,4\n1,10,9\n500,10,4\n")
    with OtherServer(answer) as server:
        process = start(server.url, "--trace", trace, "--ttft-slo", 60, *flags)
        wait_until(lambda: len(server.bodies) == 3, "the second request", 60)
        process.send_signal(signal.SIGINT)
        report, _ = finish(process, 130)
    assert (report["interrupted"], report["requests"], report["output_tokens"]) == (True, 1, 4)
    assert "2 requests, unsent or unfinished" in report["warnings"][-1]


@pytest.mark.parametrize(("listens", "message"), [(False, "refused"), (True, "did not answer")])
def test_a_dead_or_mute_server_is_a_one_line_error(listens, message):
    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        if listens:
            mute.listen()
        _, log = finish(start(f"127.0.0.1:{mute.getsockname()[1]}", "--timeout", 1), 1)
    assert message in log
    assert log.count("\n") == 1
