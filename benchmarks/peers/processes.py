"""A server and all its descendants, frozen and resumed as one."""

import contextlib
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

_POLL_S = 0.1
_IDLE_CORES = 0.25


class ProcessTree:
    def __init__(self, command: Sequence[str], variables: Mapping[str, str], log: Path) -> None:
        with log.open("w") as output:
            self._root = psutil.Popen(
                command,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is ours to handle
            )
        # Remembered, since a process whose parent has died is no longer among the descendants.
        self._members: set[psutil.Process] = {psutil.Process(self._root.pid)}

    @property
    def has_ended(self) -> bool:
        return self._root.poll() is not None

    def wait_until_idle(self, most_s: float) -> None:
        self._find_new_members()
        for _ in range(round(most_s / _POLL_S)):
            used_s = self._cpu_s()
            time.sleep(_POLL_S)
            if self._cpu_s() - used_s < _IDLE_CORES * _POLL_S:
                return

    def freeze(self) -> None:
        self._signal(signal.SIGSTOP)
        while self._find_new_members():  # one may have forked just before it stopped
            self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def kill(self) -> None:
        self.freeze()
        self._signal(signal.SIGKILL)
        self._root.wait()

    def _cpu_s(self) -> float:
        total_s = 0.0
        for member in self._members:
            with contextlib.suppress(psutil.NoSuchProcess):
                total_s += sum(member.cpu_times()[:2])
        return total_s

    def _find_new_members(self) -> bool:
        known = len(self._members)
        for member in list(self._members):
            with contextlib.suppress(psutil.NoSuchProcess):
                self._members.update(member.children(recursive=True))
        return len(self._members) > known

    def _signal(self, number: signal.Signals) -> None:
        for member in self._members:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(number)
