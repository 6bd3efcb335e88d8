"""Pools and swap, sized for all of a machine's ranks together."""

import logging
import re

import pytest
from msgspec.structs import replace

from splitserve.config.engine import EngineConfig
from splitserve.errors import ConfigError
from splitserve.models import footprint
from splitserve.models.loader.source import find_model
from splitserve.runtime.resolve_config import resolve_config, resolve_for_device
from splitserve.runtime.resources.cgroups import MemoryLimits
from splitserve.runtime.resources.gpus import Gpus
from splitserve.runtime.resources.memory import HostRank, Machine, fit_memory
from tests.backends.cuda.shapes import LLAMA_8B
from tests.planning.costs.parts import QWEN3_30B, model_of
from tests.support.cgroups import fake_machine

GIB = 1 << 30
WEIGHTS = footprint.weight_bytes(LLAMA_8B, "bfloat16")  # 15 GiB
TOKEN = footprint.kv_token_bytes(LLAMA_8B, "bfloat16")


@pytest.fixture
def model(tiny_llama):
    spec = replace(LLAMA_8B, max_positions=8192)
    return replace(find_model(tiny_llama), spec=spec, stored_dtype="bfloat16")


@pytest.fixture
def resolved(model, monkeypatch, tmp_path, caplog):
    caplog.set_level(logging.INFO, "splitserve")

    def resolved(limit_gib=None, gib=256, free_gib=None, **options):
        files = {"memory.max": int(limit_gib * GIB) if limit_gib else "max"}
        fake_machine(monkeypatch, tmp_path, files=files, gib=gib, free_gib=free_gib)
        config = EngineConfig("model", device="cpu", **options)
        return resolve_config(config, model, config.instance_roles())

    return resolved


def kv_bytes(instances):
    return sum(
        (each.cache.num_blocks + each.cache.swap_blocks) * each.cache.block_size * TOKEN
        for each in instances
    )


def test_with_room_to_spare_nothing_shrinks_and_nothing_is_said(resolved, caplog):
    assert kv_bytes(resolved(swap_space=3.0)) == 2 * (2 + 3) * GIB
    assert not caplog.messages


@pytest.mark.parametrize("where", [{"limit_gib": 20}, {"gib": 20}, {"gib": 24, "free_gib": 20}])
def test_default_pools_take_what_one_copy_of_the_weights_leaves(resolved, caplog, where):
    instances = resolved(**where)
    assert 17.5 * GIB < WEIGHTS + kv_bytes(instances) < 19 * GIB
    assert [each.max_model_len for each in instances] == [8192, 8192]
    [note] = caplog.messages
    assert f"limited to {instances[0].cache.num_blocks * 16:,} tokens" in note


@pytest.mark.parametrize(
    ("gib", "last_fix"),
    [
        (12, "use --quantization int8"),
        (7, "use a 4-bit checkpoint"),
        (4, "split the model over machines with Ray"),
    ],
)
def test_weights_that_do_not_fit_get_only_advice_that_could_work(resolved, gib, last_fix):
    with pytest.raises(ConfigError, match=f"weights alone are too large, so .*, or {last_fix}$"):
        resolved(gib=gib)


def test_30_billion_weights_in_4_bits_fit_24_gib_at_the_defaults(monkeypatch, tmp_path, caplog):
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
    model = model_of(tmp_path / "qwen", QWEN3_30B | {"quantization_config": awq})
    fake_machine(monkeypatch, tmp_path, files={"memory.max": "max"}, gib=24, free_gib=22)

    def resolve(**options):
        config = EngineConfig("model", device="cpu", **options)
        return resolve_config(config, model, config.instance_roles())

    first, second = resolve()
    assert first.max_model_len == second.max_model_len > 16_000
    assert "other programs" not in caplog.text
    with pytest.raises(ConfigError, match="give every role the same layout"):
        resolve(decode_dp=2)


def test_a_pool_under_one_request_lowers_the_length_limit_and_says_so(resolved, caplog):
    first, second = resolved(18)
    assert 512 < first.max_model_len == second.max_model_len == first.cache.num_blocks * 16 < 8192
    [warning] = caplog.records
    assert warning.levelname == "WARNING"
    assert f"lowered from 8,192 to {first.max_model_len:,} tokens" in warning.message
    assert "cgroup limit of 18.0 GiB" in warning.message


@pytest.mark.parametrize(
    ("options", "copies"),
    [({"instances": 4}, 1), ({"backend": "reference"}, 2), ({"decode_tp": 2}, 2)],
)
def test_a_model_that_leaves_no_useful_pool_is_refused(resolved, options, copies):
    with pytest.raises(ConfigError, match=r"limit of 15\.5 GiB.*--mode colocated") as refusal:
        resolved(15.5, **options)
    assert f"{copies * WEIGHTS / GIB:.1f} GiB for weights" in str(refusal.value)


