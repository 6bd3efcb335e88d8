"""The profiler, when what it has started does not answer."""

import asyncio
import os
import signal

import pytest

from splitserve import WorkerError
from splitserve.config.engine import EngineConfig
from splitserve.planning.profiler import live_server, session


async def test_a_frozen_server_is_named_and_killed(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(live_server, "_START_SLACK_S", 0)
    monkeypatch.setattr(live_server, "_EXIT_TIMEOUT_S", 0.1)
    server = live_server.LiveServer(EngineConfig(tiny_llama, startup_timeout=1), tmp_path)
    start = asyncio.create_task(server.start())
    while (process := server._process) is None:
        await asyncio.sleep(0)
    os.kill(process.pid, signal.SIGSTOP)
    try:
        with pytest.raises(WorkerError, match=rf"pid {process.pid}\) was not ready after 1 s"):
            await asyncio.wait_for(start, 60)
    finally:
        await server.close()
    assert await asyncio.wait_for(process.wait(), 60) < 0


class Benchmark:
    is_closed = False

    async def close(self):
        self.is_closed = True


class Failing(Benchmark):
    async def start(self):
        raise WorkerError("a rank died")


class Stuck(Benchmark):
    async def start(self):
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await asyncio.Event().wait()

    async def close(self):
        await super().close()
        await asyncio.Event().wait()


async def test_one_benchmarks_failure_is_reported_though_another_is_stuck(monkeypatch):
    monkeypatch.setattr(session, "_CANCEL_TIMEOUT_S", 0.05)
    monkeypatch.setattr(session, "_CLOSE_TIMEOUT_S", 0.05)
    shares = {Stuck(): 0.5, Failing(): 0.5}
    group = asyncio.create_task(session._run_group(shares, 1.0, 0.0, lambda *_: None))
    await asyncio.wait([group], timeout=30)
    with pytest.raises(WorkerError, match="a rank died"):
        group.result()
    assert all(benchmark.is_closed for benchmark in shares)
