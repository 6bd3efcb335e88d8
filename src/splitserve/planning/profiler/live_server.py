"""`splitserve serve` as a child process, on a loopback port and under a key of its own."""

import asyncio
import contextlib
import os
import re
import secrets
import sys
import time
from dataclasses import replace
from pathlib import Path

from splitserve.bench.load.http import Endpoint
from splitserve.bench.load.target import Target, find_target
from splitserve.config.engine import EngineConfig
from splitserve.errors import WorkerError
from splitserve.protocol.step_log import STEP_LOG_VARIABLE

# The server exits when our end of its standard input closes, even if we were killed.
_SERVE_WHILE_WANTED = (
    "import os, runpy, threading; "
    "threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start(); "
    "runpy.run_module('splitserve', run_name='__main__')"
)
_READY = re.compile(r"ready in .* at (http://\S+)$")
_START_SLACK_S = 60.0  # on top of its own --startup-timeout, whose error says more
_EXIT_TIMEOUT_S = 15.0
_LINE_BYTES = 1 << 20


class LiveServer:
    """Whether `start` returns or fails, `close` must follow."""

    def __init__(self, config: EngineConfig, step_log: Path) -> None:
        # A random prompt's answer repeats itself, and its drafts would be nearly all right.
        self._config = replace(config, speculation=False, speculative_config=None)
        self._step_log = step_log
        self._process: asyncio.subprocess.Process | None = None
        self._drain: asyncio.Task[bytes] | None = None

    async def start(self) -> Target:
        key = secrets.token_hex(16)
        ours = {"SPLITSERVE_API_KEY": key, STEP_LOG_VARIABLE: str(self._step_log)}
        self._process = process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", _SERVE_WHILE_WANTED),
            *("serve", "--port=0", f"--model={self._config.model}", *self._config.flags()),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env=os.environ | ours,
            start_new_session=True,  # Ctrl-C is ours to handle
            limit=_LINE_BYTES,
        )
        assert process.stdout is not None
        timeout_s = self._config.startup_timeout + _START_SLACK_S
        try:
            async with asyncio.timeout(timeout_s):
                url = await _url_once_ready(process.stdout)
        except TimeoutError:
            raise WorkerError(
                f"`serve` (pid {process.pid}) was not ready after {timeout_s:g} s; "
                "raise --startup-timeout"
            ) from None
        self._drain = asyncio.create_task(process.stdout.read())
        return await find_target(Endpoint.parse(url, key), timeout_s=self._config.step_timeout)

    def front_end_s(self) -> float:
        """The core time that the front end has used so far."""
        assert self._process is not None
        try:
            # Linux's name for another process's CPU clock, as clock_getcpuclockid gives it.
            return time.clock_gettime(~self._process.pid << 3 | 2)
        except OSError:
            raise WorkerError("`serve` ended while it was being measured") from None

    async def close(self) -> None:
        if (process := self._process) is None:
            return
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
            try:
                await asyncio.wait_for(process.wait(), _EXIT_TIMEOUT_S)
            except TimeoutError:
                process.kill()
        if self._drain:
            self._drain.cancel()


async def _url_once_ready(output: asyncio.StreamReader) -> str:
    last = "it said nothing"
    while line := await output.readline():
        last = line.decode(errors="replace").strip() or last
        if ready := _READY.search(last):
            return ready[1]
    raise WorkerError(f"`serve` did not start: {last.removeprefix('splitserve: error: ')}")
