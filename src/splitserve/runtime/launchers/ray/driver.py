"""The Ray launcher's child process, and the only one on the front end's side that imports Ray.

It takes orders on the socket that its argument names. When that closes, or its parent dies, it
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
from splitserve.runtime.launchers.ray.messages import Order, Report

if TYPE_CHECKING:
    from splitserve.runtime.launchers.ray.job import RayJob

OLDEST_RAY = (2, 60)
LEAVE_TIMEOUT_S = 15.0
_POLL_S = 0.1


class _DismissedError(Exception):
    pass


class _Line:
    """The socket to the launcher. A thread listens, since a call to Ray may never return."""

    def __init__(self, sock: socket.socket) -> None:
        self.orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
        self.joined = False
        self._socket = sock
        self._closed = threading.Event()
        threading.Thread(target=self._listen, name="launcher", daemon=True).start()

    def report(self, report: Report) -> None:
        with contextlib.suppress(OSError):
            self._socket.sendall(msgspec.json.encode(report) + b"\n")

    def pause(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise _DismissedError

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
                        self.orders.put(msgspec.json.decode(line, type=Order))
        self._closed.set()
        time.sleep(LEAVE_TIMEOUT_S if self.joined else 0)
        _vanish()


def _make_job(line: _Line) -> "RayJob":
    need = "--launcher ray needs Ray {}.{} or newer".format(*OLDEST_RAY)
    way_out = "run: pip install --upgrade 'splitserve[ray]'"
    try:
        import ray

        found = ray.__version__
        if tuple(map(int, re.findall(r"\d+", found)[:2])) >= OLDEST_RAY:
            from splitserve.runtime.launchers.ray.job import RayJob

            return RayJob(line.report)
    except Exception as error:  # a broken installation may raise anything
        missing = isinstance(error, ModuleNotFoundError) and error.name == "ray"
        cause = str(error).strip().partition("\n")[0]
        state = "not installed" if missing else f"broken ({type(error).__name__}: {cause})"
        raise ConfigError(f"{need}, and Ray is {state}; {way_out}") from None
    raise ConfigError(f"{need}, and {found} is installed; {way_out}")


def _serve(line: _Line, job: "RayJob") -> NoReturn:
    while True:
        line.pause(_POLL_S)
        job.tick()
        while not line.orders.empty():
            match line.orders.get():
                case messages.Join(cluster):
                    host = job.join(cluster)
                    line.joined = True
                    line.report(messages.Joined(host))
                case messages.Launch() as order:
                    job.launch(order)
                case messages.Relaunch(instance):
                    job.relaunch(instance)
                case messages.Kill(instance):
                    job.kill(instance)


def _vanish() -> None:
    """End the process group that this process leads, which holds any cluster that it started."""
    os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    sock = socket.socket(fileno=int(sys.argv[1]))
    sock.set_inheritable(False)
    line, job = _Line(sock), None
    try:
        job = _make_job(line)
        _serve(line, job)
    except SplitserveError as error:
        line.report(messages.Refused.of(error))
    except _DismissedError:
        pass
    if job and line.joined:
        job.leave()
    _vanish()


if __name__ == "__main__":
    main()
