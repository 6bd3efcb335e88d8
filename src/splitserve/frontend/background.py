"""An engine on a thread of its own, for callers on any other thread or loop.

starting -> serving -> closed. Work reaches the loop in the order it was handed over, and closing
takes its place in that order, so whatever was accepted gets an answer or an error.
"""

import asyncio
import contextlib
import os
import threading
from bisect import insort
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

import uvloop

from splitserve.errors import OverloadedError, SplitserveError, WorkerError
from splitserve.frontend.engine import Engine, Order
from splitserve.frontend.generation import Generation, Listener

_T = TypeVar("_T")

_CLOSED = "the engine has been closed"
_CLOSE_TIMEOUT_S = 30.0
_RETRY_S = 0.005


class BackgroundEngine:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.started: Future[None] = _promise()
        self.closed: Future[None] = _promise()
        self._backlog = _Backlog(engine)
        self._pid = os.getpid()
        self._lock = threading.RLock()  # re-entrant, since garbage collection may call `close`
        self._accepting = True
        self._loop = uvloop.new_event_loop()
        self._life = self._loop.create_task(self._live())
        self._thread = threading.Thread(target=self._run, name="splitserve-engine", daemon=True)
        self._thread.start()

    def call(self, work: Callable[[], _T]) -> Future[_T]:
        """Run `work` on the engine's loop."""
        outcome: Future[_T] = _promise()

        def run() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

        if os.getpid() != self._pid:
            raise WorkerError("an engine does not survive fork(); make it in the child process")
        with self._lock:
            if not self._accepting:
                raise WorkerError(_CLOSED)
            self._loop.call_soon_threadsafe(run)
        return outcome

    def submit(
        self, orders: Sequence[Order], listener: Listener, batch: list[Generation]
    ) -> Future[None]:
        """Queue every order or none, and put their generations in `batch`.

        The caller holds `batch` beforehand, so it can `abort` however early it is interrupted.
        """

        def enqueue() -> None:
            batch.extend(self.engine.prepare(orders, listener))
            self._backlog.extend(batch)

        return self.call(enqueue)

    def abort(self, batch: list[Generation]) -> None:
        def abort_all() -> None:
            for generation in batch:
                generation.abort()

        with contextlib.suppress(WorkerError):  # closing has already ended them
            self.call(abort_all)

    def begin_closing(self) -> None:
        with self._lock:
            if self._accepting:
                self._accepting = False
                self._loop.call_soon_threadsafe(self._life.cancel)

    def close(self) -> None:
        """Returns once the workers are gone. A forked child leaves its parent's alone."""
        if os.getpid() == self._pid:
            self.begin_closing()
            if threading.current_thread() is not self._thread:
                self._thread.join(_CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        failure: Exception = WorkerError(_CLOSED)
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            try:
                self._loop.run_until_complete(self._life)
            except asyncio.CancelledError:
                pass
            except Exception as error:
                failure = error
            with self._lock:
                self._accepting = False
            try:
                runner.run(self._shut_down())
            finally:
                if not self.started.done():
                    self.started.set_exception(failure)
                self.closed.set_result(None)

    async def _live(self) -> None:
        await self.engine.start()
        self.started.set_result(None)
        await asyncio.Event().wait()

    async def _shut_down(self) -> None:
        await self.engine.close()
        self._backlog.drain()  # a closed engine refuses each, which tells its listener


class _Backlog:
    """Requests past `max_waiting_requests`. A program would rather wait than be refused."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._queue: deque[Generation] = deque()
        self._retry: asyncio.TimerHandle | None = None

    def extend(self, generations: Sequence[Generation]) -> None:
        for generation in generations:
            insort(self._queue, generation, key=lambda each: each.request.priority)
        self.drain()

    def drain(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
        while self._queue:
            generation = self._queue[0]
            try:
                if not generation.aborted:
                    self._submit(generation)
            except OverloadedError:
                self._retry = asyncio.get_running_loop().call_later(_RETRY_S, self.drain)
                return
            except SplitserveError as error:
                generation.listener(generation, error)
            self._queue.popleft()

    def _submit(self, generation: Generation) -> None:
        if generation.choice == 0:  # choices go together, so that they can share their prompt
            limit = self._engine.config.max_waiting_requests
            self._engine.check_capacity(min(generation.choices, limit))
        self._engine.submit(generation)


def _promise() -> Future[_T]:
    """A future that one waiter's cancellation does not cancel for the rest."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()
    return future
