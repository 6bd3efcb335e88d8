"""Starting a rank's transports."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from splitserve.config.network import LIBRARIES, Network
from splitserve.errors import ConfigError
from splitserve.transport.base import Pool, Transport
from splitserve.transport.cuda_ipc import CudaIpcTransport
from splitserve.transport.memory import HostPool
from splitserve.transport.shm import ShmTransport
from splitserve.transport.staged_shm import StagedShmTransport
from splitserve.transport.tcp import TcpTransport
from splitserve.transport.transfer_engines.base import TransferEngineTransport
from splitserve.transport.transfer_engines.mooncake import Mooncake
from splitserve.transport.transfer_engines.nixl import Nixl

logger = logging.getLogger("splitserve")


def _shm(pool: Pool, network: Network) -> Transport:
    if isinstance(pool, HostPool):
        return ShmTransport(pool, network)
    return StagedShmTransport(pool, network)


TRANSPORTS: dict[str, Callable[[Any, Network], Transport]] = {
    "cuda-ipc": CudaIpcTransport,
    "shm": _shm,
    "nixl": lambda pool, network: TransferEngineTransport(pool, network, Nixl(network)),
    "mooncake": lambda pool, network: TransferEngineTransport(pool, network, Mooncake(network)),
    "tcp": TcpTransport,
}


def open_transports(names: Sequence[str], pool: Pool, network: Network) -> dict[str, Transport]:
    """One name alone was asked for, and must start. Among several, a library may be missing."""
    transports = {}
    for name in names:
        try:
            transports[name] = TRANSPORTS[name](pool, network)
        except ConfigError as error:
            if name not in LIBRARIES or len(names) == 1:
                raise
            logger.warning("going on without %s: %s", name, error)
    return transports
