import contextlib
from types import SimpleNamespace

import pytest

from splitserve.backends.base import ModelSetup
from splitserve.config.network import Network
from splitserve.config.parallel import Layout
from splitserve.models.loader.source import find_model
from splitserve.models.sharding import shard_of
from splitserve.transport.memory import HostPool
from splitserve.transport.tcp import TcpTransport
from splitserve.worker.kv.handshake import SPARE_BLOCKS
from splitserve.worker.kv.transfer import RankKV
from testkit.checkpoints import make_model


@pytest.mark.parametrize("pp", [1, 2, 3])
def test_a_peer_finds_the_pattern_on_every_stage_whatever_cache_groups_it_has(tmp_path, pp):
    sliding = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}
    model = find_model(make_model(tmp_path, "qwen2", num_hidden_layers=3, **sliding)).spec
    with contextlib.ExitStack() as stack:

        def rank_kv(layout, rank, blocks):
            shard = shard_of(model, layout, rank)
            setup = ModelSetup(
                model=model, shard=shard, dtype="float32", block_size=16, max_model_len=64,
                scheduler=None,
            )  # fmt: skip
            pool = HostPool(setup.pool_shape(blocks, SPARE_BLOCKS), shareable=False)
            transport = TcpTransport(pool, Network(token="a token"))
            stack.callback(transport.close)
            return RankKV(setup, SimpleNamespace(shape=pool.shape, pool=pool), {"tcp": transport})

        theirs = [rank_kv(Layout(1, pp), rank, 5) for rank in range(pp)]
        assert [each.num_blocks for each in theirs] == [5] * pp
        source = SimpleNamespace(
            id="prefill-0",
            address="loopback",
            incarnation=1,
            layout=Layout(1, pp),
            endpoints=[each.endpoint for each in theirs],
            kv_tokens=5 * 16,
            fingerprint=SimpleNamespace(block_size=16),
        )
        assert rank_kv(Layout(), 0, 3).verify(source, "decode-0", 30).error is None
