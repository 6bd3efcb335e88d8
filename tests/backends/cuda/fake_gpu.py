"""A `Device` whose tensors are torch's fake CUDA tensors: shapes and devices, with no values.

Host tensors stay real, since the back end fills them through numpy. Kernels are not run.
"""

import contextlib
import ctypes
from pathlib import Path

import torch
from torch._subclasses import fake_tensor
from torch.autograd import DeviceType
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from splitserve.backends.cuda.device import Device, DeviceStream

aten = torch.ops.aten
_NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


class WrongDeviceError(AssertionError):
    pass


class HostWaitError(AssertionError):
    pass


class _ComputeStream(DeviceStream):
    def __init__(self, device):
        self._device = device

    def fence(self):
        step = self._device.step

        def wait():
            if self._device.step is step:  # an earlier step's fence bounds how far the host leads
                self._device.wait("a fence")

        return wait


class FakeGpu(Device):
    place = torch.device("cuda", 0)
    processors, interpreted, capability = 132, False, 90

    def __init__(self):
        self.compute = _ComputeStream(self)
        self.launched, self.step = set(), None
        self._pinned = []  # kept, so that no address is used again

    @contextlib.contextmanager
    def active(self):
        faking = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
        with _cuda_device_guard(), faking, _Operations(self):
            yield

    @contextlib.contextmanager
    def never_waiting(self):
        self.step = object()
        try:
            yield
        finally:
            self.step = None

    def wait(self, cause):
        if self.step:
            raise HostWaitError(f"{cause} waits for the GPU")

    def pinned(self, size, dtype):
        self._pinned.append(torch.zeros(size, dtype=dtype))
        return self._pinned[-1]

    def is_pinned(self, tensor):
        address = tensor.untyped_storage().data_ptr()
        return any(address == each.data_ptr() for each in reversed(self._pinned))

    def launch(self, kernel, grid, *arguments, **constants):
        self.launched.add(kernel.__name__)
        for each in _tensors(arguments, constants):
            if not (each.is_cuda or self.is_pinned(each)):
                raise WrongDeviceError(f"{kernel.__name__} was given a tensor on {each.device}")

    def capture(self, run):
        with self.never_waiting():
            run()
        return lambda: None


@contextlib.contextmanager
def _cuda_device_guard():
    """Indexing selects the tensor's device, which a CPU build of torch can't do for CUDA.

    So CUDA borrows the meta device's guard, which does nothing.
    """
    library = ctypes.CDLL(Path(torch.__file__).with_name("lib") / "libc10.so")
    guards = (ctypes.c_void_p * 32).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    cuda, meta = int(DeviceType.CUDA), int(DeviceType.Meta)
    before, guards[cuda] = guards[cuda], guards[meta]
    try:
        yield
    finally:
        guards[cuda] = before


def _tensors(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


class _Operations(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return func(*args)
        tensors, target = _tensors(args, kwargs), kwargs.get("device")
        on_host = [each for each in tensors if not each.is_cuda]
        if len(on_host) == len(tensors) and not (target and target.type == "cuda"):
            with fake_tensor.unset_fake_temporarily():
                return func(*args, **kwargs)
        if func is aten._to_copy.default and target and target.type == "cpu":
            self._device.wait("a copy to pageable memory")
            with fake_tensor.unset_fake_temporarily():
                return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if on_host and func in (aten.copy_.default, aten._to_copy.default):
            if not (kwargs.get("non_blocking") or args[2:] == (True,)):
                self._device.wait("a blocking copy")
            elif not self._device.is_pinned(on_host[0]):
                self._device.wait("a copy with pageable memory")
            if func is aten.copy_.default:
                return args[0]
        elif on_host and func.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            self._device.wait("indexing with a host's indices or values")
        elif any(each.dim() for each in on_host) and func is not aten.lift_fresh.default:
            raise WrongDeviceError(f"{func} was given tensors on both devices")
        elif func.overloadpacket is aten.index_put_ and _has_mask(args[1]):
            self._device.wait("indexing with a mask")
        try:
            return func(*args, **kwargs)
        except _NEEDS_VALUES:
            raise HostWaitError(f"{func} waits for the GPU") from None


def _has_mask(indices):
    return any(each.dtype == torch.bool for each in _tensors(indices))
