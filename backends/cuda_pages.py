"""Guard pages on a GPU, through the CUDA driver's virtual memory calls, as torch's allocator."""

import ctypes
import os
import sys
from ctypes import POINTER, byref, c_int, c_size_t, c_uint8, c_uint64, c_void_p
from functools import cached_property
from typing import Any

import torch

from attn_conformance.backends.guard_pages import CANARIES, GAP, Guards

_PINNED = 1
_ON_DEVICE = 1
_READ_WRITE = 3
_OUT_OF_MEMORY = 2
_STAGED_SPANS = 128
_SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuCtxSynchronize": [],
    "cuMemAddressReserve": [POINTER(c_uint64), c_size_t, c_size_t, c_uint64, c_uint64],
    "cuMemCreate": [POINTER(c_uint64), c_size_t, c_void_p, c_uint64],
    "cuMemMap": [c_uint64, c_size_t, c_size_t, c_uint64, c_uint64],
    "cuMemSetAccess": [c_uint64, c_size_t, c_void_p, c_size_t],
    "cuMemsetD8Async": [c_uint64, c_uint8, c_size_t, c_void_p],
    "cuMemAllocHost_v2": [POINTER(c_void_p), c_size_t],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_uint64, c_size_t, c_void_p],
}


class DeviceMemory:
    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        for name, arguments in _SIGNATURES.items():
            getattr(self._driver, name).argtypes = arguments
        self._device: int | None = None
        self._context = c_void_p()
        self._stream: int | None = None

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            meaning = " (out of memory)" if status == _OUT_OF_MEMORY else ""
            raise RuntimeError(f"{name} gave CUDA error {status}{meaning}")

    def enter(self, device: int, stream: int | None) -> None:
        """torch allocates from autograd's threads too, which may have no context yet."""
        if self._device is None:
            self._call("cuInit", 0)
            self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)
            self._device = device
        if device != self._device:
            raise RuntimeError("guard pages serve one GPU")
        self._call("cuCtxSetCurrent", self._context)
        self._stream = stream

    def map(self, size: int) -> int:
        assert self._device is not None
        start = c_uint64()
        handle = c_uint64()
        properties = (c_int * 8)(_PINNED, 0, _ON_DEVICE, self._device)  # CUmemAllocationProp
        access = (c_int * 3)(_ON_DEVICE, self._device, _READ_WRITE)  # CUmemAccessDesc
        self._call("cuMemAddressReserve", byref(start), size + 2 * GAP, 0, 0, 0)
        self._call("cuMemCreate", byref(handle), size, properties, 0)
        self._call("cuMemMap", start.value + GAP, size, 0, handle, 0)
        self._call("cuMemSetAccess", start.value + GAP, size, access, 1)
        return start.value + GAP

    def fill(self, address: int, size: int, byte: int) -> None:
        self._call("cuMemsetD8Async", address, byte, size, self._stream)

    @cached_property
    def _staging(self) -> int:
        address = c_void_p()
        self._call("cuMemAllocHost_v2", byref(address), _STAGED_SPANS * CANARIES)
        return address.value or 0

    def read(self, spans: list[tuple[int, int]]) -> list[bytes]:
        found = []
        if spans:
            self._call("cuCtxSynchronize")  # the kernel may have used streams of its own
        for first in range(0, len(spans), _STAGED_SPANS):
            some = spans[first : first + _STAGED_SPANS]
            staged = [(self._staging + n * CANARIES, address, size) for n, (address, size) in enumerate(some)]
            for target, address, size in staged:
                self._call("cuMemcpyDtoHAsync_v2", target, address, size, None)
            self._call("cuCtxSynchronize")
            found += [ctypes.string_at(target, size) for target, _, size in staged]
        return found


_callbacks: list[Any] = []  # torch holds only their addresses


def install() -> Guards:
    """Makes guards torch's CUDA allocator, for good. Call it before anything uses the GPU."""
    memory = DeviceMemory()
    guards = Guards(memory)

    def allocate(size: int, device: int, stream: int | None) -> int | None:
        try:
            memory.enter(device, stream)
            return guards.allocate(size) if size else None
        except BaseException as error:
            # torch would go on with a null pointer, and the kernel would be blamed for using it.
            print(error, file=sys.stderr, flush=True)
            os._exit(1)

    def free(address: int, size: int, device: int, stream: int | None) -> None:
        guards.free(address)

    _callbacks.append(ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)(allocate))
    _callbacks.append(ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)(free))
    # The public way in wants a shared library, which would take a compiler.
    private: Any = torch._C
    addresses = (ctypes.cast(callback, c_void_p).value for callback in _callbacks)
    private._cuda_changeCurrentAllocator(private._cuda_customAllocator(*addresses))
    return guards
