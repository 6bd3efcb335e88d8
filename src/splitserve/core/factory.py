"""From settings to a core. The live engine and the simulator both build theirs here."""

from splitserve.config.engine import EngineConfig
from splitserve.config.slo import SLOConfig
from splitserve.core.instance import Instance
from splitserve.core.router.auto_policy import AutoPolicy
from splitserve.core.router.dispatcher import Dispatcher
from splitserve.core.router.policies import CacheAware, Policy, RoundRobin
from splitserve.core.timeouts import Limits, Timeouts
from splitserve.protocol.launch import InstanceConfig

POLL_S = 0.25  # how often a router ticks its dispatcher
MAX_DELAY_TTFTS = 3.0  # how much later than in order of arrival a first token may come


def make_dispatcher(config: EngineConfig) -> Dispatcher:
    objectives = SLOConfig(config.ttft_slo, config.tpot_slo)
    round_robin = config.routing == "round-robin"
    policy: Policy = RoundRobin() if round_robin else CacheAware()
    if config.mode == "auto":
        policy = AutoPolicy(objectives, round_robin=round_robin)
    return Dispatcher(
        policy,
        router_timeouts(config),
        hands_off=config.mode != "colocated",
        aims_at=objectives if config.mode == "auto" else None,
        shed_past=objectives if config.shed_late else None,
        max_delay_s=MAX_DELAY_TTFTS * config.ttft_slo,
    )


def make_instance(settings: InstanceConfig, num_blocks: int, incarnation: int) -> Instance:
    return Instance(instance_limits(settings, num_blocks), instance_timeouts(settings), incarnation)


def instance_limits(settings: InstanceConfig, num_blocks: int) -> Limits:
    return Limits(
        num_blocks=num_blocks,
        block_size=settings.cache.block_size,
        max_num_batched_tokens=settings.scheduler.max_num_batched_tokens,
        max_num_seqs=settings.scheduler.max_num_seqs,
        max_context_tokens=settings.scheduler.max_context_tokens,
        swap_blocks=settings.cache.swap_blocks,
        stages=settings.layout.pp,
        prefix_caching=settings.cache.enable_prefix_caching,
        look_ahead=settings.on_device and settings.layout.pp == 1,
    )


# Of those who wait for each other, the one that can best name a cause gives up first.


def router_timeouts(config: EngineConfig) -> Timeouts:
    return Timeouts(
        silence_s=config.worker_timeout + 1,
        stranded_s=config.failover_timeout,
        stall_s=config.stall_timeout,
    )


def instance_timeouts(settings: InstanceConfig) -> Timeouts:
    lease_s = 1.5 * settings.timeouts.worker_timeout + 2
    return Timeouts(lease_s=lease_s, transfer_s=2 * lease_s)
