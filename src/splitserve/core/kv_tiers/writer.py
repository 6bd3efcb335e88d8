"""Writing blocks to the tiers, behind the steps.

    published in the pool -> in each tier's backlog -> copied to the host pool -> written to a store

No block of the pool is held for this, so it never delays an admission or a step. A copy is thrown
away if its source was reused meanwhile, and an entry is dropped if it is gone when its turn comes.
"""

from collections import OrderedDict
from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import NamedTuple

from splitserve.core.kv_tiers.host_cache import Entry, HostCache, flat
from splitserve.core.kv_tiers.tier import Operations, Store, TierCounters
from splitserve.core.scheduler.scheduler import Scheduler
from splitserve.protocol.kv_store import CopyKV, StoreDone, StoreEntry, WriteKV
from splitserve.protocol.step import BlockTables

# Shares of the host pool. The second is all that one stuck store's writes can hold.
_COPYING = 1 / 4
_WRITING = 1 / 8
_COPY_ENTRIES = 256  # in flight, so that a load is not long behind them
_WRITE_ENTRIES = 64  # in one command
# Each command wakes threads that take time from the steps, so a busy instance gathers entries.
_GATHERED_ENTRIES = 32
_GATHERED = 1 / 32  # of the pool, so that none is evicted meanwhile
_GATHERING_S = 0.5


class _Copy(NamedTuple):
    sources: list[int]
    generations: list[int]
    targets: BlockTables


