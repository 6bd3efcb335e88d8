"""Finding this machine's GPUs and sharing them out. This process never initialises CUDA."""

import ctypes
import dataclasses
import functools
import importlib.util
import logging
import os
import re
import runpy
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from splitserve.backends.cuda import driver
from splitserve.backends.registry import is_interpreting
from splitserve.config.engine import EngineConfig
from splitserve.config.parallel import Layout
from splitserve.errors import ConfigError

logger = logging.getLogger("splitserve")

_COUNT_TIMEOUT_S = 60.0
_CUDA = "libtorch_cuda.so"


class Gpus(NamedTuple):
    visible: int
    why_none: str = ""
    cuda: tuple[int, int] | None = None  # the newest version that the driver runs


class GpuPlacement(NamedTuple):
    gpu: int  # within `CUDA_VISIBLE_DEVICES`, which the ranks inherit
    sharers: int  # ranks on it, this one included


def can_use_gpu(backend: str) -> bool:
    """Whether `--device auto` means cuda."""
    if backend not in ("auto", "triton") or is_interpreting() or not find_gpus().visible:
        return False
    if backend == "auto" and (missing := missing_software()):
        logger.warning("using the CPU, although there is a GPU: %s", missing)
        return False
    return True


def fitted_to_gpus(config: EngineConfig) -> EngineConfig:
    """`with_default_instances`, for this machine's GPUs."""
    if not _has_default_instances(config) or config.device == "cpu":
        return config
    if config.device == "auto" and config.backend not in ("auto", "triton"):
        return config
    fitted = with_default_instances(config, find_gpus().visible)
    # Without the software it runs on the CPU, if at all.
    return config if fitted is config or missing_software() else fitted


def with_default_instances(config: EngineConfig, gpus: int) -> EngineConfig:
    """Two instances on one GPU would only hold the weights twice, so auto then starts one."""
    if _has_default_instances(config) and 0 < gpus < 2 * config.layout("both").size:
        return dataclasses.replace(config, instances=1)
    return config


def _has_default_instances(config: EngineConfig) -> bool:
    is_unset = config.instances is None and not config.role_flags()
    return is_unset and config.mode == "auto" and config.launcher == "local"


def check_gpus(config: EngineConfig, largest: Layout) -> None:
    if config.backend not in ("auto", "triton"):
        raise ConfigError(f"--backend {config.backend} runs only on a CPU; use --backend triton")
    if config.launcher == "local":  # or the GPUs are the cluster's, and its launcher counts them
        gpus = find_gpus()
        if not gpus.visible:
            raise ConfigError(f"--device cuda needs a GPU: {gpus.why_none}; use --device cpu")
        if largest.size > gpus.visible:
            raise ConfigError(
                f"an instance of {largest} needs {largest.size} GPUs, one for each rank, and this "
                f"machine shows {gpus.visible}; lower the parallel sizes, or use --launcher ray"
            )
        if missing := missing_software():
            raise ConfigError(f"the GPU can't be used: {missing}")
    if is_interpreting():
        raise ConfigError("TRITON_INTERPRET runs kernels on the CPU; unset it, or use --device cpu")


def find_gpus() -> Gpus:
    try:
        ctypes.CDLL(driver.LIBRARY)
    except OSError:
        return Gpus(0, "no NVIDIA driver is installed")
    return _ask_driver(os.environ.get("CUDA_VISIBLE_DEVICES"))


def missing_software() -> str | None:
    """What this Python or the driver lacks to use a GPU, and how to get it."""
    torch = importlib.util.find_spec("torch")
    if not (
        torch and torch.origin and Path(torch.origin).with_name("lib").joinpath(_CUDA).exists()
    ):
        return "this torch is a CPU build; install a CUDA build of it"
    # A driver runs any CUDA of its own major version, and of those before.
    needed, found = _cuda_of_torch(Path(torch.origin)), find_gpus().cuda
    if needed and found and found[0] < needed[0]:
        return (
            f"the NVIDIA driver runs CUDA {found[0]}.{found[1]} at most, and this torch is built "
            f"for CUDA {needed[0]}.{needed[1]}; update the driver, or install a torch for CUDA "
            f"{found[0]}"
        )
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed; install splitserve[cuda]"
    return None


def place_on_gpus(instance_sizes: Sequence[int], gpus: int) -> list[GpuPlacement]:
    """One for each rank, in order. An instance never has two ranks on one GPU."""
    assert max(instance_sizes) <= gpus
    indices = [rank % gpus for rank in range(sum(instance_sizes))]
    sharers = Counter(indices)
    return [GpuPlacement(index, sharers[index]) for index in indices]


def _cuda_of_torch(origin: Path) -> tuple[int, int] | None:
    """`torch.version.cuda`, without the seconds that importing torch takes."""
    cuda = runpy.run_path(str(origin.with_name("version.py"))).get("cuda")
    match = re.match(r"(\d+)\.(\d+)", cuda or "")
    return (int(match[1]), int(match[2])) if match else None


@functools.cache
def _ask_driver(visible: str | None) -> Gpus:
    """In a process of its own. Only the driver knows every form that `visible` may take."""
    command = [sys.executable, "-I", "-S", driver.__file__]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=_COUNT_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return Gpus(0, f"the NVIDIA driver gave no answer in {_COUNT_TIMEOUT_S:g} s")
    if answer.returncode == 0:
        count, version = map(int, answer.stdout.split()[-2:])
        if count:
            return Gpus(count, cuda=(version // 1000, version % 1000 // 10))
    cause = answer.stderr.strip().rpartition("\n")[2] or "the NVIDIA driver finds none"
    return Gpus(0, cause if visible is None else f"{cause}, with CUDA_VISIBLE_DEVICES={visible!r}")
