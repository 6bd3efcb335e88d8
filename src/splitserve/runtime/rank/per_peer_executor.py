"""Threads for work that waits on peers. Each has its own, so a stalled one holds up no other."""

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


class PerPeerExecutor:
    def __init__(self, threads_each: int, name: str) -> None:
        self._threads_each = threads_each
        self._name = name
        self._lock = threading.Lock()
        self._executors: dict[int, ThreadPoolExecutor] = {}
        self._unfinished: Counter[int] = Counter()

    def submit(self, peer: int, work: Callable[[], object]) -> None:
        with self._lock:
            if peer not in self._executors:
                self._executors[peer] = ThreadPoolExecutor(self._threads_each, self._name)
            self._unfinished[peer] += 1
            future = self._executors[peer].submit(work)
        future.add_done_callback(lambda _: self._finished(peer))

    def _finished(self, peer: int) -> None:
        with self._lock:
            self._unfinished[peer] -= 1
            if not self._unfinished[peer]:
                del self._unfinished[peer]
                self._executors.pop(peer).shutdown(wait=False)
