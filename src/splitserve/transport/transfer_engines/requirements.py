"""What Mooncake and NIXL need of a machine. Whatever is missing is refused by name."""

import importlib
import importlib.util
import os
from pathlib import Path
from types import ModuleType

from splitserve.config.network import TransferEngineConfig
from splitserve.errors import ConfigError

_MODULES = {"mooncake": ("mooncake",), "nixl": ("nixl_cu12", "nixl_cu13")}
_RDMA_DEVICES = Path("/sys/class/infiniband")
_VERBS_DEVICES = Path("/sys/class/infiniband_verbs")
_DEVICE_FILES = Path("/dev/infiniband")
_NETWORK_DEVICES = Path("/proc/self/net/dev")


def exposure(name: str) -> str:
    return (
        f"{name} listens on every interface and checks no token: whoever can reach this machine "
        "can read and write its KV; keep it on a network that you trust"
    )


def check_library(name: str, config: TransferEngineConfig, flag: str = "") -> str:
    """Returns the name of its package, which it does not import. `flag` is what asks for it."""
    package = next(filter(importlib.util.find_spec, _MODULES[name]), None)
    if package is None:
        flag = flag or f"--transport {name}"
        raise ConfigError(f"{flag} needs the {name} extra: pip install 'splitserve[{name}]'")
    if config.transfer_protocol == "rdma":
        _check_rdma(config.transfer_device)
    elif config.transfer_device and name == "nixl":
        lines = _NETWORK_DEVICES.read_text().splitlines()[2:]
        _check_present(
            config.transfer_device,
            [line.partition(":")[0].strip() for line in lines],
            "network",
        )
    return package


def import_library(
    name: str, config: TransferEngineConfig, submodule: str = "", flag: str = ""
) -> ModuleType:
    package = check_library(name, config, flag)
    try:
        return importlib.import_module(package + submodule)
    except ImportError as error:
        fix = (
            "install Debian's libibverbs1, or your system's rdma-core"
            if "libibverbs" in str(error)
            else "install the build that suits this machine; see docs/transports.md"
        )
        raise ConfigError(f"{package} can't be loaded ({error}); {fix}") from None


def _check_rdma(wanted: tuple[str, ...]) -> None:
    present = sorted(path.name for path in _RDMA_DEVICES.glob("*"))
    if not present:
        raise ConfigError(
            f"the protocol rdma needs an RDMA device{' named ' if wanted else ''}"
            f"{', '.join(wanted)}, and {_RDMA_DEVICES} lists none; install rdma-core and the "
            "card's driver, or use the protocol tcp"
        )
    names = tuple(name.partition(":")[0] for name in wanted)
    _check_present(names, present, "RDMA")
    # A container sees its host's cards in sysfs, whether or not it was given them.
    obstacles = {name: why for name in names or present if (why := _why_not_openable(name))}
    if obstacles and (names or len(obstacles) == len(present)):
        name, why = next(iter(obstacles.items()))
        raise ConfigError(
            f"the RDMA device {name} can't be opened ({why}); load the ib_uverbs module and give "
            f"this process {_DEVICE_FILES}, or use the protocol tcp"
        )


def _why_not_openable(name: str) -> str | None:
    for link in _VERBS_DEVICES.glob("uverbs*/ibdev"):
        if link.read_text().strip() == name:
            try:
                os.close(os.open(_DEVICE_FILES / link.parent.name, os.O_RDWR))
            except OSError as error:
                return f"{error.filename}: {error.strerror}"
            return None
    return f"{_VERBS_DEVICES} does not list it"


def _check_present(wanted: tuple[str, ...], present: list[str], kind: str) -> None:
    for name in wanted:
        if name not in present:
            raise ConfigError(
                f"there is no {kind} device {name!r}; use one of {', '.join(present)}"
            )
