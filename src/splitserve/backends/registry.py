"""Choosing a back end, without importing any."""

import importlib.util
import logging
import os

from splitserve.backends.cpu.isa import chosen_isa, why_no_kernels
from splitserve.config.device import BackendName
from splitserve.errors import ConfigError
from splitserve.models.spec import ModelSpec

logger = logging.getLogger("splitserve")

# Of the native kernels. `csrc/program.cpp` enforces the same limits.
_MAX_HEAD_DIM = 256
_MIN_PAGE_KEY_VALUES = 32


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
    if not (why := why_no_kernels()):
        chosen_isa()  # a bad `SPLITSERVE_CPU_ISA` is refused even under `auto`
        if not (why := _why_unsupported(model, block_size)):
            return "native"
    if wanted == "native":
        raise ConfigError(why)
    logger.warning("using the reference back end, which is several times slower: %s", why)
    return "reference"


def _why_unsupported(model: ModelSpec, block_size: int) -> str | None:
    for head_dim in {group.spec.head_dim for group in model.cache_groups}:
        if head_dim % 2 or head_dim > _MAX_HEAD_DIM:
            return (
                f"the native back end needs an even head size of at most {_MAX_HEAD_DIM}, and this "
                f"model's is {head_dim}; use --backend reference"
            )
        smallest = 2 * -(-_MIN_PAGE_KEY_VALUES // (2 * head_dim))
        if block_size % 2 or block_size < smallest:
            return (
                f"the native back end needs an even --block-size of at least {smallest}, not "
                f"{block_size}; multiples of 16 are the fastest"
            )
    return None
