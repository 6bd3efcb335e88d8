"""Compiles, for a GPU that is not here, the kernels that the back end launches for real models.

A script, since one process can't both interpret and compile. It prints each kernel as JSON.
"""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import msgspec
import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from splitserve.backends.base import ModelSetup
from splitserve.backends.cuda.backend import TritonBackend
from splitserve.backends.cuda.device import Interpreter
from splitserve.backends.cuda.kernels.attention import Attention, Heads
from splitserve.backends.cuda.ops import TritonOps
from splitserve.models.decoder import Decoder
from splitserve.models.ops import Linear, Norm
from splitserve.spec.geometry import Layout, shard_of
from splitserve.spec.plan import PENDING_TOKEN, Chunk, Draw, StepPlan
from splitserve.spec.request import Sampling
from splitserve.transport.base import Window
from splitserve.worker.device_kv import DeviceKv
from tests.triton.shapes import DTYPES, GPT2, LLAMA_8B, SHARED_BYTES


class Compiler(Interpreter):
    """Goes through Triton's own launch path, up to where the kernel would be loaded."""

    def __init__(self, capability):
        super().__init__()
        self.processors, self.shared_bytes = 108, SHARED_BYTES[capability]
        self.interpreted = False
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
            }
            print(json.dumps(facts), flush=True)


class Shapes:
    """Implements `Weights` with no memory behind it."""

    def __init__(self, model):
        self._model = model

    def table(self, name, rows=None):
        return self._blank(len(rows or range(self._model.max_positions)), self._model.hidden_size)

    def norm(self, name, layer=None):
        weight = self._blank(self._model.hidden_size)
        return Norm(weight, weight if self._model.norm == "layer" else None)

    def linear(self, name, layer=None, *, outputs=None, inputs=None):
        whole = range(self._model.hidden_size)
        return Linear(self._blank(len(outputs or whole), len(inputs or whole)))

    def _blank(self, *shape):
        return np.broadcast_to(np.float32(0), shape)


def whole_model(device, model, dtype, name):
    shard = shard_of(model, Layout(), 0)
    limits = {"max_model_len": 512, "max_step_tokens": 64, "max_step_chunks": 18}
    setup = ModelSetup(model=model, shard=shard, dtype=dtype, block_size=16, **limits)
    device.case = f"{name} {dtype}"
    backend = TritonBackend(setup, lambda ops: Decoder(ops, model, shard, Shapes(model)), device)
    backend.rehearse()
    kv = DeviceKv(device, setup.pool_shape(40))
    backend.attach(kv.tensor)

    device.case = f"serving {name} {dtype}"
    draw = Draw(Sampling(temperature=0.5, top_k=3, repetition_penalty=2), 3, 1, [1, 2, 3])
    for sizes in ([1], [2], [16, 1], [1] * 16, [1] * 17, [33, 1, 1, 5]):
        chunks = [Chunk(i, 17, [7] * size, [1, 2, 3, 4], draw) for i, size in enumerate(sizes)]
        backend.sample(backend.forward(chunks), [draw] * len(chunks))
    backend.forward([Chunk(0, 50, [PENDING_TOKEN], [1, 2, 3, 4], None)])
    kv.swap(StepPlan([(1, 0)], [(slot, slot) for slot in range(16)], []))
    for _ in kv.write(Window([3, 5], (1, 2), (1, 2))):
        pass


def attention_alone(device, dtype, size, group, window=0):
    device.case = f"head {size} {dtype}"
    heads = Heads(count=2 * group, group=group, skipped=0, size=size, scale=0.1, window=window)
    kind = getattr(torch, dtype)
    qkv = torch.empty(4, (heads.count + 4) * size, dtype=kind)
    spans = torch.zeros(1, 4, dtype=torch.int32)
    kv = torch.empty(1, 2, 2, 16, size, dtype=kind)
    Attention(device, heads, kind)(qkv, kv, spans[0], spans, spans)


def unloaded(ops, dtype, *parts):
    return torch.empty(sum(map(len, parts)), *parts[0].shape[1:], dtype=dtype)


def main(capability):
    device = Compiler(capability)
    with (
        mock.patch.object(TritonOps, "_load", unloaded),
        mock.patch("torch.nn.functional.linear", lambda x, w, b=None: x.new_empty(len(x), len(w))),
    ):
        for dtype in DTYPES:
            whole_model(device, LLAMA_8B, dtype, "llama-8b")
            whole_model(device, GPT2, dtype, "gpt2")
            attention_alone(device, dtype, 256, 2, window=4096)  # Gemma's
        attention_alone(device, "bfloat16", 96, 7)
        for activation in ("gelu", "relu"):
            model = msgspec.structs.replace(GPT2, activation=activation)
            whole_model(device, model, "bfloat16", activation)


if __name__ == "__main__":
    main(int(sys.argv[1]))
