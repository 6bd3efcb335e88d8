"""The peer benchmark's moving parts, over real sockets and processes."""

import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest
from tokenizers import Tokenizer, models

from benchmarks.peers import rows
from benchmarks.peers.install import Unavailable
from benchmarks.peers.oracle import Expected
from benchmarks.peers.processes import ProcessTree
from benchmarks.peers.servers import check_text
from benchmarks.peers.sessions import Sessions, agent_workload
from benchmarks.peers.wrappers.completions import CompletionsServer
from splitserve.bench.workloads.requests import Workload, WorkloadRequest
from splitserve.config.slo import SLOConfig
from testkit.netns import why_no_namespaces
from testkit.server import wait_until


class FakeEngine:
    """Says "a" to every request, except that it never answers a prompt of one token."""

    def __init__(self):
        self.prompts, self.added = {}, []

    def add(self, key, prompt, max_tokens):
        if not prompt:
            raise SystemExit
        self.prompts[key] = prompt
        self.added.append(prompt)

    def step(self):
        time.sleep(0.002)
        return [(key, 0) for key, prompt in self.prompts.items() if len(prompt) > 1]

    def drop(self, key):
        del self.prompts[key]


@pytest.fixture
def served(tmp_path):
    Tokenizer(models.WordLevel({"a": 0}, "a")).save(file := str(tmp_path / "tokenizer.json"))
    engine = FakeEngine()

    def serve():
        with pytest.raises(SystemExit):
            CompletionsServer(engine, file, {}).serve(listener)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=serve, daemon=True)).start()
        yield engine, f"http://127.0.0.1:{listener.getsockname()[1]}"
        with socket.create_connection(listener.getsockname()) as last:
            last.sendall(
                b'POST / HTTP/1.1\r\nContent-Length: 28\r\n\r\n{"prompt":[],"max_tokens":1}'
            )
            thread.join(30)


def test_a_system_must_write_the_oracles_text(served):
    _, url = served
    check_text(url, Expected([1, 2], 3, "aaa"))
    with pytest.raises(Unavailable, match="wrote 'aaa' where transformers writes 'aba'"):
        check_text(url, Expected([1, 2], 3, "aba"))


def test_a_quantised_system_may_differ_only_late_in_the_text(served):
    _, url = served
    check_text(url, Expected([1, 2], 4, "aabb"), is_quantised=True)
    with pytest.raises(Unavailable, match="wrote 'aaaa'"):
        check_text(url, Expected([1, 2], 4, "abaa"), is_quantised=True)


async def test_each_turn_resends_its_sessions_last_prompt_and_answer(served):
    engine, url = served
    workload = agent_workload(1000, 0.1)
    sessions = Sessions(workload, SLOConfig(60, 60))
    await sessions.send_histories(url)
    engine.added.clear()
    await sessions.one_client(url, 4)
    report = await sessions.at_rate(url, 1000, 0, 12)  # so turns are due before the last has ended
    assert report.completed == 12
    by_length, last_turns, followed = {len(each): each for each in engine.added}, {}, 0
    for turn in workload.requests[:16]:
        if last := last_turns.get(turn.session):
            history = by_length[last.prompt_tokens] + [0] * last.output_tokens
            assert by_length[turn.prompt_tokens][: len(history)] == history
            followed += 1
        last_turns[turn.session] = turn
    assert followed > 8


async def test_a_run_skips_the_time_when_nothing_is_in_flight(served):
    _, url = served
    requests = tuple(WorkloadRequest(n, 3600.0 * n, 5, 3) for n in range(4))
    report = await rows.open_loop(url, Workload("slow", requests, 1 / 3600), SLOConfig(60, 60))
    assert (report.completed, report.output_tokens, report.attainment) == (4, 12, 1.0)


async def test_a_run_stops_once_it_cannot_pass_and_gives_up_its_requests(served):
    engine, url = served
    requests = tuple(WorkloadRequest(n, 0.0 if n < 2 else 3600.0, 1, 3) for n in range(10))
    report = await rows.open_loop(url, Workload("stuck", requests, 1.0), SLOConfig(0.3, 60))
    assert report.failures == {"given up": 2}
    wait_until(lambda: not engine.prompts, "the requests to be dropped")
    assert len(engine.added) <= 2


async def test_streams_that_end_too_soon_give_no_stall(served):
    _, url = served
    assert len(await rows.interference(url, 50, 0.01, 10**6)) == rows.LONG_PROMPTS
    with pytest.raises(Unavailable, match="a stream ended"):
        await rows.interference(url, 50, 0.01, 4)


def sleepers(process):
    return [child for child in process.children(recursive=True) if child.name() == "sleep"]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_tree_is_frozen_resumed_and_killed_with_a_child_in_another_session(tmp_path):
    command = ["sh", "-c", "setsid sleep 600 & echo $!; wait"]
    tree = ProcessTree(command, {"PATH": "/usr/bin:/bin"}, log := tmp_path / "log")
    try:
        wait_until(log.read_text, "the child to start")
        child = psutil.Process(int(log.read_text()))
        tree.freeze()
        wait_until(lambda: child.status() == psutil.STATUS_STOPPED, "it to freeze")
        tree.resume()
        wait_until(lambda: child.status() == psutil.STATUS_SLEEPING, "it to resume")
    finally:
        tree.kill()
    wait_until(lambda: has_ended(child), "the child to end")


def test_nothing_isolated_has_a_way_out_or_outlives_a_killed_benchmark():
    if reason := why_no_namespaces():
        pytest.skip(reason)
    script = "setsid sleep 600 & echo $(ip -brief link show up | cut -d' ' -f1); wait"
    program = f"from benchmarks.peers.isolation import *; run_isolated(['sh', '-c', {script!r}])"
    with psutil.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as benchmark:
        try:
            assert benchmark.stdout.readline() == b"lo\n"
            wait_until(lambda: sleepers(benchmark), "the child to start")
            (child,) = sleepers(benchmark)
        finally:
            benchmark.kill()
    wait_until(lambda: has_ended(child), "the child to end")