def test_pools_that_fit_one_by_one_but_not_together_are_refused_with_a_size_that_does(resolved):
    options = {"gib": 24, "instances": 4}
    with pytest.raises(ConfigError, match=r"the 24\.0 GiB .* 76\.0 GiB for KV pools") as refusal:
        resolved(kv_cache_tokens=19 * GIB // TOKEN, **options)
    tokens = int(re.search(r"lower --kv-cache-tokens to (\d+)", str(refusal.value))[1])
    assert {each.cache.num_blocks * 16 for each in resolved(kv_cache_tokens=tokens, **options)} == {
        tokens
    }
    with pytest.raises(ConfigError):
        resolved(kv_cache_tokens=tokens + 1, **options)


def test_what_fits_the_machine_but_not_beside_other_programs_starts_with_a_warning(
    resolved, caplog
):
    assert kv_bytes(resolved(gib=32, free_gib=10, kv_cache_tokens=8192)) == 2 * GIB
    assert "other programs leave only 9.0 GiB" in caplog.text


@pytest.mark.parametrize("tokens", [None, 8192])
def test_swap_gives_way_to_the_pools(resolved, caplog, tokens):
    instances = resolved(22, swap_space=16.0, kv_cache_tokens=tokens)
    assert 19.5 * GIB < WEIGHTS + kv_bytes(instances) < 21 * GIB
    assert all(each.cache.swap_blocks and each.max_model_len == 8192 for each in instances)
    assert "swap is limited to" in caplog.text


def test_simulated_hardware_and_ray_know_nothing_of_this_machine(resolved, model):
    assert kv_bytes(resolved(1, gib=2, swap_space=8.0, launcher="ray")) == 20 * GIB
    config = EngineConfig("model", swap_space=8.0)
    simulated = resolve_for_device(
        config, model, config.instance_roles(), "cpu", "native", ("tcp",)
    )
    assert kv_bytes(simulated) == 20 * GIB


def node(gib, *ranks):
    memory = MemoryLimits(machine_bytes=gib * GIB, limit_bytes=gib * GIB, free_bytes=gib * GIB)
    return Machine("a node", memory, [HostRank(*each) for each in ranks], has_front_end=False)


def test_an_instance_gets_the_pool_of_its_tightest_node(resolved):
    a, b = resolved(pipeline_parallel_size=2)
    tight = node(9, (a, 1))
    [alone] = fit_memory([a], [tight], 512).instances
    assert alone.cache.num_blocks < a.cache.num_blocks
    for nodes in ([node(64, (a, 0), (b, 0), (b, 1)), tight], [tight, node(64, (a, 0), (b, 0))]):
        assert fit_memory([a, b], nodes, 512).instances == [alone, b]


def test_a_gpu_leaves_only_its_swap_to_the_host(model):
    config = EngineConfig("model", swap_space=16.0, mode="colocated")
    [asked] = resolve_for_device(config, model, config.instance_roles(), "cuda", "triton", ())
    [got] = fit_memory([asked], [node(8, (asked, 0))], 512).instances
    assert got == replace(asked, cache=replace(asked.cache, swap_blocks=4 * GIB // (16 * TOKEN)))


def tier_bytes(instance):
    return (instance.cache.ram_blocks + instance.cache.staging_blocks) * 16 * TOKEN


def test_the_tiers_count_and_the_ram_tier_gives_way_to_a_full_length_request(
    resolved, caplog, tmp_path
):
    assert [tier_bytes(each) for each in resolved()] == [0, 0]
    assert [tier_bytes(each) for each in resolved(kv_store_dir=tmp_path / "kv")] == [GIB / 4] * 2
    assert [tier_bytes(each) for each in resolved(kv_store_ram=3.0)] == [3 * GIB] * 2
    assert not caplog.messages
    instances = resolved(22, kv_store_ram=16.0, swap_space=1.0)
    assert all(each.cache.ram_blocks and each.max_model_len == 8192 for each in instances)
    assert 20 * GIB < WEIGHTS + kv_bytes(instances) + sum(map(tier_bytes, instances)) < 21 * GIB
    assert "--kv-store-ram is limited to" in caplog.text


@pytest.fixture
def default_ram_gib(model, monkeypatch, tmp_path):
    def default_ram_gib(gpus, given=None, limit_gib=None, free_gib=None, **options):
        """Of a server that sees one GPU. Its container is `given` some of the machine's."""
        files = {"memory.max": limit_gib * GIB if limit_gib else "max"}
        fake_machine(monkeypatch, tmp_path, files=files, gib=256, free_gib=free_gib)
        for number in range(gpus):
            (tmp_path / f"sys/bus/pci/drivers/nvidia/0000:0{number}:00.0").mkdir(parents=True)
        for name in ["ctl", "-uvm", *range(given or gpus)]:
            (tmp_path / f"dev/nvidia{name}").mkdir(parents=True)
        monkeypatch.setattr("splitserve.runtime.resolve_config.check_gpus", lambda *_: None)
        monkeypatch.setattr("splitserve.runtime.resolve_config.find_gpus", lambda: Gpus(1))
        config = EngineConfig("model", device="cuda", **{"mode": "colocated"} | options)
        return sum(map(tier_bytes, resolve_config(config, model, config.instance_roles()))) / GIB

    return default_ram_gib


@pytest.mark.parametrize(("gpus", "free_gib", "gib"), [(1, 256, 115), (8, 256, 14), (1, 20, 5)])
def test_a_gpus_ram_tier_takes_its_share_of_the_machine(default_ram_gib, gpus, free_gib, gib):
    assert int(default_ram_gib(gpus, free_gib=free_gib)) == gib


@pytest.mark.parametrize(
    ("servers", "gib", "where"),
    [
        (4, 48, {"gpus": 8, "given": 4, "limit_gib": 48}),
        (3, 256, {"gpus": 1, "gpu_memory_utilization": 0.3}),
        (8, 256, {"gpus": 8, "mode": "split"}),
    ],
)
def test_the_ram_tiers_of_servers_that_fill_the_gpus_leave_half_of_the_memory(
    default_ram_gib, servers, gib, where
):
    """Each finds the memory free, since the others have yet to fill theirs."""
    assert 0.4 * gib < servers * default_ram_gib(**where) <= 0.5 * gib
