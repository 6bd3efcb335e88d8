"""The interface that every launcher implements."""

from collections.abc import Callable
from typing import Protocol

from splitserve.protocol.launch import RankId, RankLaunch

# Called on the loop when a rank's process has gone, with what happened: "was killed by SIGKILL".
OnExit = Callable[[RankId, str], None]


class Launcher(Protocol):
    async def connect(self) -> str:
        """Get ready, and return the address at which ranks can reach this process."""

    async def launch(self, launches: list[RankLaunch], on_exit: OnExit) -> None:
        """Give each rank its host and cores, and start `rank.main.run_rank` there."""

    async def relaunch(self, instance: str) -> None:
        """Start a killed instance's ranks again. No exit of the old ones is reported after this."""

    def kill(self, instance: str) -> None:
        """End an instance's ranks, even frozen ones."""

    async def close(self) -> None:
        """End every rank, and wait until they have gone."""
