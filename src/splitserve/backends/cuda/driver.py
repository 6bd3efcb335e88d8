"""The few calls into NVIDIA's driver that torch does not offer. It imports no torch.

Run as a script, it prints how many GPUs a new process would see, and the driver's CUDA version.
"""

import ctypes
from typing import Any

LIBRARY = "libcuda.so.1"

_LAZY_ENABLE_PEER_ACCESS = 1


class DriverError(OSError):
    pass


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class Driver:
    """Making one initialises CUDA, which fixes `CUDA_VISIBLE_DEVICES` for this process."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL(LIBRARY)
        self._call("cuInit", ctypes.c_uint(0))

    def count(self) -> int:
        count = ctypes.c_int()
        self._call("cuDeviceGetCount", ctypes.byref(count))
        return count.value

    def version(self) -> int:
        """The newest CUDA that it runs, as 1000 * major + 10 * minor."""
        version = ctypes.c_int()
        self._call("cuDriverGetVersion", ctypes.byref(version))
        return version.value

    def enter(self, index: int) -> None:
        """Give the calling thread the context that torch uses for this GPU."""
        device, context = ctypes.c_int(), ctypes.c_void_p()
        self._call("cuDeviceGet", ctypes.byref(device), ctypes.c_int(index))
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self._call("cuCtxSetCurrent", context)

    def export(self, address: int) -> tuple[bytes, int]:
        """A handle names a whole allocation, and torch cuts those up; hence the offset."""
        base, size, handle = ctypes.c_uint64(), ctypes.c_size_t(), _IpcHandle()
        pointer = ctypes.c_uint64(address)
        self._call("cuMemGetAddressRange_v2", ctypes.byref(base), ctypes.byref(size), pointer)
        self._call("cuIpcGetMemHandle", ctypes.byref(handle), base)
        return bytes(handle), address - base.value

    def open(self, handle: bytes) -> int:
        """Fails if this GPU has no peer-to-peer access to the one that holds the memory."""
        if len(handle) != ctypes.sizeof(_IpcHandle):
            raise DriverError(f"a memory handle of {len(handle)} bytes is not CUDA's")
        base, flags = ctypes.c_uint64(), ctypes.c_uint(_LAZY_ENABLE_PEER_ACCESS)
        by_value = _IpcHandle.from_buffer_copy(handle)
        self._call("cuIpcOpenMemHandle_v2", ctypes.byref(base), by_value, flags)
        return base.value

    def close(self, base: int) -> None:
        self._call("cuIpcCloseMemHandle", ctypes.c_uint64(base))

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            text = ctypes.c_char_p()
            self._library.cuGetErrorString(ctypes.c_int(status), ctypes.byref(text))
            cause = text.value.decode() if text.value else f"error {status}"
            raise DriverError(f"{cause} ({function})")


if __name__ == "__main__":
    try:
        driver = Driver()
        print(driver.count(), driver.version())
    except OSError as error:
        raise SystemExit(str(error)) from None
