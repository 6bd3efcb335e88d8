import psutil
import pytest

from testkit.server import Server, wait_until
from tests.runtime.discovery.parts import begin_streams, slowed


@pytest.mark.heavy
def test_a_stuck_step_is_named_everywhere_and_its_stream_ends_elsewhere(tiny_llama):
    flags = ("--mode=colocated", "--instances=2", "--tensor-parallel-size=2", "--dtype=float32")
    timeouts = ("--stall-timeout=1", "--worker-timeout=200")
    with Server(tiny_llama, *flags, *timeouts, "--no-speculation") as server:
        pids = {each["id"]: each["pids"] for each in server.status()["instances"]}
        with slowed([ranks[0] for ranks in pids.values()]):
            [stream] = begin_streams(server, 1, 1000)
            [busy] = wait_until(
                lambda: [each["id"] for each in server.status()["instances"] if each["running"]],
                "a report of the stream",
            )
            follower = psutil.Process(pids[busy][1])
            follower.suspend()  # its leader goes on answering polls
        try:
            stream.check(tiny_llama)
            [stall] = wait_until(lambda: server.status()["stalls"], "the stall in /status")
        finally:
            follower.resume()
        assert (stall["instance"], stall["waits_for"]) == (busy, "step")
        assert stall["recovery"] == "resubmit"
        line = rf"stall: request {stall['request']} waited \d+ s on {busy} for an overdue step"
        server.wait_for_log(line + " to end; resubmitting")
        assert server.status()["bottleneck"]["cause"] == "stalled"
        total = f'splitserve:stalls_total{{model_name="{server.model}"}} 1.0'
        wait_until(lambda: total in server.http.get("/metrics").text, "the metric")
        server.wait_until_idle()
