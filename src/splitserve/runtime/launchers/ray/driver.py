"""The Ray launcher's child process, and the only one on the front end's side that imports Ray.

It takes commands on the socket that its argument names. When that closes, or its parent dies, it
ends its actors and any cluster that it started.
"""

import asyncio
import contextlib
import os
import re
import signal
import socket
import sys
import threading
import time
from typing import TYPE_CHECKING

import msgspec

from splitserve.errors import ConfigError, SplitserveError
from splitserve.runtime.launchers.ray import messages
from splitserve.runtime.shutdown import wait_for_parent_to_go

if TYPE_CHECKING:
    from splitserve.runtime.launchers.ray.job import RayJob

OLDEST_RAY = (2, 60)
LEAVE_TIMEOUT_S = 15.0
_MAX_COMMAND_BYTES = 1 << 30  # a launch describes the model once for each rank


def _import_job() -> "type[RayJob]":
    need = "--launcher ray needs Ray {}.{} or newer".format(*OLDEST_RAY)
    fix = "run: pip install --upgrade 'splitserve[ray]'"
    try:
        import ray

        found = ray.__version__
        if tuple(map(int, re.findall(r"\d+", found)[:2])) >= OLDEST_RAY:
            from splitserve.runtime.launchers.ray.job import RayJob

            return RayJob
    except Exception as error:  # a broken installation may raise anything
        missing = isinstance(error, ModuleNotFoundError) and error.name == "ray"
        cause = str(error).strip().partition("\n")[0]
        state = "not installed" if missing else f"broken ({type(error).__name__}: {cause})"
        raise ConfigError(f"{need}, and Ray is {state}; {fix}") from None
    raise ConfigError(f"{need}, and {found} is installed; {fix}")


async def _serve(sock: socket.socket, has_joined: threading.Event) -> None:
    reader, writer = await asyncio.open_unix_connection(sock=sock, limit=_MAX_COMMAND_BYTES)

    def report(message: messages.DriverReport) -> None:
        writer.write(msgspec.json.encode(message) + b"\n")

    try:
        async with asyncio.TaskGroup() as tasks:
            job = _import_job()(report, tasks)
            while True:
                match msgspec.json.decode(await reader.readuntil(), type=messages.DriverCommand):
                    case messages.Join(cluster):
                        host = job.join(cluster)
                        has_joined.set()
                        report(messages.Joined(host))
                    case messages.Launch() as command:
                        tasks.create_task(job.launch(command))
                    case messages.Relaunch(instance):
                        job.relaunch(instance)
                    case messages.Kill(instance):
                        job.kill(instance)
    except* (asyncio.IncompleteReadError, ConnectionError):
        pass  # the launcher has gone
    except* SplitserveError as errors:
        report(messages.Refused.of(errors.exceptions[0]))
    if has_joined.is_set():
        job.leave()
    _kill_process_group()


def _end_with_launcher(sock: socket.socket, has_joined: threading.Event) -> None:
    """On a thread, since a call to Ray may never return."""
    wait_for_parent_to_go(sock.fileno())
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RD)  # so that `_serve` leaves the cluster in good order
    time.sleep(LEAVE_TIMEOUT_S if has_joined.is_set() else 0)
    _kill_process_group()


def _kill_process_group() -> None:
    """End the process group that this process leads, which holds any cluster that it started."""
    os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    sock = socket.socket(fileno=int(sys.argv[1]))
    sock.set_inheritable(False)
    has_joined = threading.Event()
    threading.Thread(target=_end_with_launcher, args=(sock, has_joined), daemon=True).start()
    asyncio.run(_serve(sock.dup(), has_joined))


if __name__ == "__main__":
    main()
