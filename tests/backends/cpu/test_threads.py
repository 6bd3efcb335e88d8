"""The thread pool: exact under any interleaving, silent when idle, and gone with its back end."""

import gc
import os
import sys
import threading
import time
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

from tests.backends.cpu.single_rank import chunk, start

STEP = [chunk(0, 40, range(3)), chunk(0, 1, [3], seed=1)]


def thread_ids():
    return set(os.listdir("/proc/self/task"))


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_thread_count_may_change_at_every_step():
    backend, _ = start()
    expected = backend.forward(STEP).copy()
    for threads in [2, 7, 1, 3, 16, 2] * 40:
        backend.threads = threads
        assert_array_equal(backend.forward(STEP), expected)


@pytest.mark.parametrize("threads", [0, 1025])
def test_an_impossible_thread_count_is_refused(threads):
    backend, _ = start(threads=2)
    with pytest.raises(ValueError, match="from 1 to 1024"):
        backend.threads = threads
    assert backend.threads == 2


def test_workers_sleep_between_steps_and_end_with_the_back_end():
    before = thread_ids()
    backend, _ = start(threads=3)
    workers = thread_ids() - before
    assert len(workers) == 2
    backend.forward(STEP)

    def statuses():
        return [Path(f"/proc/self/task/{worker}/status").read_text() for worker in workers]

    def activity():
        lines = "".join(statuses()).splitlines()
        return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]

    eventually(lambda: all("S (sleeping)" in status for status in statuses()))
    asleep = activity()
    time.sleep(0.2)
    assert activity() == asleep

    del backend
    gc.collect()
    eventually(lambda: not workers & thread_ids())


def test_python_threads_run_during_a_step():
    backend, _ = start(blocks=32)
    step, go, ran = [chunk(0, 512, range(32))], threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: (go.wait(), ran.set()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that only a step can hand over the GIL
    try:
        other.start()
        go.set()
        deadline = time.monotonic() + 20
        while not ran.is_set():
            assert time.monotonic() < deadline
            backend.forward(step)
    finally:
        sys.setswitchinterval(interval)
        other.join()
