from pathlib import Path

import msgspec
import pytest

from splitserve.spec.config import EngineConfig
from splitserve.spec.errors import ConfigError
from splitserve.spec.geometry import Layout
from splitserve.spec.peers import Address, Fingerprint, InstanceInfo, check_compatible


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"block_size": 0}, "--block-size must be at least 1"),
        ({"block_size": "16"}, "--block-size takes a value of type int"),
        ({"block_size": True}, "--block-size takes a value of type int"),
        ({"swap_space": float("nan")}, "--swap-space must be a finite number"),
        ({"gpu_memory_utilization": 90}, "at most 1"),
        ({"mode": "both"}, "--mode is one of split, colocated"),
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
    assert [config.layout(role) for role in config.roles] == [Layout(2, 3), Layout(1, 1)]


@pytest.mark.parametrize(
    ("field", "ours", "theirs"),
    [("model", "aaa", "bbb"), ("dtype", "float32", "bfloat16"), ("block_size", 16, 32)],
)
def test_instances_that_differ_are_refused_with_the_field_and_both_values(field, ours, theirs):
    fingerprint = Fingerprint(model="aaa", dtype="float32", block_size=16, kv_format="plain")
    prefill = InstanceInfo(
        id="prefill-0",
        address=Address("127.0.0.1", 1),
        layout=Layout(2, 2),
        backend="reference",
        fingerprint=fingerprint,
        kv_tokens=64,
        endpoints=[],
    )
    decode = msgspec.structs.replace(prefill, id="decode-0", layout=Layout(), kv_tokens=32)
    check_compatible(prefill, decode)
    unlike = msgspec.structs.replace(fingerprint, **{field: theirs})
    with pytest.raises(ConfigError, match=f"{field} is {ours} on the first and {theirs}"):
        check_compatible(prefill, msgspec.structs.replace(decode, fingerprint=unlike))
