"""The back end's torch code keeps its tensors on the GPU, and a step never waits for it."""

import numpy as np
import pytest
import torch

from splitserve.backends.cuda.device import upload
from testkit.checkpoints import make_model
from tests.backends.cases import EXPERTS, SANDWICHES, experts
from tests.backends.cuda.fake_gpu import FakeGpu, HostWaitError, WrongDeviceError
from tests.backends.cuda.workload import copy_blocks, start_worker, varied_steps
from tests.backends.synthetic import Packing, SyntheticModel, everywhere
from tests.models.cases import loaded

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:Accessing the data pointer")]

MODELS = {
    "windows": SyntheticModel(windows=(None, 16), head_norms=True),
    "learned-positions": SyntheticModel(shape={"rope_theta": None}, table_width=64, post_norm=True),
    "act-order": SyntheticModel(everywhere(Packing(4, 32, order=0))),
    "experts": SyntheticModel(experts=experts(bias=True), sinks=True, norms_across_heads=True),
    "experts-in-act-order": EXPERTS["int4-scattered-apart"],
    "spread-heads": SANDWICHES["spread-heads"],
}


@pytest.fixture
def gpu():
    device = FakeGpu()
    with device.active():
        yield device


def serve(gpu, model, **options):
    worker = start_worker(gpu, model, "bfloat16", **options)
    for plan in varied_steps(worker.shard):
        with gpu.never_waiting():
            finish = worker.step(plan)
        assert len(finish()) == len(plan.chunks)
    return worker


@pytest.mark.parametrize("model", MODELS)
def test_loading_steps_and_copies_run_with_cuda_tensors(gpu, model):
    kv = serve(gpu, MODELS[model], enforce_eager=model == "learned-positions").kv.memory
    assert kv.region.gpu == 0
    gpu.launched.clear()
    with gpu.never_waiting():  # except for the fence of their own stream
        for staged in (False, True):
            copy_blocks(kv, kv, [3, 5], staged=staged)
    assert gpu.launched == {"_copy_pages"}


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe_text"])
def test_latent_attention_and_the_delta_rule_never_wait(tmp_path, family):
    weights, gpu = loaded(make_model(tmp_path, family)).load(), FakeGpu()
    with gpu.active():
        serve(gpu, weights, enforce_eager=True)
    assert gpu.launched & {"_store_latent", "scan_spans"}


def test_a_step_whose_values_stay_on_the_host_fails(gpu, monkeypatch):
    monkeypatch.setattr("splitserve.backends.cuda.sampler.upload", lambda _, x: torch.from_numpy(x))
    with pytest.raises(WrongDeviceError):
        serve(gpu, MODELS["windows"])


def test_a_step_that_copies_from_pageable_memory_fails(gpu):
    gpu.pinned = lambda size, dtype: torch.zeros(size, dtype=dtype)
    with pytest.raises(HostWaitError, match="pageable"):
        serve(gpu, MODELS["windows"])


WAITS = {
    "item": lambda x: x[0].item(),
    "if": lambda x: bool(x.any()),
    "cpu": lambda x: x.cpu(),
    "tolist": lambda x: x.tolist(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "assigning-through-a-mask": lambda x: x.index_put_((x > 0,), x.new_zeros(())),
    "indices-in-a-list": lambda x: x[[0, 2]],
    "tensor-from-a-list": lambda x: torch.tensor([1, 2], device=x.device),
    "blocking-copy": lambda x: x.copy_(torch.zeros(4)),
}


@pytest.mark.parametrize("wait", WAITS)
def test_each_way_to_wait_for_the_gpu_fails(gpu, wait):
    with gpu.never_waiting():
        x = upload(gpu, np.ones(4, np.float32))
        with pytest.raises(HostWaitError):
            WAITS[wait](x)


def test_waiting_for_the_steps_own_fence_fails(gpu):
    with gpu.never_waiting(), pytest.raises(HostWaitError):
        gpu.compute.fence()()


def test_an_op_on_both_devices_fails(gpu):
    with pytest.raises(WrongDeviceError):
        torch.ones(4, device=gpu.place).index_select(0, torch.arange(2))
