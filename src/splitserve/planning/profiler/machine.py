"""What hardware this is."""

import contextlib
import platform
import re
import subprocess
import sys
from pathlib import Path

from splitserve.config.device import DeviceName
from splitserve.errors import WorkerError
from splitserve.planning.costs.base import Hardware, LinkSpeed
from splitserve.runtime.resources.cgroups import find_memory
from splitserve.runtime.resources.cpu_placement import find_cores
from splitserve.runtime.resources.gpus import find_gpus

# One machine can't measure these. 5 GB/s is a slow copy, and the networks are 10 and 100 Gbit/s.
_ASSUMED_COPY = LinkSpeed(0.3e-3, 5e9)
_ASSUMED_NETWORK = {"cpu": LinkSpeed(0.5e-3, 1.1e9), "cuda": LinkSpeed(0.1e-3, 11e9)}
_ASK_TORCH = "import torch; p = torch.cuda.get_device_properties(0); print(p.total_memory, p.name)"
_ASK_TIMEOUT_S = 120


def this_machine(device: DeviceName) -> Hardware:
    if device == "cuda":
        devices, (memory_bytes, name) = find_gpus().visible, _first_gpu()
    else:
        devices, memory_bytes = find_cores().usable, find_memory().limit_bytes
        name = f"{devices} core{'s' * (devices > 1)} of {_cpu_name()}"
    return Hardware(
        name=name,
        device=device,
        devices_per_node=devices,
        memory_bytes=memory_bytes,
        within_node=_ASSUMED_COPY,
        between_nodes=_ASSUMED_NETWORK[device],
    )


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1].strip()
    return platform.machine()


def _first_gpu() -> tuple[int, str]:
    """In a process of its own, so that this one holds none of the GPU's memory."""
    command = [sys.executable, "-P", "-c", _ASK_TORCH]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=_ASK_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise WorkerError(f"the GPU gave no answer in {_ASK_TIMEOUT_S} s") from None
    if answer.returncode:
        raise WorkerError(f"the GPU can't be used: {answer.stderr.strip().splitlines()[-1:]}")
    size, _, name = answer.stdout.splitlines()[-1].partition(" ")
    return int(size), name
