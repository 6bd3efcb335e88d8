"""The GPUs, opened as a rank opens them, and which of them can read each other's memory."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from splitserve.backends.registry import is_interpreting
from splitserve.config.engine import EngineConfig
from splitserve.doctor.results import CheckResult, count, fail, from_error, gib, ok, skip, warn
from splitserve.errors import ConfigError
from splitserve.protocol.instance_info import GpuReach
from splitserve.runtime.resources.gpus import find_gpus, missing_software

if TYPE_CHECKING:
    from splitserve.backends.cuda.gpu import Gpu

CHECK_DRIVER = "see what nvidia-smi says, and that the driver is new enough for this torch's CUDA"


def gpus_are_usable(config: EngineConfig) -> bool:
    return config.device != "cpu" and not _why_unusable() and bool(find_gpus().visible)


def check_gpus(config: EngineConfig) -> Iterator[CheckResult]:
    name, is_needed = "gpus", config.device == "cuda"
    if config.device == "cpu":
        yield skip(name, "--device cpu uses none")
        return
    gpus = find_gpus()
    if not gpus.visible and is_needed:
        fix = "install NVIDIA's driver and check CUDA_VISIBLE_DEVICES, or use --device cpu"
        yield fail(name, f"--device cuda needs a GPU: {gpus.why_none}", fix)
    elif not gpus.visible:
        yield skip(name, f"none, so models run on the CPU: {gpus.why_none}")
    elif why := _why_unusable():
        detail = f"{count(gpus.visible, 'GPU')} would go unused: {why}"
        yield from_error(name, detail, CHECK_DRIVER, is_needed=is_needed)
    else:
        yield from _check_each(gpus.visible)


def _why_unusable() -> str | None:
    if is_interpreting():
        return "TRITON_INTERPRET runs kernels on the CPU; unset it"
    return missing_software()


def _check_each(visible: int) -> Iterator[CheckResult]:
    from splitserve.backends.cuda.gpu import Gpu

    reaches: dict[int, GpuReach] = {}
    for index in range(visible):
        try:
            gpu = Gpu(index)
            result = _check_one(index, gpu)
        except ConfigError as error:
            yield from_error(f"gpu {index}", error, CHECK_DRIVER)
        except (RuntimeError, OSError) as error:
            yield fail(f"gpu {index}", str(error).partition("\n")[0], CHECK_DRIVER)
        else:
            assert gpu.reach is not None
            reaches[index] = gpu.reach
            yield result
    if len(reaches) > 1:
        yield _peer_access(reaches)


def _check_one(index: int, gpu: "Gpu") -> CheckResult:
    import torch

    name, memory = f"gpu {index}", gpu.memory()
    detail = f"{torch.cuda.get_device_name(index)}, {gib(memory.free_bytes)} free of "
    detail += gib(memory.total_bytes)
    if torch.arange(1024, device=gpu.place).sum().item() != 1023 * 512:
        return fail(name, f"{detail}: it got a sum wrong", CHECK_DRIVER)
    if memory.free_bytes < EngineConfig.gpu_memory_utilization * memory.total_bytes:
        fix = "stop what else uses it (nvidia-smi lists that), or lower --gpu-memory-utilization"
        return warn(name, f"{detail}, which is less than a server takes by default", fix)
    return ok(name, detail)


def _peer_access(reaches: dict[int, GpuReach]) -> CheckResult:
    cut = {
        (min(ours, theirs), max(ours, theirs))
        for ours, reach in reaches.items()
        for theirs, other in reaches.items()
        if other.id in reach.out_of_reach
    }
    if not cut:
        return ok("peer access", f"each of {len(reaches)} GPUs can map every other's memory")
    return warn(
        "peer access",
        f"none between GPUs {', '.join(f'{a}-{b}' for a, b in sorted(cut))}, so their KV is "
        "staged through host memory",
        "choose GPUs that `nvidia-smi topo -p2p r` shows as OK, with CUDA_VISIBLE_DEVICES",
    )
