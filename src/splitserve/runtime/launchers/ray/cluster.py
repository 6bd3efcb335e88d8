"""Which Ray cluster to use, found without importing Ray."""

import contextlib
import os
import re
import sys
from pathlib import Path

import msgspec

from splitserve.errors import ConfigError

_NO_CLIENT = "run this on one of the cluster's nodes, since the workers connect back to it"


class RayCluster(msgspec.Struct, frozen=True):
    address: str | None  # None: start one
    origin: str = ""  # who named it
    runtime_env: str = "{}"  # JSON

    def __str__(self) -> str:
        if self.address is None:
            return "a new local Ray cluster"
        return f"the Ray cluster at {self.address} (from {self.origin})"


def has_running_cluster() -> bool:
    """Whether RAY_ADDRESS is set, or `ray start` has been run here and its node is still alive."""
    return bool(os.environ.get("RAY_ADDRESS") or _started_here())


def choose_cluster(ray_address: str | None) -> RayCluster:
    if ray_address is not None:
        return _named(ray_address, "--ray-address")
    if session := _session():
        return session
    if address := os.environ.get("RAY_ADDRESS"):
        return _named(address, "RAY_ADDRESS")
    return RayCluster(_started_here(), "`ray start`")


def _named(address: str, origin: str) -> RayCluster:
    address = address.strip()
    if address == "local":
        return RayCluster(None)
    if address == "auto":
        return RayCluster(_started_here() or address, origin)
    if "://" in address:
        raise ConfigError(f"{origin} is the head's HOST:PORT, not {address!r}; {_NO_CLIENT}")
    match = re.fullmatch(r"\S+:([0-9]{1,5})", address)
    if not match or not 1 <= int(match[1]) <= 65535:
        raise ConfigError(f"{origin} is HOST:PORT, auto or local, not {address!r}")
    return RayCluster(address, origin)


def _session() -> RayCluster | None:
    """The cluster that this program has joined by itself."""
    ray = sys.modules.get("ray")
    if ray is None or not hasattr(ray, "is_initialized") or not ray.is_initialized():
        return None
    if ray.util.client.ray.is_connected():
        raise ConfigError(f"this program is a Ray Client; {_NO_CLIENT}")
    context = ray.get_runtime_context()
    return RayCluster(context.gcs_address, "ray.init()", context.get_runtime_env_string() or "{}")


def _started_here() -> str | None:
    temporary = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    try:
        address = Path(temporary, "ray", "ray_current_cluster").read_text().strip()
    except (OSError, ValueError):
        return None
    # That file outlives a crash. An open port would prove little: Ray's default is also Redis's.
    argument = f"--gcs-address={address}".encode()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            program, *arguments = Path("/proc", pid, "cmdline").read_bytes().split(b"\0")
            if program.endswith(b"raylet") and argument in arguments:
                return address
    return None
