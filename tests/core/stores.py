"""The tiers of the simulated world: stores that all nodes share, and a node's copies to and fro.

A command reads its blocks at one moment and writes at a later one, with junk there meanwhile. So a
block that is used too soon, or reused too soon, shows as a wrong token.
"""

from collections import Counter, OrderedDict

from splitserve.protocol.kv_store import CopyKV, LookupKV, ReadKV, StoreDone

TORN = "torn"


class SharedStore:
    """It outlives the nodes. An entry says nothing of groups, so any layout can read it."""

    def __init__(self):
        self.entries = OrderedDict()  # by cache spec and hash, the least recently used first
        self.entry_s, self.lookup_s = 0.0001, 0.001
        self.capacity, self.evicts = 10**6, True  # if it does not evict, it is a full disk
        self.dead_until = self.busy_until = 0.0
        self.writes = Counter()

    def die(self, until):
        self.dead_until = until

    def put(self, key, contents):
        if key in self.entries:
            return True
        if len(self.entries) >= self.capacity:
            if not self.evicts:
                return False
            self.entries.popitem(last=False)
        self.entries[key] = contents
        return True


class TierRanks:
    def __init__(self, node):
        self.node, self.world, self.groups = node, node.world, node.core.kv.groups
        self.junk = ["junk"] * node.limits.block_size
        self.copy_s = 0.004  # at most
        self.heads = 0  # loads made beside the computing of a head

    def start(self, command):
        world = self.world
        if isinstance(command, CopyKV):
            self.start_copy(command)
            return
        store = world.stores[command.store]
        if isinstance(command, LookupKV):
            work, done_at = self.look_up, world.now + store.lookup_s
        else:
            work = self.read if isinstance(command, ReadKV) else self.write
            done_at = world.now + store.entry_s * len(command.entries)
        if isinstance(command, ReadKV):
            done_at = store.busy_until = done_at + max(0, store.busy_until - world.now)
            for block in (b for each in command.entries for table in each.blocks for b in table):
                self.node.host[block] = self.junk
        if world.happens(world.faults.store_stuck):
            done_at += world.random.uniform(1, world.stuck_s)
        world.at(max(done_at, store.dead_until), self.finish, work, store, command)

    def finish(self, work, store, command):
        if self.node.is_dead:
            return
        fails = self.world.happens(self.world.faults.store_error)
        done = StoreDone(command.id, error="I/O error") if fails else work(store, command)
        self.node.handle(self.node.core.store_done, done)

    def start_copy(self, command):
        world, node, config = self.world, self.node, self.node.core.kv.config
        source, target = (node.kv, node.host) if command.to_host else (node.host, node.kv)
        room = config.host_blocks if command.to_host else config.num_blocks
        for theirs, ours in command.pairs:
            node.check_room(room, ours, like=theirs)
            target[ours] = self.junk.copy()
        if not command.to_host:
            self.heads += any(each.compute_until for each in node.core.scheduler.running)
        half_s = (
            self.copy_s / 2 * world.random.uniform(0.5, 1) * world.random.choice([1] * 9 + [10])
        )

        def read():
            blocks = [source.get(block, self.junk).copy() for block, _ in command.pairs]
            world.at(world.now + half_s, write, blocks)

        def write(blocks):
            fails = world.happens(world.faults.failed_copy)
            for (_, block), slots in zip(command.pairs, blocks, strict=True):
                target[block] = self.junk.copy() if fails else slots
            done = StoreDone(command.id, len(blocks), "copy failed" if fails else None)
            node.handle(node.core.store_done, done)

        world.at(world.now + half_s, read)

    def look_up(self, store, command):
        found = [bytes((s, each) in store.entries for each in command.hashes) for s in self.groups]
        for key in ((spec, each) for each in command.hashes[::-1] for spec in self.groups):
            if key in store.entries:
                store.entries.move_to_end(key)
        return StoreDone(command.id, found=found)

    def read(self, store, command):
        for entry in command.entries:
            key = self.key(entry)
            if (contents := store.entries.get(key, TORN)) == TORN:
                store.entries.pop(key, None)
                return StoreDone(command.id, error="missing or damaged")
            for group, table in enumerate(entry.blocks):
                for block, slots in zip(table, contents, strict=False):
                    self.node.host[block] = [(group, *s) if s else "junk" for s in slots]
        return StoreDone(command.id, len(command.entries))

    def write(self, store, command):
        world = self.world
        for entry in command.entries:
            store.writes[key := self.key(entry)] += 1
            contents = TORN if world.happens(world.faults.torn_write) else self.contents(entry)
            if not (world.happens(world.faults.lost_write) or store.put(key, contents)):
                return StoreDone(command.id, error="no space left")
        return StoreDone(command.id, len(command.entries), used_bytes=len(store.entries))

    def key(self, entry):
        [spec] = {spec for spec, table in zip(self.groups, entry.blocks, strict=True) if table}
        assert [bool(table) for table in entry.blocks] == [each == spec for each in self.groups]
        return spec, entry.hash

    def contents(self, entry):
        """The blocks of one group, with no slots unless all the groups agree."""
        found = [
            [
                [s[1:] if s and s[0] == group else None for s in self.node.host.get(b, self.junk)]
                for b in table
            ]
            for group, table in enumerate(entry.blocks)
            if table
        ]
        if all(each == found[0] for each in found):
            return found[0]
        return [[None] * len(slots) for slots in found[0]]
