"""The launcher and the network that the options ask for."""

import os

from splitserve.config.engine import EngineConfig
from splitserve.config.network import Network, parse_port_range
from splitserve.runtime.launchers.base import Launcher
from splitserve.runtime.launchers.local import LocalLauncher
from splitserve.runtime.launchers.ray.launcher import RayLauncher
from splitserve.runtime.resolve_config import fewest_pool_tokens


def make_launcher(config: EngineConfig) -> Launcher:
    if config.launcher == "ray":
        return RayLauncher(
            config.ray_address, config.ray_timeout, config.threads, fewest_pool_tokens(config)
        )
    return LocalLauncher(config.threads)


def chosen_host(config: EngineConfig) -> str | None:
    return config.node_ip or os.environ.get("VLLM_HOST_IP")


def worker_network(config: EngineConfig, token: str, default_host: str) -> Network:
    host = chosen_host(config) or default_host
    ports = parse_port_range(config.port_range)
    return Network(
        token=token,
        host=host,
        ports=ports,
        fabric=config.fabric(),
        trust_network=config.trust_network,
    )
