"""The meeting place that a `--join` URL names."""

from splitserve.runtime.discovery.base import InstanceBoard, JoinUrl, RouterBoard
from splitserve.runtime.discovery.http import HttpBoard
from splitserve.spec.errors import ConfigError


def instance_board(url: JoinUrl) -> InstanceBoard:
    if url.scheme == "etcd":
        raise ConfigError("this version can't join through etcd")
    return HttpBoard(url)


def router_board(url: JoinUrl) -> RouterBoard:
    raise ConfigError("this version can't join through etcd")
