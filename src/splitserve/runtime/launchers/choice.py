"""The launcher and the network that the options ask for."""

import os

from splitserve.config.engine import EngineConfig
from splitserve.config.network import Network, parse_port_range
from splitserve.runtime.launchers.base import Launcher
from splitserve.runtime.launchers.local import LocalLauncher
from splitserve.runtime.launchers.ray.launcher import RayLauncher


def make_launcher(config: EngineConfig) -> Launcher:
    return RayLauncher(config) if config.launcher == "ray" else LocalLauncher(config.threads)


def chosen_host(config: EngineConfig) -> str | None:
    return config.node_ip or os.environ.get("VLLM_HOST_IP")


def worker_network(config: EngineConfig, token: str, default_host: str) -> Network:
    return Network(
        token=token,
        host=chosen_host(config) or default_host,
        port_range=parse_port_range(config.port_range),
        transfer_engine=config.transfer_engine(),
        trust_network=config.trust_network,
    )
