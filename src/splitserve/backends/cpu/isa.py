"""Which build of the kernels runs. Safe to import when the extension is missing."""

import os

from splitserve.errors import ConfigError

ISA_VARIABLE = "SPLITSERVE_CPU_ISA"


def available_isas() -> tuple[str, ...]:
    """The instruction sets that this CPU can run, the best first. None without the extension."""
    try:
        from splitserve.backends.cpu import _native
    except ImportError:
        return ()
    return tuple(_native.available_isas())


def chosen_isa() -> str:
    available = available_isas()
    if not available:
        raise ConfigError(
            "the native kernels are not built; reinstall splitserve with a C++20 compiler at hand, "
            "or use --backend reference"
        )
    isa = os.environ.get(ISA_VARIABLE) or available[0]
    if isa not in available:
        raise ConfigError(
            f"{ISA_VARIABLE} is {isa!r}, which this CPU can't run; "
            f"unset it, or use one of {', '.join(available)}"
        )
    return isa
