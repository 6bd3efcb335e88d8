"""Commands that were started apart: they share weights, and notice one row that differs."""

import shutil

import pytest
from safetensors.numpy import load_file, save_file

from testkit.checkpoints import random_prompt
from tests.end_to_end.test_weights import TOKENS, mapped_weights
from tests.runtime.discovery.parts import ENV, Instance, Router, assert_serves, refusal
from tests.runtime.external_proxy.parts import KVRoleServer, running

ROW = 7


@pytest.fixture(scope="module")
def one_row_apart(model, tmp_path_factory):
    folder = shutil.copytree(model, tmp_path_factory.mktemp("apart") / "model")
    tensors = {name: each.copy() for name, each in load_file(folder / "model.safetensors").items()}
    tensors[TOKENS][ROW] += 1
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def router(model, keep_for_module):
    return keep_for_module(Router(model))


def test_an_instance_that_differs_in_one_row_is_refused_even_as_the_first(router, one_row_apart):
    line = refusal(Instance(one_row_apart, router.url))
    ours = router.wait_until_ready().status()["weights_version"]
    assert "its weights version is" in line
    assert f"that of the cluster is {ours}; give both copies of the same checkpoint" in line


def test_instances_share_one_copy_that_outlasts_the_first_of_them(router, model, keep, tmp_path):
    def mapped(instance):
        return mapped_weights(router.of(instance)["pids"][0])

    first, second = (keep(Instance(model, router.url)) for _ in range(2))
    router.wait_for(first, second)
    shared = mapped(first)
    assert mapped(second) == shared
    first.stop()
    third = keep(Instance(model, router.url))
    copied = keep(Instance(shutil.copytree(model, tmp_path / "copy"), router.url))
    router.wait_for(second, third, copied)
    assert mapped(third) == shared
    assert_serves(router, model)


@pytest.mark.heavy
def test_a_consumer_takes_no_kv_from_a_producer_that_differs_in_one_row(model, one_row_apart):
    with running(
        KVRoleServer(one_row_apart, "--kv-role", "producer", env=ENV),
        KVRoleServer(model, "--kv-role", "consumer", env=ENV),
    ) as (producer, consumer):
        prompt = [ROW, *random_prompt(40, "apart")]
        with consumer.counting(mismatch=1):
            consumer.consume(prompt, producer.produce(prompt))
        consumer.wait_for_log("the producer can't share KV: its weights version is")
