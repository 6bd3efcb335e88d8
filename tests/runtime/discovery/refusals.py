"""Instances that a cluster must turn away, however they came to it."""

from splitserve.models.loader.source import find_model
from tests.runtime.discovery.parts import TOKEN, Instance, refusal


def assert_misfits_are_refused(model, other_model, url):
    """The cluster serves `model` in float32, with blocks of 16."""
    digests = find_model(other_model).digest, find_model(model).digest
    misfits = {
        "cluster token differs; set the same SPLITSERVE_CLUSTER_TOKEN": Instance(
            model, url, env={"SPLITSERVE_CLUSTER_TOKEN": "another secret"}
        ),
        "model digest is {}, and that of the cluster is {}".format(*digests): Instance(
            other_model, url
        ),
        "dtype is bfloat16, and that of the cluster is float32": Instance(
            model, url, "--dtype", "bfloat16"
        ),
        "quantization is int8, and that of the cluster is none": Instance(
            model, url, "--quantization", "int8"
        ),
        "kv_cache_dtype is int8, and that of the cluster is auto": Instance(
            model, url, "--kv-cache-dtype", "int8"
        ),
        "block_size is 32, and that of the cluster is 16": Instance(
            model, url, "--block-size", "32"
        ),
    }
    try:
        for cause, instance in misfits.items():
            line = refusal(instance)
            assert f"this instance can't join {url}: its {cause}" in line
            assert TOKEN not in instance.log
            assert "another secret" not in instance.log
    finally:
        for instance in misfits.values():
            instance.stop()
