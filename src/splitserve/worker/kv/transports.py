"""Starting a rank's transports."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from splitserve.config.network import LIBRARIES, Network
from splitserve.errors import ConfigError
from splitserve.transport.base import Transport

logger = logging.getLogger("splitserve")
_PoolT = TypeVar("_PoolT")


def open_transports(
    kinds: Mapping[str, Callable[[_PoolT, Network], Transport]],
    names: Sequence[str],
    pool: _PoolT,
    network: Network,
) -> dict[str, Transport]:
    """One name alone was asked for, and must start. Among several, a library may be missing."""
    transports = {}
    for name in names:
        try:
            transports[name] = kinds[name](pool, network)
        except ConfigError as error:
            if name not in LIBRARIES or len(names) == 1:
                raise
            logger.warning("going on without %s: %s", name, error)
    return transports
