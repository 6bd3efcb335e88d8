"""A worker that fails to start, dies or freezes becomes an error that names it. Nothing hangs."""

import contextlib
import logging
import os
import random
import shutil
import socket

import psutil
import pytest

from splitserve.config.engine import EngineConfig
from splitserve.errors import ConfigError, WorkerError
from splitserve.models.loader.source import find_model
from splitserve.runtime.deployment import Deployment
from splitserve.runtime.router import router
from testkit.checkpoints import make_llama, random_prompt
from testkit.oracle import oracle
from testkit.server import wait_until
from tests.support.engine import Engine

PROMPT = random_prompt(40, "failing")
ENDLESS = 2000
FAULTS = {"kill": "was killed by SIGKILL", "suspend": "is frozen"}


def processes(engine):
    return [psutil.Process(pid) for each in engine.status().instances for pid in each.pids]


def own_children():
    return set(psutil.Process().children())


@pytest.mark.parametrize(
    ("fault", "layout", "rank"),
    [
        ("kill", {}, 0),
        ("suspend", {}, 0),
        ("kill", {"tensor_parallel_size": 2}, 1),
        ("suspend", {"pipeline_parallel_size": 3}, 1),
    ],
    ids=str,
)
def test_with_nobody_to_take_over_a_killed_or_frozen_rank_fails_its_requests_by_name(
    tiny_llama, fault, layout, rank
):
    options = {"mode": "colocated", "restart": False, "worker_timeout": 2, "max_num_seqs": 1}
    with Engine(tiny_llama, speculation=False, **options, **layout) as engine:
        ranks = processes(engine)
        streams = [engine.submit(PROMPT, ENDLESS) for _ in range(8)]
        streams[0].wait_for_tokens(3)
        getattr(ranks[rank], fault)()
        cause = rf"instance-0 rank {rank} \(pid {ranks[rank].pid}\) {FAULTS[fault]}"
        with pytest.raises(WorkerError, match=cause):
            streams[-1].result()
        with pytest.raises(WorkerError, match=cause):
            engine.submit(PROMPT, 2)
        assert [each.state for each in engine.clean_status().instances] == ["failed"]
        wait_until(lambda: not any(each.is_running() for each in ranks), "its ranks to end")


def test_a_step_that_never_ends_fails_its_instance(tiny_llama):
    options = {"tensor_parallel_size": 2, "step_timeout": 1, "restart": False}
    with Engine(tiny_llama, mode="colocated", **options) as engine:
        processes(engine)[1].suspend()
        with pytest.raises(WorkerError, match=r"rank 0 .*(--step-timeout|waiting for rank 1)"):
            engine.submit(PROMPT, 5).result()


def test_logits_that_are_not_numbers_fail_that_request_alone(tmp_path):
    from safetensors.numpy import load_file, save_file

    folder = make_llama(tmp_path, tie_word_embeddings=False)
    right = oracle(folder).greedy(PROMPT, 8)
    poison = next(token for token in range(512) if token not in PROMPT + right)
    broken = shutil.copytree(folder, tmp_path / "broken")
    tensors = load_file(broken / "model.safetensors")
    tensors["model.embed_tokens.weight"][poison] = float("nan")
    save_file(tensors, broken / "model.safetensors")
    with Engine(str(broken)) as engine:
        good, bad = engine.submit(PROMPT, 8), engine.submit([1, poison, 2], 8)
        with pytest.raises(WorkerError, match="prefill-0: the model's logits are not numbers"):
            bad.result()
        assert good.result() == right
        assert engine.generate([PROMPT[:3]], 8) == [oracle(folder).greedy(PROMPT[:3], 8)]


