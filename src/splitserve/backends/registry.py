"""Choosing a back end, without importing any."""

import importlib.util
import logging
import os

from splitserve.backends.cpu.isa import chosen_isa, why_no_kernels
from splitserve.backends.cpu.limits import check_supported
from splitserve.config.device import BackendName
from splitserve.errors import ConfigError
from splitserve.models.spec import ModelSpec

logger = logging.getLogger("splitserve")


def is_interpreting() -> bool:
    """Whether Triton will run its kernels in Python, on the CPU."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def choose_cpu_backend(wanted: str, model: ModelSpec, block_size: int) -> BackendName:
    """One that is asked for by name is refused if it can't be had. Only `auto` falls back."""
    if wanted == "reference":
        return "reference"
    if wanted == "triton":
        if not is_interpreting():
            raise ConfigError(
                "--backend triton needs a GPU; use --backend native, or set TRITON_INTERPRET=1 to "
                "test its kernels on a CPU"
            )
        if importlib.util.find_spec("triton") is None:
            raise ConfigError("Triton is not installed; install splitserve[cuda]")
        return "triton"
    if not (missing := why_no_kernels()):
        chosen_isa()  # a bad `SPLITSERVE_CPU_ISA` is refused even under `auto`
    try:
        if missing:
            raise ConfigError(missing)
        check_supported(model, block_size)
    except ConfigError as error:
        if wanted == "native":
            raise
        logger.warning("using the reference back end, which is several times slower: %s", error)
        return "reference"
    return "native"
