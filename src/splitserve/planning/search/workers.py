"""Runs a search's simulations on every core."""

import contextlib
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Protocol

from splitserve.planning.search.problem import Problem
from splitserve.spec.errors import WorkerError

# A function of the problem, and its other arguments.
Job = tuple[Callable[..., Any], *tuple[Any, ...]]

_problem: Problem  # a worker's, which it inherits and so need not be sent with each job


class Workers(Protocol):
    def __call__(self, jobs: Sequence[Job], on_done: Callable[[], object], /) -> list[Any]:
        """The jobs' results, in their order."""


@contextlib.contextmanager
def start_workers(problem: Problem, count: int) -> Iterator[Workers]:
    """It forks, so call it before starting any thread. A count of 1 uses only this process."""

    def run_here(jobs: Sequence[Job], on_done: Callable[[], object]) -> list[Any]:
        results = []
        for function, *arguments in jobs:
            results.append(function(problem, *arguments))
            on_done()
        return results

    def run_apart(jobs: Sequence[Job], on_done: Callable[[], object]) -> list[Any]:
        futures = [pool.submit(_run, *job) for job in jobs]
        for _ in as_completed(futures):
            on_done()
        return [future.result() for future in futures]

    if count == 1:
        yield run_here
        return
    with ProcessPoolExecutor(
        count, multiprocessing.get_context("fork"), _begin, (problem,)
    ) as pool:
        try:
            pool.submit(int).result()
            yield run_apart
        except BrokenProcessPool:
            raise WorkerError(
                "a simulation's process was killed, perhaps for memory; lower --effort"
            ) from None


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
