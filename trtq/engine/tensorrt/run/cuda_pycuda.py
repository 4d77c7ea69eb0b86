"""CUDA through pycuda."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from trtq.engine.tensorrt.run.cuda_api import CudaEvent, CudaStream, DeviceMemory
from trtq.graph.signature import Array


class PycudaApi:
    """pycuda knows only the contexts that it made, so any other counts as the primary one."""

    library = "pycuda"

    def __init__(self) -> None:
        import pycuda.driver

        self._driver = pycuda.driver
        self._context: Any = None
        self.error: type[Exception] = pycuda.driver.Error
        self.out_of_memory: type[Exception] = pycuda.driver.MemoryError

    def open(self) -> None:
        self._driver.init()
        try:
            device = self._driver.Context.get_device()
        except self.error:  # no context is current
            device = self._driver.Device(0)
        self._context = self._driver.Context.get_current() or _primary_context(device)

    def push(self) -> None:
        self._context.push()

    def pop(self) -> None:
        self._driver.Context.pop()

    def allocate(self, size: int) -> DeviceMemory:
        return self._driver.mem_alloc(size)

    def allocate_pinned(self, size: int) -> Array:
        return self._driver.pagelocked_empty(size, np.uint8)

    def upload(self, address: int, pinned: Array, stream: CudaStream) -> None:
        self._driver.memcpy_htod_async(address, pinned, stream)

    def download(self, pinned: Array, address: int, stream: CudaStream) -> None:
        self._driver.memcpy_dtoh_async(pinned, address, stream)

    def stream(self) -> CudaStream:
        return self._driver.Stream()

    def event(self) -> CudaEvent:
        return self._driver.Event()


@functools.cache
def _primary_context(device: Any) -> Any:
    """Kept for the life of the process, as the CUDA runtime keeps it."""
    return device.retain_primary_context()
