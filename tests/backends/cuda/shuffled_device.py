"""A `Device` whose streams queue their kernels and torch's work, and run none until the host waits.

Then they run in a seeded order that respects only `follow` and fences. So what the back end has
left unordered is sooner or later run the wrong way round.

Tensors that are pinned or come from numpy are the host's, and work on those alone is done at once.
"""

import contextlib
import random
from collections import deque
from functools import partial
from weakref import WeakSet

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from splitserve.backends.cuda.device import Device, DeviceStream


class _Stream(DeviceStream):
    def __init__(self, device):
        self._device, self.queue, self.done = device, deque(), 0

    @contextlib.contextmanager
    def current(self):
        before, self._device.current = self._device.current, self
        try:
            yield
        finally:
            self._device.current = before

    def follow(self, other):
        self.queue.append((other.event(), lambda: None))

    def fence(self):
        return partial(self._device.run_until, self.event())

    def event(self):
        """Says whether all that is queued now has run."""
        count = self.done + len(self.queue)
        return lambda: self.done >= count

    def add(self, work):
        self.queue.append((lambda: True, work))


class ShuffledDevice(Device):
    place = torch.device("cpu", 1)  # the same memory, but torch copies what is sent there

    def __init__(self, seed):
        self._random, self._ranked = random.Random(seed), []
        self.compute = self.current = self.stream()
        self.host_memory = WeakSet()

    def active(self):
        return _Operations(self)

    def stream(self):
        stream = _Stream(self)
        self._ranked.insert(self._random.randint(0, len(self._ranked)), stream)
        return stream

    def pinned(self, size, dtype):
        with _disable_current_modes():
            tensor = torch.zeros(size, dtype=dtype)
        self.host_memory.add(tensor.untyped_storage())
        return tensor

    def launch(self, *arguments, **constants):
        self.current.add(partial(super().launch, *arguments, **constants))

    def run_until(self, is_reached):
        """A stream that ranks higher runs as far as it can first: that finds more than turns do."""
        with _disable_current_modes():
            while not is_reached():
                stream = next(each for each in self._ranked if each.queue and each.queue[0][0]())
                stream.queue.popleft()[1]()
                stream.done += 1


def _tensors(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


class _Operations(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        device, kwargs = self._device, kwargs or {}
        work, tensors = partial(func, *args, **kwargs), _tensors(args, kwargs)
        on_host = [each.untyped_storage() in device.host_memory for each in tensors]
        is_hosts = tensors and all(on_host) and kwargs.get("device") != device.place
        if is_hosts or func is torch.ops.aten.lift_fresh.default:
            result = work()
            device.host_memory.update(each.untyped_storage() for each in _tensors(result))
            return result
        if func.is_view or not tensors:
            return work()
        if func._schema.is_mutable:
            device.current.add(work)
            result = kwargs.get("out", args[0])
        else:
            result = _blank_result(func, args, kwargs)
            if "empty" not in func.__name__:
                device.current.add(partial(_fill, result, work))
        if any(on_host) and not (kwargs.get("non_blocking") or args[2:] == (True,)):
            device.current.fence()()
        return result


def _blank_result(func, args, kwargs):
    args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = "meta"
    return tree_map_only(
        torch.Tensor, partial(torch.zeros_like, device="cpu"), func(*args, **kwargs)
    )


def _fill(result, work):
    for blank, values in zip(_tensors(result), _tensors(work()), strict=True):
        blank.copy_(values)
