"""Runs a search's simulations on every core."""

import contextlib
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import Any

from splitserve.errors import WorkerError
from splitserve.planning.search.problem import Problem

# A function of the problem, and its other arguments.
SearchJob = tuple[Callable[..., Any], *tuple[Any, ...]]

_JOB_TIMEOUT_S = 600.0  # at an effort of 1, at which a job takes seconds

_problem: Problem  # a worker's, which it inherits and so need not be sent with each job


@dataclass(frozen=True)
class Workers:
    pool: ProcessPoolExecutor
    timeout_s: float

    def __call__(self, jobs: Sequence[SearchJob], on_done: Callable[[], object]) -> list[Any]:
        """The jobs' results, in their order."""
        futures = [self.pool.submit(_run, *job) for job in jobs]
        running = set(futures)
        while running:
            done, running = wait(running, self.timeout_s, FIRST_COMPLETED)
            if not done:
                raise WorkerError(
                    f"no simulation has ended in {self.timeout_s:g} s, so its process is frozen or "
                    "the machine is overloaded; run it again when the machine is idle"
                )
            for future in done:
                future.result()
                on_done()
        return [future.result() for future in futures]


@contextlib.contextmanager
def start_workers(problem: Problem, count: int) -> Iterator[Workers]:
    """It forks, so call it before starting any thread."""
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _begin, (problem,))
    try:
        pool.submit(int)  # forks them all
        yield Workers(pool, _JOB_TIMEOUT_S * max(1.0, problem.effort))
    except BrokenProcessPool:
        raise WorkerError(
            "a simulation's process was killed, perhaps for memory; lower --effort"
        ) from None
    finally:
        # The pool would wait for each to finish its job, or for ever for one that is frozen.
        for process in set(multiprocessing.active_children()) - others:
            process.kill()
        pool.shutdown(wait=False)


def _begin(problem: Problem) -> None:
    global _problem
    _problem = problem
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(_problem, *arguments)
