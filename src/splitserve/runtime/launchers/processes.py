"""Starting a child process, logging what it prints, and how each notices the other's end."""

import asyncio
import logging
import os
import select
import subprocess
import sys
import time
from typing import Any

from splitserve.errors import WorkerError

logger = logging.getLogger("splitserve")

_MAX_LINE_BYTES = 4096


def spawn(who: object, module: str, *arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            # -m, so that the user's script is not run again. -P keeps their folder off the path.
            [sys.executable, "-P", "-m", module, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,  # Ctrl-C is the front end's to handle
            **options,
        )
    except OSError as error:
        raise WorkerError(f"{who} could not be started: {error}") from None


def log_output(who: object, process: subprocess.Popen[bytes]) -> str:
    """Blocks until the output ends, and returns its last line."""
    assert process.stdout is not None
    last_line = ""
    with process.stdout:
        while line := process.stdout.readline(_MAX_LINE_BYTES):
            if text := line.decode(errors="replace").rstrip():
                logger.warning("%s: %s", who, text)
                last_line = text
    return last_line


async def reap(processes: list[subprocess.Popen[bytes]], timeout_s: float = 10.0) -> None:
    deadline = time.monotonic() + timeout_s
    for process in processes:
        while process.poll() is None and time.monotonic() < deadline:
            await asyncio.sleep(0.005)


def wait_for_parent_to_go(fd: int) -> None:
    """In the child. Blocks until the parent closes its end of that pipe or socket, or dies."""
    parent, hang_up = os.getppid(), select.poll()
    hang_up.register(fd, select.POLLRDHUP)
    # A process that the parent forked may hold it open, so watch the parent too.
    while os.getppid() == parent and not hang_up.poll(1000):
        pass