class Writer:
    def __init__(
        self,
        scheduler: Scheduler,
        host: HostCache,
        stores: list[Store],
        operations: Operations,
        ram_counters: TierCounters,
    ) -> None:
        self.block_bytes = 0.0  # as the ranks report it
        self._scheduler, self._pool, self._host = scheduler, scheduler.kv.pool, host
        self._operations, self._ram_counters = operations, ram_counters
        self._has_ram = scheduler.kv.config.ram_blocks > 0
        self._for_ram: OrderedDict[Entry, None] = OrderedDict()
        self._backlogs: dict[Store, OrderedDict[Entry, None]] = {s: OrderedDict() for s in stores}
        self._writing: set[tuple[Store, Entry]] = set()
        self._copying: set[Entry] = set()
        self._copying_blocks = 0
        self._unsent: dict[Entry, _Copy] = {}
        self._unwritten: set[int] = set()
        self._due_at: float | None = None  # None while there is no backlog

    def offer(self, entries: list[Entry], *, is_reuse: bool = False) -> None:
        """Entries of one prefix that are in the pool, the first block first."""
        if self._has_ram:
            missing = self._host.touch(entries) if is_reuse else entries
            self._add(self._for_ram, missing, self._ram_counters)
        for store, backlog in self._backlogs.items():
            new = (e for e in entries if e not in store and (store, e) not in self._writing)
            self._add(backlog, new, store.counters)

    def is_busy(self, now: float) -> bool:
        """With a store that is not paused."""
        stores = (store for store, backlog in self._backlogs.items() if backlog or store.writing)
        return any(not store.writes.is_paused(now) for store in stores)

    def advance(self, now: float) -> None:
        if not self._is_due(now):
            return
        self._unwritten = self._scheduler.unwritten()
        for store, backlog in self._backlogs.items():
            while backlog and not store.writes.is_paused(now) and self._write(store, backlog):
                pass
        while self._for_ram:
            entry = next(iter(self._for_ram))
            if self._host.find(entry) is None and not self._stage(entry):
                if self._host.find(entry, self._pool):
                    break
                self._ram_counters.dropped_blocks += 1
            del self._for_ram[entry]
        if copies := self._unsent:
            self._unsent = {}
            pairs = [
                pair
                for each in copies.values()
                for pair in zip(each.sources, flat(each.targets), strict=True)
            ]
            command = CopyKV(next(self._operations.ids), True, pairs)
            self._operations.start(command, partial(self._copied, copies))
        if not (self._for_ram or any(self._backlogs.values())):
            self._due_at = None

    def _is_due(self, now: float) -> bool:
        """Once it is, it stays so until every backlog is empty."""
        if not (waiting := max(map(len, (self._for_ram, *self._backlogs.values())))):
            return False
        enough = min(_GATHERED_ENTRIES, _GATHERED * self._pool.size / self._pool.groups)
        if waiting >= enough or not self._scheduler.running:
            self._due_at = now
        elif self._due_at is None:
            self._due_at = now + _GATHERING_S
        return self._due_at <= now

    def _add(
        self, backlog: OrderedDict[Entry, None], entries: Iterable[Entry], counters: TierCounters
    ) -> None:
        backlog.update(dict.fromkeys(entries))
        while len(backlog) > self._pool.size + self._host.pool.size:  # so some are in neither
            backlog.popitem(last=False)
            counters.dropped_blocks += 1

    def _write(self, store: Store, backlog: OrderedDict[Entry, None]) -> bool:
        """Write what is next and in the host pool, and stage the rest. Whether any has gone."""
        room, before = self._host.share(_WRITING) - store.writing, len(backlog)
        ready: dict[Entry, BlockTables] = {}
        for entry in list(islice(backlog, _WRITE_ENTRIES if room > 0 else 0)):
            if room <= 0:
                break
            if entry in store:
                del backlog[entry]
                continue
            if tables := self._host.find(entry):
                self._host.pool.retain(flat(tables))
                ready[entry] = tables
                del backlog[entry]
            elif not self._stage(entry):
                if self._host.find(entry, self._pool):
                    break
                del backlog[entry]
                store.counters.dropped_blocks += 1
                continue
            room -= self._host.size(entry)
        if ready:
            store.writing += sum(map(self._host.size, ready))
            self._writing.update((store, entry) for entry in ready)
            entries = [StoreEntry(entry.hash, tables) for entry, tables in ready.items()]
            command = WriteKV(next(self._operations.ids), store.name, entries)
            self._operations.start(command, partial(self._written, store, ready))
        return len(backlog) < before

    def _stage(self, entry: Entry) -> bool:
        """Whether it is on its way from the pool to the host pool."""
        if entry in self._copying:
            return True
        if len(self._copying) >= _COPY_ENTRIES or self._copying_blocks >= self._host.share(
            _COPYING
        ):
            return False
        sources = flat(self._host.find(entry, self._pool) or [])
        if not sources or not self._unwritten.isdisjoint(sources):
            return False
        if (targets := self._host.allocate(entry)) is None:
            return False
        self._unsent[entry] = _Copy(sources, list(map(self._pool.generation, sources)), targets)
        self._copying.add(entry)
        self._copying_blocks += len(sources)
        return True

    def _copied(self, copies: dict[Entry, _Copy], done: StoreDone, now: float) -> None:
        blocks = sum([len(each.sources) for each in copies.values()])
        self._copying -= copies.keys()
        self._copying_blocks -= blocks
        if done.error is None:
            self.block_bytes = done.size_bytes / blocks
            self._ram_counters.written_bytes += done.size_bytes
        else:
            self._ram_counters.errors += 1
        for entry, (sources, generations, targets) in reversed(copies.items()):
            if done.error is None and list(map(self._pool.generation, sources)) == generations:
                self._host.publish(entry, targets)
            else:
                self._ram_counters.dropped_blocks += 1
                for store, backlog in self._backlogs.items():  # or a failing copy would repeat
                    store.counters.dropped_blocks += backlog.pop(entry, 0) is None
            self._host.pool.release(flat(targets))

    def _written(
        self, store: Store, entries: dict[Entry, BlockTables], done: StoreDone, now: float
    ) -> None:
        store.answered(done)
        if done.error is None:
            store.writes.succeeded()
            store.counters.written_bytes += done.size_bytes
        else:
            store.writes.failed(done.error, now)
        for entry, tables in reversed(entries.items()):
            self._writing.remove((store, entry))
            store.writing -= self._host.size(entry)
            store.learn(entry.kind, entry.hash, is_stored=done.error is None)
            self._host.pool.release(flat(tables))
