"""Eight prompts of 1,024 tokens come twice, to a pool that holds two."""

import pytest

from splitserve.config.engine import EngineConfig
from splitserve.planning.simulator.placement import build_cluster
from splitserve.planning.simulator.reuse import find_reuse
from tests.planning.simulator.toys import KV_TOKEN_BYTES, run, toy_env, workload_of

TWICE = workload_of(*((2.0 * n, 1025, 1, (n % 8,), 1024) for n in range(16)))


def disk(size_bytes):
    return {"kv_store_dir": "never-opened", "kv_store_disk": size_bytes / 2**30}


@pytest.mark.parametrize(("tier", "options"), [("ram", {"kv_store_ram": 1}), ("disk", disk(2**30))])
def test_a_tier_supplies_what_the_pool_has_evicted(folder, tier, options):
    result = run(toy_env(folder), TWICE, kv_cache_tokens=2100, **options)
    assert [each.cached_tokens for each in result.results] == [0] * 8 + [1024] * 8
    assert result.results[-1].ttft_s < 0.02 * result.results[0].ttft_s
    usage = result.usage.kv_store[tier]
    assert (usage.hit_tokens, usage.written_bytes) == (8192, 8192 * KV_TOKEN_BYTES)


def test_the_size_that_a_trace_is_said_to_need_is_the_size_that_serves_it(folder):
    env = toy_env(folder)
    [instance] = build_cluster(env, EngineConfig(env.model.name, mode="colocated")).instances
    reuse = find_reuse(TWICE, instance.config)
    assert reuse.endless == 1024 / 1025 / 2
    needed = reuse.sizes[-1].size_bytes
    assert needed == pytest.approx(8192 * KV_TOKEN_BYTES, rel=0.01)

    def cached(size_bytes):
        # Long enough that the host pool, on the way to the disk, has forgotten them too.
        options = {"kv_cache_tokens": 2100, "block_size": 2} | disk(size_bytes)
        return run(env, TWICE, **options).usage.cached

    assert cached(needed) == reuse.endless
    assert cached(needed // 2) < 0.1 * reuse.endless
