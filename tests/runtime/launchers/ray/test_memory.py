"""Each node's own limit counts. The second node's cgroup is files in its mount namespace."""

import re

import pytest

from tests.runtime.launchers.ray.cluster import ADDRESS, SECOND, outcome, refusal

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def limited(cluster):
    cluster.second.namespace.hide("/sys/fs/cgroup")
    files = "memory.max memory/memory.limit_in_bytes"
    script = f"cd /sys/fs/cgroup && mkdir memory && echo {512 << 20} | tee {files}"
    cluster.second.namespace.run("sh", "-c", script)
    return cluster


def test_only_the_instance_on_the_small_node_gets_a_smaller_pool(limited, tiny_llama, right_tokens):
    with limited.head.drive(tiny_llama, ray_address=ADDRESS, mode="split") as driver:
        result = outcome(driver)
    assert result["tokens"] == right_tokens
    assert f"cgroup limit of 512 MiB on node {SECOND}" in driver.log
    pools = re.findall(r"KV room for ([\d,]+) tokens", driver.log)
    small, usual = sorted(int(each.replace(",", "")) for each in pools)
    assert usual / 8 < small < usual / 4  # of 2 GiB
    limited.assert_nothing_is_left()


def test_a_pool_that_one_node_cannot_hold_is_refused(limited, tiny_llama):
    options = {"ray_address": ADDRESS, "mode": "split", "kv_cache_tokens": 2_000_000}
    said = refusal(limited.head.drive(tiny_llama, **options))
    assert re.match(rf"ConfigError: .* 512 MiB on node {SECOND}: .* lower --kv-cache-tokens", said)
    limited.assert_nothing_is_left()
