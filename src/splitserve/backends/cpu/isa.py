"""Which build of the kernels runs, or why none can. Safe to import without the extension."""

import importlib
import importlib.resources
import os

from splitserve.errors import ConfigError

ISA_VARIABLE = "SPLITSERVE_CPU_ISA"

_PACKAGE = "splitserve.backends.cpu"
_NOTE = "why_not_built.txt"  # CMakeLists.txt leaves it in the extension's place
# Or pip would reuse the wheel that it built the first time.
_REINSTALL = "repeat the pip install with --force-reinstall --no-deps --no-cache-dir"


def why_no_kernels() -> str | None:
    """The cause and its fix, in a line. None if the extension loads."""
    try:
        importlib.import_module(f"{_PACKAGE}._native")
    except ModuleNotFoundError:
        note = importlib.resources.files(_PACKAGE) / _NOTE
        cause = f" ({note.read_bytes().decode(errors='replace')})" if note.is_file() else ""
        return (
            f"the native kernels are not built{cause}; install GCC 11 or newer, CMake and Python's "
            f"headers, as with `apt install g++ cmake python3-dev`, and {_REINSTALL}"
        )
    except ImportError as error:
        return (
            f"the native kernels don't load ({error}); to build them for this system, "
            f"{_REINSTALL}, from the sdist or a clone"
        )
    return None


def available_isas() -> tuple[str, ...]:
    """The instruction sets that this CPU can run, the best first. Empty without the extension."""
    if why_no_kernels():
        return ()
    from splitserve.backends.cpu import _native

    return tuple(_native.available_isas())


def chosen_isa() -> str:
    if why := why_no_kernels():
        raise ConfigError(why)
    available = available_isas()
    isa = os.environ.get(ISA_VARIABLE) or available[0]
    if isa not in available:
        raise ConfigError(
            f"{ISA_VARIABLE} is {isa!r}, which this CPU can't run; "
            f"unset it, or use one of {', '.join(available)}"
        )
    return isa