async def test_a_worker_that_cannot_load_is_named_with_its_cause(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    before = own_children()
    deployment = Deployment(EngineConfig(folder, mode="split"), find_model(str(folder)))
    os.truncate(folder / "model.safetensors", 1000)
    with pytest.raises(WorkerError, match=r"-0 rank 0 \(pid \d+\) failed: .*model.safetensors"):
        await deployment.start()
    assert own_children() <= before


@pytest.mark.parametrize(
    ("startup_code", "complaint"),
    [
        ("import os; print('no luck', flush=True); os._exit(3)", "exited with status 3: no luck"),
        ("import time; time.sleep(600)", r"not ready after 3 s: prefill-0 rank 0 \(starting\)"),
    ],
)
async def test_a_worker_that_never_reports_is_named(
    tiny_llama, tmp_path, monkeypatch, startup_code, complaint
):
    (tmp_path / "sitecustomize.py").write_text(startup_code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    before = own_children()
    deployment = Deployment(
        EngineConfig(tiny_llama, mode="split", startup_timeout=3), find_model(tiny_llama)
    )
    with pytest.raises(WorkerError, match=complaint):
        await deployment.start()
    assert own_children() <= before


def test_closing_fails_open_requests_and_leaves_nothing(tiny_llama):
    shared_before = set(os.listdir("/dev/shm"))
    with Engine(tiny_llama) as engine:
        workers = processes(engine)
        workers[-1].suspend()
        stream = engine.submit(PROMPT, ENDLESS)
    with pytest.raises(WorkerError, match="closed"):
        stream.result()
    assert not any(worker.is_running() for worker in workers)
    assert set(os.listdir("/dev/shm")) <= shared_before


@pytest.mark.heavy
def test_deployments_that_start_together_with_one_master_port_do_not_clash(tiny_llama, monkeypatch):
    monkeypatch.setenv("MASTER_PORT", "29500")
    monkeypatch.setenv("VLLM_PORT", "29500")
    with contextlib.ExitStack() as stack:
        engines = [Engine(tiny_llama, prefill_tp=2) for _ in range(3)]
        for engine in engines:
            stack.enter_context(engine)
        for engine in engines:
            assert engine.generate([PROMPT], 8) == [oracle(tiny_llama).greedy(PROMPT, 8)]


def test_listeners_keep_to_their_address_and_ports_and_ignore_junk(tiny_llama):
    options = {"node_ip": "127.0.0.2", "port_range": "21000-21099", "transport": "tcp"}
    with Engine(tiny_llama, decode_tp=2, **options) as engine:
        listeners = [
            connection.laddr
            for process in processes(engine)
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        assert len(listeners) == 6
        assert all(ip == "127.0.0.2" and 21000 <= port <= 21099 for ip, port in listeners)
        stream = engine.submit(PROMPT, 200)
        for address in listeners:
            for junk in (b"GET / HTTP/1.1\r\n\r\n" * 9, random.Random(0).randbytes(5000)):
                with socket.create_connection(address, timeout=30) as stranger:
                    stranger.sendall(junk)
                    with contextlib.suppress(ConnectionResetError):
                        while stranger.recv(4096):
                            pass
        oracle(tiny_llama).assert_greedy(PROMPT, stream.result(), 200)
        assert engine.clean_status().handoffs.failed == 0


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"port_range": "21100-21100"}, WorkerError, "no port in --port-range is free"),
        ({"kv_cache_tokens": 10**12}, ConfigError, "do not fit .* lower --kv-cache-tokens"),
        ({"max_model_len": 5000}, ConfigError, "more than the model's 2048 positions"),
    ],
)
def test_settings_that_this_machine_cannot_meet_are_refused(tiny_llama, options, error, complaint):
    with pytest.raises(error, match=complaint), Engine(tiny_llama, **options):
        pass


def test_the_status_line_is_silent_when_idle_and_says_what_each_side_awaits(
    tiny_llama, caplog, monkeypatch
):
    monkeypatch.setattr(router, "_STATUS_LINE_S", 0.5)
    caplog.set_level(logging.INFO, "splitserve")
    with Engine(tiny_llama, worker_timeout=60) as engine:
        for _ in range(4):
            engine.clean_status()
        assert "on lease" not in caplog.text
        prefill, _ = processes(engine)
        prefill.suspend()
        stream = engine.submit(PROMPT, 4)
        stalled = (
            "decode-0: 1 waiting, 0 running, 0 on lease, 0 swapped, KV 0.0%, waiting for the KV"
        )
        wait_until(lambda: stalled in caplog.text, "a status line")
        prefill.resume()
        assert len(stream.result()) == 4
