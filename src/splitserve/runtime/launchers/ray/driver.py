"""The Ray launcher's child process, and the only one on the front end's side that imports Ray.

It takes commands on the socket that its argument names. When that closes, or its parent dies, it
ends its actors and any cluster that it started.
"""

import contextlib
import os
import queue
import re
import select
import signal
import socket
import sys
import threading
import time
from typing import TYPE_CHECKING, NoReturn

import msgspec

from splitserve.errors import ConfigError, SplitserveError
from splitserve.runtime.launchers.ray import messages
from splitserve.runtime.launchers.ray.messages import DriverCommand, DriverReport

if TYPE_CHECKING:
    from splitserve.runtime.launchers.ray.job import RayJob

OLDEST_RAY = (2, 60)
LEAVE_TIMEOUT_S = 15.0
_POLL_S = 0.1


class _LauncherGoneError(Exception):
    pass


class _LauncherConnection:
    """The socket to the launcher. A thread listens, since a call to Ray may never return."""

    def __init__(self, sock: socket.socket) -> None:
        self.commands: queue.SimpleQueue[DriverCommand] = queue.SimpleQueue()
        self.joined = False
        self._socket = sock
        self._closed = threading.Event()
        threading.Thread(target=self._listen, name="launcher", daemon=True).start()

    def report(self, report: DriverReport) -> None:
        with contextlib.suppress(OSError):
            self._socket.sendall(msgspec.json.encode(report) + b"\n")

    def pause(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise _LauncherGoneError

    def _listen(self) -> None:
        parent, unread = os.getppid(), b""
        with contextlib.suppress(OSError):
            # A process that the parent forked may hold the socket open, so watch the parent too.
            while os.getppid() == parent:
                if select.select([self._socket], [], [], 1.0)[0]:
                    if not (data := self._socket.recv(1 << 16)):
                        break
                    *lines, unread = (unread + data).split(b"\n")
                    for line in lines:
                        self.commands.put(msgspec.json.decode(line, type=DriverCommand))
        self._closed.set()
        time.sleep(LEAVE_TIMEOUT_S if self.joined else 0)
        _kill_process_group()


def _make_job(launcher: _LauncherConnection) -> "RayJob":
    need = "--launcher ray needs Ray {}.{} or newer".format(*OLDEST_RAY)
    fix = "run: pip install --upgrade 'splitserve[ray]'"
    try:
        import ray

        found = ray.__version__
        if tuple(map(int, re.findall(r"\d+", found)[:2])) >= OLDEST_RAY:
            from splitserve.runtime.launchers.ray.job import RayJob

            return RayJob(launcher.report)
    except Exception as error:  # a broken installation may raise anything
        missing = isinstance(error, ModuleNotFoundError) and error.name == "ray"
        cause = str(error).strip().partition("\n")[0]
        state = "not installed" if missing else f"broken ({type(error).__name__}: {cause})"
        raise ConfigError(f"{need}, and Ray is {state}; {fix}") from None
    raise ConfigError(f"{need}, and {found} is installed; {fix}")


def _serve(launcher: _LauncherConnection, job: "RayJob") -> NoReturn:
    while True:
        launcher.pause(_POLL_S)
        job.tick()
        while not launcher.commands.empty():
            match launcher.commands.get():
                case messages.Join(cluster):
                    host = job.join(cluster)
                    launcher.joined = True
                    launcher.report(messages.Joined(host))
                case messages.Launch() as command:
                    job.launch(command)
                case messages.Relaunch(instance):
                    job.relaunch(instance)
                case messages.Kill(instance):
                    job.kill(instance)


def _kill_process_group() -> None:
    """End the process group that this process leads, which holds any cluster that it started."""
    os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    sock = socket.socket(fileno=int(sys.argv[1]))
    sock.set_inheritable(False)
    launcher, job = _LauncherConnection(sock), None
    try:
        job = _make_job(launcher)
        _serve(launcher, job)
    except SplitserveError as error:
        launcher.report(messages.Refused.of(error))
    except _LauncherGoneError:
        pass
    if job and launcher.joined:
        job.leave()
    _kill_process_group()


if __name__ == "__main__":
    main()
