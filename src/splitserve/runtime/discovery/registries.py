"""etcd's client is an extra, so it is imported only for a `--join` URL that needs it."""

import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING

from splitserve.errors import ConfigError
from splitserve.runtime.discovery.base import JoinUrl

if TYPE_CHECKING:
    from splitserve.runtime.discovery.etcd import EtcdRegistry, Side


def etcd_registry(
    url: JoinUrl, side: "Side", keep: Callable[[bytes], bool], on_change: Callable[[], None]
) -> "EtcdRegistry":
    if importlib.util.find_spec("aetcd") is None:
        raise ConfigError(f"--join {url} needs the etcd extra: pip install 'splitserve[etcd]'")
    from splitserve.runtime.discovery.etcd import EtcdRegistry

    return EtcdRegistry(url, side, keep, on_change)
