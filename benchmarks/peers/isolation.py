"""Namespaces with no route out, whose processes all end when the benchmark does."""

import os
import shutil
import signal
import socket
import subprocess
from collections.abc import Sequence

import psutil

from splitserve.errors import ConfigError

# vLLM leaves shared memory behind when it is killed, so /dev/shm is private too.
_SET_UP = 'ip link set lo up && mount -t tmpfs tmpfs /dev/shm && exec "$@"'
_GRACE_S = 10


def run_isolated(command: Sequence[str]) -> int:
    """The command is the first process of a PID namespace, so the kernel ends the rest with it.

    It is killed in turn if this process dies, however that happens.
    """
    tools = ("setpriv", "unshare", "mount", "ip")
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        raise ConfigError(f"needs {' and '.join(missing)}, from util-linux and iproute2")
    wrapper = [
        *("setpriv", "--pdeathsig", "KILL", "unshare"),
        *(("--map-root-user",) if os.geteuid() else ()),
        *("--net", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c", _SET_UP, "sh"),
    ]
    trial = subprocess.run([*wrapper, "true"], capture_output=True, text=True)
    if trial.returncode:
        raise ConfigError(f"can't make the namespaces that peers run in: {trial.stderr.strip()}")
    child = subprocess.Popen([*wrapper, *command])
    try:
        return child.wait()
    except KeyboardInterrupt:  # the terminal has told the child too, which prints what it has
        try:
            child.wait(_GRACE_S)
        except (KeyboardInterrupt, subprocess.TimeoutExpired):
            child.kill()
            child.wait()
        return 128 + signal.SIGINT


def require_no_route() -> None:
    if {name for name, state in psutil.net_if_stats().items() if state.isup} != {"lo"}:
        raise ConfigError("peers run only where there is no route out")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
