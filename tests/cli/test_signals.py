"""`Program.wait` returns only when the workers are gone, so each test also proves that."""

import signal
from contextlib import ExitStack

import openai
import pytest

from testkit.server import COMMAND, Program, Server, wait_until


@pytest.fixture
def start(tiny_llama):
    """A server that has been launched and not waited for."""
    with ExitStack() as servers:

        def start():
            server = Server(tiny_llama)
            servers.callback(server.stop)
            return server

        yield start


def workers(server):
    """Past `exec`: until then a child has its parent's command line, and its parent waits."""
    return [
        child for child in server.descendants() if "serve" not in (child.cmdline() or ["serve"])
    ]


def open_stream(server):
    fields = {"prompt": ["a"] * 32, "max_tokens": 2000, "extra_body": {"ignore_eos": True}}
    stream = server.client.completions.create(model=server.model, stream=True, **fields)
    next(stream)
    return stream


def test_ctrl_c_tells_open_streams_and_exits_cleanly(start):
    server = start()
    stream = open_stream(server)
    server.press_ctrl_c()
    with pytest.raises(openai.APIError, match="closed"):
        list(stream)
    assert server.wait() == 0
    assert "Traceback" not in server.log


def test_a_killed_front_end_leaves_no_worker(start):
    server = start()
    with open_stream(server):
        assert len(server.descendants()) >= 2
        server.send_signal(signal.SIGKILL)
        assert server.wait() == -signal.SIGKILL
    assert "Traceback" not in server.log


def test_a_stuck_start_up_is_live_but_not_healthy_and_stops_at_sigterm(start):
    server = start()
    wait_until(lambda: workers(server), "a worker")[0].suspend()
    assert server.http.get("/live").status_code == 200
    for reply in (
        server.http.get("/health"),
        server.http.get("/v1/models"),
        server.http.post("/v1/completions", json={"prompt": "a"}),
    ):
        assert (reply.status_code, "starting" in reply.text) == (503, True)
    server.send_signal(signal.SIGTERM)
    assert server.wait() == 0
    assert "Traceback" not in server.log


@pytest.mark.parametrize("moment", ["listening", "workers launched"])
def test_ctrl_c_during_start_up_exits_cleanly(start, moment):
    server = start()
    wait_until(lambda: server.url if moment == "listening" else workers(server), moment)
    server.press_ctrl_c()
    assert server.wait() == 0
    assert "Traceback" not in server.log


@pytest.mark.parametrize("moment", ["looking for", "loaded the tokenizer"])
def test_generate_stops_at_sigterm(tiny_llama, moment):
    flags = ("--max-tokens", "2000", "--ignore-eos")
    with Program(*COMMAND, "generate", tiny_llama, *["a"] * 200, *flags) as program:
        program.wait_for_log(moment)
        program.send_signal(signal.SIGTERM)
        assert program.wait() == 128 + signal.SIGTERM
    assert "Traceback" not in program.log
