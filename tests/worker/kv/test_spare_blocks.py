from types import SimpleNamespace

import pytest

from splitserve.config.network import Network
from splitserve.config.parallel import Layout
from splitserve.models.loader.source import find_model
from splitserve.models.sharding import shard_of
from splitserve.protocol.kv_pool import PoolShape
from splitserve.transport.memory import HostPool
from splitserve.transport.tcp import TcpTransport
from splitserve.worker.kv.transfer import RankKV
from testkit.checkpoints import make_model


@pytest.mark.parametrize("blocks", [12, 13, 14])
def test_a_peer_finds_the_pattern_in_a_pool_of_any_size_with_three_cache_groups(tmp_path, blocks):
    """A GPU's pool is as large as fits, with the spare blocks inside that."""
    sliding = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}
    model = find_model(make_model(tmp_path, "qwen2", num_hidden_layers=3, **sliding)).spec
    shard = shard_of(model, Layout(), 0)
    shape = PoolShape(blocks, 1, len(shard.kv_heads), 64)
    pools = [HostPool(shape, shareable=False) for _ in range(2)]
    transports = [TcpTransport(pool, Network(token="a token")) for pool in pools]
    try:
        theirs, ours = (
            RankKV(model, shard, SimpleNamespace(shape=shape, pool=pool), {"tcp": transport})
            for pool, transport in zip(pools, transports, strict=True)
        )
        source = SimpleNamespace(
            id="prefill-0",
            address="loopback",
            incarnation=1,
            layout=Layout(),
            endpoints=[theirs.endpoint],
            kv_tokens=theirs.num_blocks * 16,
            fingerprint=SimpleNamespace(block_size=16),
        )
        assert ours.verify(source, "decode-0", 30).error is None
    finally:
        for transport in transports:
            transport.close()
