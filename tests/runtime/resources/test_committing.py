"""An idle rank takes the page faults of the KV blocks that it will use next."""

import os

import pytest

from splitserve.protocol.kv_pool import PoolShape
from splitserve.protocol.step import Chunk, StepPlan
from splitserve.worker.kv.host_memory import HostKV

MIB = 1 << 20


@pytest.mark.parametrize(("pool_mib", "committed_mib"), [(256, 65), (40, 38)])
def test_only_a_little_past_the_used_blocks_is_committed(pool_mib, committed_mib):
    memory = HostKV(PoolShape(pool_mib, 1, 1, MIB), PoolShape(1, 1, 1, MIB), shareable=True)
    assert not memory.commit_ahead()
    if not memory.pool.commit(0, 1):
        pytest.skip("this kernel can't commit pages ahead")
    memory.pool.array[[2, 5]] = 7  # the second as a transfer might, before any step names it
    memory.swap(StepPlan([], [], [Chunk(0, 0, [1], [[2]], [])]))
    while memory.commit_ahead():
        pass
    # Shared memory may come in huge pages.
    assert os.fstat(memory.pool.fd).st_blocks * 512 / MIB == pytest.approx(committed_mib, abs=4)
    assert (memory.pool.array[[2, 5]] == 7).all()
