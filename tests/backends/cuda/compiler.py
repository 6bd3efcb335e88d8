"""Compiles, for a GPU that is not here, the kernels that the back end launches for real models.

A script, since one process can't both interpret and compile. It prints each kernel as JSON.
"""

import json
import re
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from splitserve.backends.base import ModelSetup
from splitserve.backends.cuda import packing
from splitserve.backends.cuda.backend import TritonBackend
from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernels.attention import Attention
from splitserve.backends.cuda.kernels.matmul import WIDENING_TOKENS, PackedMatmul
from splitserve.backends.cuda.weights import DeviceWeights
from splitserve.backends.cuda.work_list import WorkLists
from splitserve.config.parallel import Layout
from splitserve.config.scheduler import SchedulerConfig
from splitserve.models.sharding import shard_of
from splitserve.models.spec import Quantization
from splitserve.models.weights import Dense, GroupQuantized, LinearWeights
from splitserve.protocol.request import Sampling
from splitserve.protocol.step import PENDING_TOKEN, Chunk, SamplingMetadata, StepPlan
from splitserve.transport.base import PageRange
from splitserve.worker.kv.device_memory import DeviceKV
from tests.backends.cuda.shapes import (
    DTYPES,
    LLAMA_8B,
    SHARED_BYTES,
    attention_params,
    gpt2,
    llama_8b,
)


class Compiler(Device):
    """Goes through Triton's own launch path, up to where the kernel would be loaded."""

    def __init__(self, capability):
        super().__init__()
        self.processors, self.shared_bytes = 108, SHARED_BYTES[capability]
        self.interpreted, self.overlaps_kernels = False, capability >= 90
        self.case, self.compiled = "", set()
        driver = SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        triton.runtime.driver.set_active(driver)

    def launch(self, kernel, grid, *arguments, **constants):
        binary = kernel.run(*arguments, grid=grid, warmup=True, **constants, enable_fp_fusion=True)
        if binary.hash not in self.compiled:
            self.compiled.add(binary.hash)
            facts = {
                "case": self.case,
                "kernel": binary.name,
                "shared_bytes": binary.metadata.shared,
                "cubin_bytes": len(binary.asm["cubin"]),
                "matrix_units": "mma" in binary.asm["ptx"],
                "wide_loads": ".v4." in binary.asm["ptx"],
                "loads_ahead": bool(re.search("async_copy.*xi8", binary.asm["ttgir"])),
            }
            print(json.dumps(facts), flush=True)


class Shapes:
    """Implements `Weights` with no memory behind it."""

    def __init__(self, model):
        self.spec = model

    def floats(self, weight):
        shape = (len(weight.outputs), len(weight.inputs))
        return np.broadcast_to(np.float32(0), shape[:1] if weight.kind == "norm" else shape)

    def bias(self, weight):
        return self.floats(weight) if weight.bias and weight.kind == "norm" else None

    def linear(self, weight):
        blank, scheme = self.floats(weight), self.spec.quantization
        if scheme is None or weight.layer is None:
            return LinearWeights(Dense(blank))
        groups = np.arange(blank.shape[1]) // scheme.group_size
        return LinearWeights(blank_codes(scheme.bits, blank.shape, groups))


def blank_codes(bits, shape, groups, scale=1.0):
    each = (shape[0], groups.max() + 1)
    codes, zeros = np.broadcast_to(np.uint8(0), shape), np.zeros(each, np.int16)
    return GroupQuantized(bits, codes, np.full(each, scale, np.float32), zeros, groups)


