"""A rank's threads: one for steps and a few for pulls. The control loop waits for neither."""

import asyncio
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from splitserve.backends.base import Floats
from splitserve.spec.errors import PeerError
from splitserve.spec.plan import StepPlan
from splitserve.spec.ranks import PullDone, PullOrder, RankLaunch, Residual, StepDone
from splitserve.worker.worker import Worker

Reply = Callable[[StepDone | PullDone], None]

_PULL_THREADS = 4  # so that one stalled peer does not hold up the others


class Executor:
    """Every callback is made on the loop."""

    def __init__(
        self,
        launch: RankLaunch,
        pull_timeout_s: float,
        to_next_stage: Callable[[Residual], None],
        on_crash: Callable[[BaseException], None],
    ) -> None:
        self._launch = launch
        self._pull_timeout_s = pull_timeout_s
        self._to_next_stage = to_next_stage
        self._on_crash = on_crash
        self._on_loop = asyncio.get_running_loop().call_soon_threadsafe
        self._steps: queue.SimpleQueue[tuple[StepPlan, Reply]] = queue.SimpleQueue()
        self._residuals: queue.SimpleQueue[Residual] = queue.SimpleQueue()
        self._pulls = ThreadPoolExecutor(_PULL_THREADS, "pull")
        self._step_began: float | None = None
        self._worker: Worker

    @property
    def step_s(self) -> float:
        """How long the current step has run."""
        began = self._step_began
        return 0.0 if began is None else time.monotonic() - began

    def start(self, load: Callable[[], Worker], on_loaded: Callable[[Worker], None]) -> None:
        def run() -> None:
            try:
                if self._launch.cores:
                    # This thread and those that it starts. Control and copies take any idle core.
                    os.sched_setaffinity(0, self._launch.cores)
                self._worker = load()
                self._on_loop(on_loaded, self._worker)
                while True:
                    self._run_step(*self._steps.get())
            except BaseException as error:
                self._on_loop(self._on_crash, error)

        threading.Thread(target=run, name="compute", daemon=True).start()

    def step(self, plan: StepPlan, reply: Reply) -> None:
        self._steps.put((plan, reply))

    def take_residual(self, residual: Residual) -> None:
        self._residuals.put(residual)

    def pull(self, order: PullOrder, reply: Reply) -> None:
        self._pulls.submit(self._run_pull, order, reply)

    def _run_step(self, plan: StepPlan, reply: Reply) -> None:
        self._step_began = time.monotonic()
        result = self._worker.step(plan, self._previous_stage)
        self._step_began = None
        if result.residual is not None:
            self._on_loop(self._to_next_stage, Residual(result.residual.tobytes()))
        self._on_loop(reply, StepDone(self._launch.rank, result.sampled))

    def _previous_stage(self) -> Floats:
        settings = self._launch.instance
        try:
            residual = self._residuals.get(timeout=settings.step_timeout_s)
        except queue.Empty:
            rank = self._launch.rank - settings.layout.tp
            raise PeerError(
                f"waiting for rank {rank}: no activations in {settings.step_timeout_s:g} s"
            ) from None
        rows = np.frombuffer(residual.float32s, np.float32)
        return rows.reshape(-1, settings.model.spec.hidden_size).copy()

    def _run_pull(self, order: PullOrder, reply: Reply) -> None:
        try:
            size_bytes = self._worker.kv.pull(order, self._pull_timeout_s)
        except PeerError as error:
            self._on_loop(reply, PullDone(order.id, 0, str(error)))
        except BaseException as error:
            self._on_loop(self._on_crash, error)
        else:
            self._on_loop(reply, PullDone(order.id, size_bytes, None))
