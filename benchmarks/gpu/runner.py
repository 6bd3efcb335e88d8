"""Running each stage in a session of its own, and leaving none of its processes behind."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import psutil

from benchmarks.gpu.environment import ROOT
from benchmarks.gpu.results import Outcome, StageResult
from benchmarks.gpu.stage import Progress, Settings, Stage

_EXIT_TIMEOUT_S = 10.0


class Runner:
    def __init__(self, results: Path, time_limit_s: float, stage_timeout_s: float | None) -> None:
        self._results, self._stage_timeout_s = results, stage_timeout_s
        self._deadline = time.monotonic() + time_limit_s
        self._is_interrupted = False
        results.parent.mkdir(parents=True, exist_ok=True)
        results.open("a").close()  # so that a wrong path fails before any work is done

    def run(self, stage: Stage, settings: Settings, environment: dict[str, str]) -> StageResult:
        left_s = self._deadline - time.monotonic()
        if self._is_interrupted or left_s <= 0:
            reason = "interrupted" if self._is_interrupted else "--time-limit was reached"
            result = StageResult(stage.name, "not run", reason=reason)
        else:
            print(f"--- {stage.name}", flush=True)
            timeout_s = min(left_s, self._stage_timeout_s or stage.timeout_s)
            with tempfile.TemporaryDirectory() as folder:
                result = self._run(stage, settings, environment, Path(folder), timeout_s)
        with self._results.open("a") as file:
            file.write(result.json_line())
        return result

    def _run(
        self,
        stage: Stage,
        settings: Settings,
        environment: dict[str, str],
        folder: Path,
        timeout_s: float,
    ) -> StageResult:
        began = time.monotonic()
        arguments = (stage.module, folder, json.dumps(asdict(settings)))
        process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.gpu.stage_main", *arguments],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        cut_short: Outcome | None = None
        try:
            process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            cut_short = "timed out"
        except KeyboardInterrupt:
            cut_short, self._is_interrupted = "interrupted", True
        finally:
            _kill_session(process.pid)
            process.poll()
        progress = Progress.load(folder)
        figures = list(progress.figures.values())
        outcome, reason = cut_short or progress.outcome, progress.reason
        if outcome is None:
            outcome, reason = "failed", f"its process ended with status {process.returncode}"
        elif outcome == "passed" and any(f.is_check and not f.is_met for f in figures):
            outcome = "failed"
        seconds = time.monotonic() - began
        return StageResult(stage.name, outcome, seconds, reason, progress.machine, figures)


def _kill_session(leader: int) -> None:
    """Workers have their own groups, and a test's server its own session, so a group is too few.

    It waits for them to end, since the next stage needs their share of the GPU.
    """
    found: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with contextlib.suppress(ProcessLookupError, PermissionError, psutil.Error):
            if os.getsid(process.pid) == leader:
                found.update([process, *process.children(recursive=True)])
    for process in found:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _EXIT_TIMEOUT_S
    while any(map(_is_alive, found)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _is_alive(process: psutil.Process) -> bool:
    try:  # a zombie's other threads may still be freeing its memory
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False