def whole_model(device, model, dtype, name, step_tokens=64):
    shard = shard_of(model, Layout(), 0)
    limits = {
        "max_model_len": max(512, step_tokens),
        "scheduler": SchedulerConfig(max_num_batched_tokens=step_tokens, max_num_seqs=18),
    }
    setup = ModelSetup(model=model, shard=shard, dtype=dtype, block_size=16, **limits)
    device.case = f"{name} {dtype}"
    backend = TritonBackend(setup, lambda: Shapes(model), device)
    backend.warm_up()
    kv = DeviceKV(device, setup.pool_shape(40))
    backend.attach(kv.tensor)

    device.case = f"serving {name} {dtype}"
    metadata = SamplingMetadata(
        Sampling(temperature=0.5, top_k=3, repetition_penalty=2), 3, 1, [1, 2, 3]
    )
    for sizes in ([1], [2], [16, 1], [1] * 16, [1] * 17, [33, 1, 1, 5]):
        chunks = [
            Chunk(i, 17, [7] * size, [[1, 2, 3, 4]], [metadata]) for i, size in enumerate(sizes)
        ]
        backend.sample(backend.forward(chunks), [metadata] * len(chunks))
    for size in range(100, step_tokens, 97):
        backend.forward([Chunk(0, 0, [7] * size, [[1] * size], [metadata])])
    backend.forward([Chunk(0, 50, [PENDING_TOKEN], [[1, 2, 3, 4]], [])])
    kv.swap(StepPlan([(1, 0)], [(slot, slot) for slot in range(16)], []))
    for _ in kv.write(PageRange([3, 5], (1, 2), (1, 2))):
        pass


def attention_alone(device, dtype, size, group, window=None):
    device.case = f"head {size} {dtype}"
    heads = attention_params(count=2 * group, group=group, size=size, scale=0.1, window=window)
    kind = getattr(torch, dtype)
    qkv = torch.empty(4, (2 * group + 4) * size, dtype=kind)
    ints = torch.zeros(4, dtype=torch.int32)
    kv = torch.empty(1, 2, 2, 16, size, dtype=kind)
    Attention(device, heads, kind)(qkv, kv, ints, WorkLists(ints, ints, ints), prefill=True)


def product_alone(device, dtype, matrix, *counts):
    device.case = f"int{matrix.bits} {dtype}"
    kind = getattr(torch, dtype)
    bias = torch.empty(len(matrix.codes), dtype=kind)
    matmul = PackedMatmul(device, packing.pack([matrix], device.place), bias)
    for count in counts:
        matmul(torch.empty(count, matrix.codes.shape[1], dtype=kind))


def packed_weights(device):
    scheme = Quantization(method="gptq", bits=4, group_size=128)
    changes = {"quantization": scheme, "num_layers": 2, "head_norms": True}
    model = llama_8b(**changes)
    whole_model(device, model, "bfloat16", "gptq", WIDENING_TOKENS + 100)
    rows = blank_codes(8, (4096, 4096), np.zeros(4096, np.int32), scale=0.1)
    product_alone(device, "float16", rows, 1, 512, WIDENING_TOKENS)
    scattered = blank_codes(4, (4096, 2048), np.random.default_rng(0).integers(32, size=2048))
    product_alone(device, "float16", scattered, 1)
    product_alone(device, "float32", scattered, 1)


def unpacked(matrices, order, unit):
    slices, outputs = (
        len(order) * matrices[0].bits // 8 // unit,
        sum(len(m.codes) for m in matrices),
    )
    return torch.empty(slices, outputs, unit, dtype=torch.uint8)


def unloaded(weights, dtype, *parts):
    return torch.empty(sum(map(len, parts)), *parts[0].shape[1:], dtype=dtype)


def unmultiplied(x, weight, bias=None):
    return x.new_empty(len(x), len(weight))


def main(capability):
    device = Compiler(capability)
    with (
        mock.patch.object(DeviceWeights, "load", unloaded),
        mock.patch.object(packing, "_packed_codes", unpacked),
        mock.patch("torch.nn.functional.linear", unmultiplied),
    ):
        for dtype in DTYPES:
            whole_model(device, LLAMA_8B, dtype, "llama-8b")
            whole_model(device, gpt2(), dtype, "gpt2")
            attention_alone(device, dtype, 256, 2, window=4096)  # Gemma's
        attention_alone(device, "bfloat16", 96, 7)
        packed_weights(device)
        for activation in ("gelu", "relu"):
            model = gpt2(activation=activation)
            whole_model(device, model, "bfloat16", activation)


if __name__ == "__main__":
    main(int(sys.argv[1]))
