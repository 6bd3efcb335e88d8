"""The limit on blocks that stuck copies may still write. Only a restart frees those."""

from splitserve.core.kv_transfer.loader import KVLoader
from splitserve.core.scheduler.scheduler import Scheduler


class QuarantineLimit:
    def __init__(self, scheduler: Scheduler, loader: KVLoader, patience_s: float) -> None:
        self._scheduler, self._loader, self._patience_s = scheduler, loader, patience_s
        self._full_since: float | None = None

    def check(self, now: float) -> str | None:
        """Why to restart: they have long filled half of the pool, or kept the next request out."""
        kv, held, waiting = self._scheduler.kv, self._loader.quarantined, self._scheduler.waiting
        size = kv.pool.size // kv.dp
        needed = kv.blocks_for([len(waiting[0].tokens) + 1]) if waiting else 0
        if not held or held <= min(size // 2, size - needed):
            self._full_since = None
        elif self._full_since is None:
            self._full_since = now
        elif now - self._full_since >= self._patience_s:
            return f"stalled transfers may still write {held} of its {size} KV blocks"
        return None
