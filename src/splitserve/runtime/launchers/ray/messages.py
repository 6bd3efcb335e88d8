"""What the Ray launcher and its driver process say to each other, one JSON object a line."""

from typing import Literal

import msgspec

from splitserve.errors import ConfigError, ModelError, SplitserveError, WorkerError
from splitserve.protocol.launch import RankId, RankLaunch
from splitserve.runtime.launchers.ray.cluster import Cluster
from splitserve.runtime.resources.cgroups import MemoryLimits


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Join(_Message, frozen=True):
    cluster: Cluster


class Launch(_Message, frozen=True):
    ranks: list[RankLaunch]
    threads: int | None
    ray_timeout: float  # for the cluster to have room
    fewest_pool_tokens: int | None  # to which a pool may shrink to fit its nodes


class Relaunch(_Message, frozen=True):
    instance: str


class Kill(_Message, frozen=True):
    instance: str


class Joined(_Message, frozen=True):
    host: str  # of the driver's node


class Launched(_Message, frozen=True):
    pass


class Progress(_Message, frozen=True):
    text: str


class Exited(_Message, frozen=True):
    rank: RankId
    restarts: int  # of its instance, when this process began
    cause: str


class Prepared(_Message, frozen=True):
    """From an actor to the driver."""

    memory: MemoryLimits  # of its node


class Refused(_Message, frozen=True):
    kind: Literal["config", "model", "worker"]
    text: str

    @classmethod
    def of(cls, error: SplitserveError) -> "Refused":
        if isinstance(error, ConfigError):
            return cls("config", str(error))
        return cls("model" if isinstance(error, ModelError) else "worker", str(error))

    def error(self) -> SplitserveError:
        kinds = {"config": ConfigError, "model": ModelError, "worker": WorkerError}
        return kinds[self.kind](self.text)


Order = Join | Launch | Relaunch | Kill
Report = Joined | Launched | Progress | Exited | Refused
