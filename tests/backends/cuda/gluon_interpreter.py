"""Runs a Gluon kernel's source under Triton's interpreter, which does not know Gluon.

Layouts are ignored. A copy leaves NaN in its buffer until it is waited for, and a product reads its
operands both when it starts and when it is waited for, so a missing wait gives NaN.
"""

import types
from types import SimpleNamespace

import numpy as np
import triton
import triton.language as tl
from triton.experimental.gluon._runtime import GluonJITFunction


class _Shared:
    def __init__(self, values, dtype):
        self.values, self.dtype, self.shape = values, dtype, values.shape

    def index(self, which):
        return _Shared(
            self.values[which.handle.data.item() if hasattr(which, "handle") else which], self.dtype
        )

    def permute(self, order):
        return _Shared(self.values.transpose(order), self.dtype)

    def read(self):
        tensor = tl.full(self.shape, 0, self.dtype)
        tensor.handle.data[...] = self.values
        return tensor


class _Language:
    """`gluon.language`. Names are looked up late, since the interpreter patches `tl` as it runs."""

    def __getattr__(self, name):
        return (lambda *_: None) if name.endswith("Layout") else getattr(tl, name)

    def arange(self, start, stop, layout):
        return tl.arange(start, stop)

    def full(self, shape, value, dtype, layout):
        return tl.full(shape, value, dtype)

    def convert_layout(self, tensor, layout):
        return tensor

    def allocate_shared_memory(self, dtype, shape, layout):
        return _Shared(np.full([int(size) for size in shape], np.nan, np.float32), dtype)


class _Copies:
    def __init__(self):
        self._groups = [[]]  # the last is not committed yet

    def start(self, buffer, at, mask):
        self._groups[-1].append((buffer, tl.load(at, mask=mask, other=0.0).handle.data))
        buffer.values[...] = np.nan

    def commit_group(self):
        self._groups.append([])

    def wait_group(self, left):
        while len(self._groups) > 1 + left:
            for buffer, values in self._groups.pop(0):
                buffer.values[...] = values


def _warpgroup_mma(a, b, sums, *, use_acc=True, is_async=False):
    def product():
        return tl.dot(
            a.read() if isinstance(a, _Shared) else a, b.read(), sums if use_acc else None
        )

    early = product()
    return (lambda: (early + product()) * 0.5) if is_async else early


def _warpgroup_mma_wait(left, deps):
    results = tuple(each() if isinstance(each, types.FunctionType) else each for each in deps)
    return results if len(results) > 1 else results[0]


def interpret(module, monkeypatch):
    """Replace the module's Gluon functions with interpreted ones. Gives its copies."""
    copies = _Copies()
    hopper = SimpleNamespace(
        warpgroup_mma=_warpgroup_mma,
        warpgroup_mma_wait=_warpgroup_mma_wait,
        fence_async_shared=lambda: None,
    )
    names = {"gl": _Language(), "hopper": hopper, "async_copy": copies, "_async_load": copies.start}
    for name, value in vars(module).items():
        if isinstance(value, GluonJITFunction):
            names[name] = triton.jit(value.fn)
    for name, value in names.items():
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(tl.block_type, "layout", None, raising=False)
    return copies
