"""A producer's finished prompts, kept for a consumer that some other router will ask.

    put, as the first token is drawn -> fetched by the prompt's hash -> released, or expired

The consumer names a prompt only by the hash of its own tokens, so nothing that a proxy passes on
can make it read the KV of another. Its copy counts only once the release is confirmed.
"""

from dataclasses import dataclass

from splitserve.core.commands import InstanceCommand, PeerLink, Send
from splitserve.core.kv_cache.block_pool import BlockPool
from splitserve.core.kv_cache.hashing import hash_prompt
from splitserve.core.scheduler.sequence import Sequence
from splitserve.core.timeouts import Limits, Timeouts
from splitserve.protocol.messages import Attempt, Closed, Fetch, Offer, Release


@dataclass(slots=True)
class _Item:
    id: int
    key: bytes
    blocks: list[int]
    expires_at: float
    holder: Attempt | None = None


class Shelf:
    def __init__(
        self,
        pool: BlockPool,
        limits: Limits,
        timeouts: Timeouts,
        incarnation: int,
        commands: list[InstanceCommand],
    ) -> None:
        self._pool = pool
        self._limits = limits
        self._keep_s = timeouts.lease_s
        self._incarnation = self._next_id = incarnation
        self._commands = commands
        self._items: dict[int, _Item] = {}  # oldest first
        self._held: dict[Attempt, _Item] = {}

    def __len__(self) -> int:
        return len(self._items)

    def put(self, sequence: Sequence, now: float) -> None:
        """All but the last token, which the consumer computes for its logits."""
        request = sequence.request
        blocks = sequence.blocks[: self._limits.blocks_for(len(request.prompt) - 1)]
        self._pool.retain(blocks)
        self._next_id += 1
        item = _Item(self._next_id, hash_prompt(request), blocks, now + self._keep_s)
        self._items[item.id] = item

    def fetch(self, sender: PeerLink, fetch: Fetch, now: float) -> None:
        free = (each for each in self._items.values() if each.key == fetch.key and not each.holder)
        item = self._held.get(fetch.attempt) or next(free, None)
        # A later run at this address may serve another model.
        if item is None or fetch.incarnation != self._incarnation:
            self._commands.append(Send(sender, Closed(fetch.attempt, 0, "missing")))
            return
        item.holder, item.expires_at = fetch.attempt, now + self._keep_s
        self._held[fetch.attempt] = item
        self._commands.append(Send(sender, Offer(fetch.attempt, item.id, item.blocks, None, True)))

    def release(self, sender: PeerLink, release: Release) -> bool:
        """Whether it was one of ours, and still live."""
        item = self._held.get(release.attempt)
        if item is None or item.id != release.lease:
            return False
        self._remove(item)
        self._commands.append(Send(sender, Closed(release.attempt, item.id, "released")))
        return True

    def drop(self, attempt: Attempt) -> None:
        if item := self._held.get(attempt):
            self._remove(item)

    def give_up_youngest(self) -> None:
        if self._items:
            self._remove(next(reversed(self._items.values())))

    def expire(self, now: float) -> int:
        expired = [item for item in self._items.values() if item.expires_at <= now]
        for item in expired:
            self._remove(item)
        return len(expired)

    def _remove(self, item: _Item) -> None:
        del self._items[item.id]
        if item.holder:
            del self._held[item.holder]
        self._pool.release(item.blocks)
