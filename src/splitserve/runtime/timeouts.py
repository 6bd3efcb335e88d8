"""How long each party waits for another. The one that can best name a cause gives up first."""

from splitserve.core.settings import Timeouts
from splitserve.spec.config import EngineConfig
from splitserve.spec.ranks import InstanceSettings


def router_timeouts(config: EngineConfig) -> Timeouts:
    return Timeouts(silence_s=config.worker_timeout + 1, stranded_s=config.failover_timeout)


def instance_timeouts(settings: InstanceSettings) -> Timeouts:
    lease_s = 1.5 * settings.worker_timeout_s + 2
    return Timeouts(lease_s=lease_s, transfer_s=2 * lease_s)
