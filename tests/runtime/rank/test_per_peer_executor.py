import threading

from splitserve.runtime.rank.per_peer_executor import PerPeerExecutor
from testkit.server import wait_until


def test_a_stalled_peer_holds_up_no_other_and_an_idle_one_keeps_no_thread():
    lanes, thaw, done = PerPeerExecutor(2, "lane-test"), threading.Event(), []
    for _ in range(10):
        lanes.submit(1, lambda: thaw.wait(60) and done.append(1))
    lanes.submit(2, lambda: done.append(2))
    assert wait_until(lambda: done, "the other peer's work") == [2]
    thaw.set()
    wait_until(lambda: len(done) == 11, "the stalled work")
    wait_until(lambda: "lane-test" not in str(threading.enumerate()), "the threads to end")
