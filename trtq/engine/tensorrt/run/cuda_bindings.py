"""CUDA through the driver API of cuda-bindings, which is a wheel and needs no toolkit.

Its functions return a status and hand out bare handles. Here a status becomes an exception, and
each handle is released with the object that holds it.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from typing import Any

import numpy as np

from trtq.engine.tensorrt.run.cuda_api import CudaEvent, CudaStream, DeviceMemory
from trtq.graph.signature import Array
from trtq.system.progress import log


class DriverError(Exception):
    """A call into the driver failed."""


class DriverOutOfMemory(DriverError):
    pass


class BindingsApi:
    library = "cuda-bindings"
    error: type[Exception] = DriverError
    out_of_memory: type[Exception] = DriverOutOfMemory

    def __init__(self) -> None:
        self._context: Any = None

    def open(self) -> None:
        _call("cuInit", 0)
        self._context = _call("cuCtxGetCurrent")
        if not int(self._context):
            self._context = _primary_context()

    def push(self) -> None:
        _call("cuCtxPushCurrent", self._context)

    def pop(self) -> None:
        _call("cuCtxPopCurrent")

    def allocate(self, size: int) -> DeviceMemory:
        return _Allocation(self._context, size)

    def allocate_pinned(self, size: int) -> Array:
        address = int(_call("cuMemHostAlloc", size, 0))
        memory = (ctypes.c_uint8 * size).from_address(address)
        _release_with(memory, self._context, "cuMemFreeHost", address)
        return np.frombuffer(memoryview(memory), np.uint8)  # every view keeps `memory` alive

    def upload(self, address: int, pinned: Array, stream: CudaStream) -> None:
        _call("cuMemcpyHtoDAsync", address, pinned.ctypes.data, pinned.nbytes, stream.handle)

    def download(self, pinned: Array, address: int, stream: CudaStream) -> None:
        _call("cuMemcpyDtoHAsync", pinned.ctypes.data, address, pinned.nbytes, stream.handle)

    def stream(self) -> CudaStream:
        return _Stream(self._context)

    def event(self) -> CudaEvent:
        return _Event(self._context)


class _Allocation:
    def __init__(self, context: Any, size: int) -> None:
        self._address = int(_call("cuMemAlloc", size))
        self._release = _release_with(self, context, "cuMemFree", self._address)

    def __int__(self) -> int:
        return self._address

    def free(self) -> None:
        self._release()


class _Stream:
    def __init__(self, context: Any) -> None:
        self.handle = int(_call("cuStreamCreate", 0))
        _release_with(self, context, "cuStreamDestroy", self.handle)

    def synchronize(self) -> None:
        _call("cuStreamSynchronize", self.handle)


class _Event:
    def __init__(self, context: Any) -> None:
        self._handle = _call("cuEventCreate", 0)
        _release_with(self, context, "cuEventDestroy", self._handle)

    def record(self, stream: CudaStream) -> None:
        _call("cuEventRecord", self._handle, stream.handle)

    def synchronize(self) -> None:
        _call("cuEventSynchronize", self._handle)

    def time_till(self, end: _Event) -> float:
        return float(_call("cuEventElapsedTime", self._handle, end._handle))


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _call(function: str, *arguments: Any) -> Any:
    """The function's result, or None if it returns only a status."""
    driver = _driver()
    try:
        status, *results = getattr(driver, function)(*arguments)
    except RuntimeError as error:  # the driver library, or this function in it, was not found
        raise DriverError(f"{function} failed: {error}") from None
    if status == driver.CUresult.CUDA_SUCCESS:
        return results[0] if results else None
    kind = DriverOutOfMemory if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DriverError
    raise kind(f"{function} failed: {status.name}")


@functools.cache
def _primary_context() -> Any:
    """Kept for the life of the process, as the CUDA runtime keeps it."""
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", 0))


def _release_with(owner: object, context: Any, function: str, handle: Any) -> Any:
    finalizer = weakref.finalize(owner, _release, context, function, handle)
    finalizer.atexit = False  # an engine that is left open is closed then, and needs its buffers
    return finalizer


def _release(context: Any, function: str, handle: Any) -> None:
    """After a fault every call fails, and the error that matters has already been raised."""
    try:
        _call("cuCtxPushCurrent", context)
        try:
            _call(function, handle)
        finally:
            _call("cuCtxPopCurrent")
    except DriverError as error:
        log.debug("%s", error)
