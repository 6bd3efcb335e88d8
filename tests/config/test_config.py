from pathlib import Path

import pytest

from splitserve.config.engine import EngineConfig
from splitserve.config.parallel import Layout
from splitserve.errors import ConfigError


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"block_size": 0}, "--block-size must be at least 1"),
        ({"block_size": "16"}, "--block-size takes a value of type int"),
        ({"block_size": True}, "--block-size takes a value of type int"),
        ({"swap_space": float("nan")}, "--swap-space must be a finite number"),
        ({"gpu_memory_utilization": 90}, "at most 1"),
        ({"mode": "both"}, "--mode is one of auto, split, colocated"),
        ({"port_range": "9000"}, "FIRST-LAST"),
        ({"port_range": "9000-80"}, "FIRST-LAST"),
        ({"max_model_length": 5}, "did you mean 'max_model_len'"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        EngineConfig.from_options("model", options)


def test_a_role_s_own_sizes_override_the_shared_ones():
    config = EngineConfig(Path("folder"), tensor_parallel_size=2, decode_tp=1, prefill_pp=3)
    assert config.model == "folder"
    assert [config.layout(role) for role in ("prefill", "decode")] == [Layout(2, 3), Layout(1, 1)]


@pytest.mark.parametrize(
    ("options", "roles"),
    [
        ({}, ["both"] * 2),
        ({"data_parallel_size": 3}, ["both"] * 3),
        ({"data_parallel_size": 2, "mode": "colocated", "instances": 2}, ["both"] * 4),
        ({"data_parallel_size": 2, "prefill_dp": 1, "decode": 2}, ["prefill"] + ["decode"] * 4),
        ({"prefill_dp": 2, "mode": "auto"}, ["prefill", "prefill", "decode"]),
    ],
)
def test_data_parallel_groups_become_instances(options, roles):
    config = EngineConfig("model", **options).with_groups_as_instances()
    assert list(config.instance_roles().values()) == roles
    assert {config.layout(role).size for role in roles} == {1}
