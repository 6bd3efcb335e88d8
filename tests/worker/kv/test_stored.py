"""What any layout stores, any other reads, for every kind of cache."""

import itertools
import zlib

import numpy as np
import pytest
from msgspec.structs import replace

from splitserve.backends.base import ModelSetup
from splitserve.config.parallel import Layout
from splitserve.models.cache_groups import StateCacheSpec
from splitserve.models.layers.layer import LayerStack
from splitserve.models.loader.source import find_model
from splitserve.models.sharding import can_split, shard_of
from splitserve.protocol.kv_store import LookupKV, ReadKV, StoreEntry, WriteKV, merge_answers
from splitserve.transport.kv_store.disk import DiskStore
from splitserve.worker.kv.host_memory import HostKV
from splitserve.worker.kv.stored import StoredKV
from testkit.checkpoints import make_model
from tests.models.cases import MODELS

HASHES = [bytes([n]) * 16 for n in range(3)]


class Instance:
    """Its ranks' host pools, and the entries of `HASHES` in its last data-parallel group."""

    def __init__(self, model, layout, folder, namespace=b"one"):
        usual = {"model": model, "dtype": "bfloat16", "block_size": 32, "max_model_len": 64}
        shards = [shard_of(model, layout, rank) for rank in range(layout.size)]
        self.setups = [ModelSetup(shard=shard, scheduler=None, **usual) for shard in shards]
        partitions = shards[0].cache.partitions
        self.specs = [(number, spec) for number, own in enumerate(partitions) for spec in own]
        places = itertools.count()

        def blocks(partition, spec):
            count = spec.blocks(32, "bfloat16") if isinstance(spec, StateCacheSpec) else 1
            numbers = (next(places) * len(partitions) + partition for _ in range(count))
            return [(number + 1) * layout.dp - 1 for number in numbers]

        self.entries = [
            StoreEntry(each, [blocks(n, spec) if spec == kind else [] for n, spec in self.specs])
            for each in HASHES
            for kind in dict.fromkeys(spec for _, spec in self.specs)
        ]
        size = next(places)
        self.memories = [
            HostKV(each.pool_shape(1), each.pool_shape(size), shareable=False)
            for each in self.setups
        ]
        self.ranks = []
        for setup, memory in zip(self.setups, self.memories, strict=True):
            first, store = setup.shard.rank - setup.shard.tp.rank, DiskStore(str(folder), None)
            group = range(first, first + layout.tp)
            self.ranks.append(StoredKV(setup, store, namespace, memory.host_block, group))

    def run(self, kind, argument=None):
        command = kind(1, "disk", argument or (HASHES if kind is LookupKV else self.entries))
        return merge_answers([rank.run(command) for rank in self.ranks])

    def pages(self):
        """Each page, with bytes that say which tokens, layer and head it is of."""
        for setup, memory in zip(self.setups, self.memories, strict=True):
            cache = setup.shard.cache
            for entry in filter(lambda entry: cache.holds(entry.blocks), self.entries):
                for number, table in enumerate(cache.own_tables(entry.blocks)):
                    group, dims = cache.groups[number], setup.pool_shape(1, group=number).dims[1:]
                    for part, slot in enumerate(table):
                        block = memory.host_block(slot).reshape(dims)
                        for layer, row in zip(group.layers, block, strict=False):
                            for head, page in zip(group.heads, row, strict=True):
                                mark = zlib.crc32(entry.hash + bytes([part, layer, head]))
                                yield page.view(np.uint32), mark

    def write(self):
        for page, mark in self.pages():
            page[:] = mark
        return self.run(WriteKV)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, tiny_llama):
    """A model with full, windowed, latent and recurrent layers."""
    mixers = []
    for name in ("qwen3.5", "deepseek", "gemma4-moe"):
        model_type, keys = MODELS[name]
        model = find_model(make_model(tmp_path_factory.mktemp(name), model_type, **keys)).spec
        mixers += dict.fromkeys(layer.mixer for layer in model.layers)
    layers = [replace(model.layers[0], mixer=mixer) for mixer in mixers * 2]
    assert len({type(mixer.cache) for mixer in mixers}) == 3
    return {
        "mixed": replace(model, layers=LayerStack.of(layers)),
        "llama": find_model(tiny_llama).spec,
    }


@pytest.mark.parametrize(
    ("name", "writer", "reader"),
    [
        ("llama", (1, 1), (4, 2)),
        ("llama", (4, 1), (2, 4)),
        ("llama", (9, 2), (1, 1)),
        ("mixed", (1, 1), (2, 3)),
        ("mixed", (3, 2), (1, 1, 2)),
        ("mixed", (1, 4, 2), (2, 1)),
        ("mixed", (2, 3), (2, 3)),
    ],
    ids=str,
)
def test_another_layout_finds_and_reads_every_page(mixed, tmp_path, name, writer, reader):
    assert can_split(mixed[name], Layout(*writer))
    writer, reader = (Instance(mixed[name], Layout(*each), tmp_path) for each in (writer, reader))
    assert set(reader.run(LookupKV).found) == {b"\0\0\0"}
    assert writer.write().size_bytes > 0
    assert set(reader.run(LookupKV, [b"x" * 16, *HASHES]).found) == {b"\0\1\1\1"}
    assert reader.run(ReadKV).error is None
    assert {bool((page == mark).all()) for page, mark in reader.pages()} == {True}
    assert reader.run(WriteKV).size_bytes == 0


def test_pages_that_ranks_share_are_written_once(mixed, tmp_path):
    one, nine = (Instance(mixed["llama"], Layout(tp), tmp_path / str(tp)) for tp in (1, 9))
    shares = [rank.run(WriteKV(1, "disk", nine.entries)).size_bytes for rank in nine.ranks]
    assert set(shares) == {one.write().size_bytes // 9}


def test_other_weights_on_the_same_folder_find_nothing(mixed, tmp_path):
    Instance(mixed["llama"], Layout(), tmp_path).write()
    other = Instance(mixed["llama"], Layout(), tmp_path, b"two")
    assert other.run(LookupKV).found == [b"\0\0\0"]
    assert other.run(ReadKV).error == "3 stored blocks were gone or damaged"


def test_a_state_that_lacks_any_block_is_not_found(mixed, tmp_path):
    (instance := Instance(mixed["mixed"], Layout(), tmp_path)).write()
    blocks = set(tmp_path.rglob("*.kv")) - set(tmp_path.rglob("*-8.kv"))
    min(blocks, key=lambda path: path.stat().st_mtime_ns).unlink()  # the last that was written
    assert instance.run(LookupKV).found[-1] == b"\1\1\0"


def test_after_one_damaged_read_a_write_replaces_the_rest_too(mixed, tmp_path):
    (instance := Instance(mixed["llama"], Layout(), tmp_path)).write()
    for path in tmp_path.rglob("*.kv"):
        path.write_bytes(path.read_bytes()[::-1])
    assert "damaged" in instance.run(ReadKV, instance.entries[:1]).error
    instance.write()
    assert instance.run(ReadKV).error is None
