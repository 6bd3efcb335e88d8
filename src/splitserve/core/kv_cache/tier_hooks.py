"""What the pool and the scheduler tell and ask the tiers under them, if there are any."""

from typing import Protocol

from splitserve.core.sequence import Sequence


class TierHooks(Protocol):
    def queued(self, sequence: Sequence) -> None:
        """It has come, or has lost its blocks."""

    def stored_tokens(self, sequence: Sequence, dp_rank: int) -> int:
        """That it would not have to compute there."""

    def prepare(self, sequence: Sequence, dp_rank: int) -> bool:
        """Set what it would load there. If True, call `allocated` once it has its blocks."""

    def allocated(self, sequence: Sequence) -> None: ...

    def published(self, sequence: Sequence, before: list[int]) -> None:
        """`before` is what `sequence.published` was."""

    def snapshot_published(self, key: bytes, dp_rank: int) -> None:
        """One on the edge of a block."""

    def released(self, sequence: Sequence) -> None:
        """It is about to give up its blocks."""
