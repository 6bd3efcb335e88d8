"""A server and all its descendants, frozen and thawed as one."""

import contextlib
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil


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

    def freeze(self) -> None:
        self._signal(signal.SIGSTOP)
        while self._find_new_members():  # one may have forked just before it stopped
            self._signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._signal(signal.SIGCONT)

    def kill(self) -> None:
        self.freeze()
        self._signal(signal.SIGKILL)
        self._root.wait()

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
