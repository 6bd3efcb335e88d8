"""One read of a peer's KV, as `PeerStore` keeps it. Each kind says what to ask and what follows."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from splitserve.core.kv_transfer.loader import Load
from splitserve.core.timeouts import Timeouts
from splitserve.protocol.instance_info import InstanceInfo
from splitserve.protocol.messages import Attempt, Claim, Offer, Release


class Failure(NamedTuple):
    reason: str  # one of a few words, for the counters
    cause: str


class Transfer(ABC):
    def __init__(self, attempt: Attempt, load: Load, source: InstanceInfo, now: float) -> None:
        self.attempt, self.load, self.source = attempt, load, source
        self.sequence = load.sequence
        self.heard_at, self.asked_at = now, -math.inf
        self.unverified_since: float | None = now  # None once the KV handshake has passed
        self.offer: Offer | None = None
        self.release: Release | None = None  # set once every byte is here

    @property
    def moving_since(self) -> float | None:
        """Of the pull or the handshake that it waits for."""
        return self.load.copying_since if self.unverified_since is None else self.unverified_since

    @abstractmethod
    def claim(self, token_s: float, now: float) -> Claim | None:
        """None if it is too soon to ask. `token_s` is how fast our pulls have lately been."""

    @abstractmethod
    def accept(self, offer: Offer, now: float) -> Failure | None:
        """Take an offer that is no older than `self.offer`, before it replaces that."""

    @abstractmethod
    def end(self, failure: Failure | None, now: float) -> None:
        """With no failure, every byte is here and the lease was live throughout."""

    def overdue(self, timeouts: Timeouts, now: float) -> Failure | None:
        if now - self.heard_at >= timeouts.lease_s:
            return Failure("unreachable", f"it was silent for {timeouts.lease_s:g} s")
        if (since := self.moving_since) is not None and now - since >= timeouts.transfer_s:
            return Failure("transfer", f"the transfer took over {timeouts.transfer_s:g} s")
        return None

    def to_pull(self) -> Offer | None:
        return self.offer

    def pull_began(self) -> None:  # noqa: B027
        """Its first."""
