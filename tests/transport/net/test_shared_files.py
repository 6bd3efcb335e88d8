"""A file in memory is made once, and gets to every caller whatever happens to its maker."""

import os
import secrets
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from splitserve.transport.net import shared_files
from splitserve.transport.net.shared_files import fetch, fetch_or_make
from testkit.server import Program

TOKEN = "a token for tests"
STUCK_MAKER = f"""
import sys, time
from splitserve.transport.net import shared_files
shared_files._HEARTBEAT_S = 0.05
def make():
    print("half-way", flush=True)
    time.sleep(120)
shared_files.fetch_or_make(sys.argv[1], {TOKEN!r}, make)
"""


class Maker:
    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1
        return os.fdopen(os.memfd_create("test"), "rb"), "a label"


@pytest.fixture
def name():
    return f"splitserve-test-{secrets.token_hex(8)}"


def identity(shared):
    return os.fstat(shared.file.fileno()).st_ino, shared.label


def test_the_name_lasts_while_anyone_holds_the_file_and_no_longer(name):
    holder = fetch_or_make(name, TOKEN, Maker())
    made = identity(holder)
    for _ in range(3):
        successor = fetch(name, TOKEN)
        holder.close()
        holder = successor
        assert identity(holder) == made
    holder.close()
    with pytest.raises(ConnectionRefusedError):
        fetch(name, TOKEN)


def test_a_caller_with_another_token_gets_nothing(name):
    holder = fetch_or_make(name, TOKEN, Maker())
    with pytest.raises(ConnectionError):
        fetch(name, "another token")
    fetch(name, TOKEN).close()
    holder.close()


def test_callers_wait_for_a_slow_maker_and_one_takes_over_when_it_dies(name):
    make = Maker()
    with Program(sys.executable, "-c", STUCK_MAKER, name) as maker, ThreadPoolExecutor() as pool:
        maker.wait_for_log("half-way")
        calls = [pool.submit(fetch_or_make, name, TOKEN, make) for _ in range(4)]
        with pytest.raises(TimeoutError):
            calls[0].result(0.5)
        maker.process.kill()
        holders = [call.result(30) for call in calls]
    assert (make.calls, len(set(map(identity, holders)))) == (1, 1)
    for holder in holders:
        holder.close()


def test_a_caller_makes_its_own_copy_if_the_maker_is_frozen(name, monkeypatch, caplog):
    monkeypatch.setattr(shared_files, "SILENCE_S", 0.3)
    with Program(sys.executable, "-c", STUCK_MAKER, name) as maker:
        maker.wait_for_log("half-way")
        maker.send_signal(signal.SIGSTOP)
        own = fetch_or_make(name, TOKEN, Maker())
        maker.process.kill()
    assert own.label == "a label"
    assert "making a private copy" in caplog.text
    own.close()


def test_a_maker_that_fails_frees_the_name(name):
    with pytest.raises(ZeroDivisionError):
        fetch_or_make(name, TOKEN, lambda: 1 / 0)
    with pytest.raises(ConnectionRefusedError):
        fetch(name, TOKEN)
