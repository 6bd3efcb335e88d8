"""The one way to get a sequence's KV from outside the pool, whichever store holds it.

    save, on lease -> queue for room -> load what our cache lacks, as the store finds it
    -> release the lease -> run.  After any failure, the tokens are computed here instead.

A copy keeps its own references, so blocks that it may still write are not reused: if it is stuck
they are quarantined, while the sequence is computed in others.
"""

import itertools
from dataclasses import dataclass
from typing import Protocol

from splitserve.core.kv_cache.manager import blocks_in
from splitserve.core.scheduler.scheduler import Scheduler
from splitserve.core.sequence import Sequence, SequenceStatus
from splitserve.protocol.messages import Offer
from splitserve.protocol.step import NULL_BLOCK, BlockTables

_TOKENS_TO_TIME = 128  # a smaller copy shows the latency, and not the store's speed


class KVStore(Protocol):
    def lookup(self, load: "Load", now: float) -> Offer | None:
        """Where the blocks of `load.hashes` are, as far as is known. On news, call `advance`."""

    def load(self, load: "Load", copy: int, theirs: BlockTables, ours: BlockTables) -> None:
        """Begin to copy blocks into the pool. Call `copy_done` when nothing more is written."""

    def release(self, load: "Load", error: str | None, now: float) -> None:
        """Nothing more will be loaded. End the lease, and then call `end`."""


@dataclass(slots=True)
class Load:
    sequence: Sequence
    store: KVStore
    tokens: int
    hashes: list[bytes]  # the last may be of a partial block
    blocks_asked: int = 0  # of each table of tokens
    blocks_loaded: int = 0  # of those
    has_begun: bool = False
    has_asked_state: bool = False
    copying_since: float | None = None


class KVLoader:
    def __init__(self, scheduler: Scheduler) -> None:
        self.loads: dict[Sequence, Load] = {}
        self.copies: dict[int, tuple[Load, list[int]]] = {}  # each with the blocks that it writes
        self.token_s: dict[KVStore, float] = {}  # how fast each store's copies have lately been
        self._scheduler, self._kv = scheduler, scheduler.kv
        self._stuck: set[int] = set()
        self._ids = itertools.count()

    @property
    def quarantined(self) -> int:
        return self._kv.pool.count(block for copy in self._stuck for block in self.copies[copy][1])

    def open(self, sequence: Sequence, store: KVStore, tokens: int) -> Load:
        hashes = self._kv.cache.hashes(sequence, tokens)
        self.loads[sequence] = Load(sequence, store, tokens, hashes)
        return self.loads[sequence]

    def open_prefix(self, sequence: Sequence, store: KVStore, tokens: int) -> Load:
        """For a waiting sequence, which will compute whatever follows its first `tokens`."""
        sequence.prefix_to_load = tokens
        return self.open(sequence, store, tokens)

    def advance(self, load: Load, now: float) -> None:
        sequence, offer = load.sequence, load.store.lookup(load, now)
        has_room = sequence.status is SequenceStatus.RECEIVING or sequence.compute_until
        if not (offer and has_room and load.copying_since is None):
            return
        start = max(load.blocks_asked, sequence.hit_tokens // self._kv.config.block_size)
        end, paged = offer.length, self._kv.cache.paged
        wants_state = offer.is_complete and load.tokens > 0 and not load.has_asked_state
        ours = [
            [NULL_BLOCK] * start + table[start:end] if group in paged else table * wants_state
            for group, table in enumerate(sequence.block_tables)
        ]
        if offer.is_complete and end != len(load.hashes):
            load.store.release(load, f"it has {end} of {len(load.hashes)} blocks", now)
        elif blocks := blocks_in(ours):
            self._kv.pool.retain(blocks)
            self.copies[copy := next(self._ids)] = load, blocks
            load.store.load(load, copy, offer.block_tables, ours)
            load.blocks_asked, load.copying_since = end, now
            load.has_begun, load.has_asked_state = True, offer.is_complete
        elif offer.is_complete:
            load.store.release(load, None, now)

    def end(self, load: Load, *, is_loaded: bool, kept: int = 0) -> None:
        """After a failure, its first `kept` tokens are sound, and stay in the prefix cache."""
        sequence = load.sequence
        del self.loads[sequence]
        if sequence.compute_until:
            self._skip_to(sequence, load.tokens if is_loaded else kept)
        elif sequence.prefix_to_load and sequence.status is SequenceStatus.WAITING:
            sequence.prefix_to_load = 0
        else:
            if kept and not is_loaded:
                self._kv.cache.publish(sequence, kept)
            self._scheduler.end_receiving(sequence, load.tokens if is_loaded else None)

    def copy_stuck(self, copy: int, error: str, now: float) -> None:
        """It has failed, but may write until its `copy_done`."""
        self._stuck.add(copy)
        self._go_on(self.copies[copy][0], error, now)

    def copy_done(self, copy: int, error: str | None, now: float) -> None:
        load, blocks = self.copies.pop(copy)
        self._stuck.discard(copy)
        self._kv.pool.release(blocks)
        tokens = len(blocks) * self._kv.config.block_size / len(self._kv.groups)
        if error is None and load.copying_since is not None and tokens >= _TOKENS_TO_TIME:
            self.token_s[load.store] = (now - load.copying_since) / tokens
        self._go_on(load, error, now)

    def _skip_to(self, sequence: Sequence, tokens: int) -> None:
        """It has computed its head, and goes on after the tail that was loaded meanwhile."""
        assert sequence.computed == sequence.compute_until <= tokens
        self._scheduler.count_cached(sequence, sequence.computed, tokens)
        sequence.computed = sequence.scheduled = tokens
        sequence.compute_until = 0
        self._kv.mark_computed(sequence)
        if sequence.gap() <= 1:
            self._scheduler.queue.discard(sequence)

    def _go_on(self, load: Load, error: str | None, now: float) -> None:
        if self.loads.get(load.sequence) is not load:
            return
        load.copying_since = None
        if error is None:
            load.blocks_loaded = load.blocks_asked
            self.advance(load, now)
        else:
            load.store.release(load, error, now)
