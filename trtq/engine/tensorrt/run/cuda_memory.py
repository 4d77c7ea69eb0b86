"""A CUDA context and buffers, through pycuda where it is installed and else cuda-bindings.

pycuda aborts at exit if a context stays pushed, so one is current only inside `Gpu.current()`.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from trtq.engine.tensorrt import cuda
from trtq.engine.tensorrt.run.cuda_api import CudaApi, CudaStream, DeviceMemory
from trtq.engine.tensorrt.run.cuda_bindings import BindingsApi
from trtq.engine.tensorrt.run.cuda_pycuda import PycudaApi
from trtq.errors import BuildError, InputError, MachineError
from trtq.graph.signature import Array, Shape


class Gpu:
    """The context that TensorRT works in on this thread.

    That is the caller's own context if there is one, and otherwise the device's primary context,
    which PyTorch and the CUDA runtime share.
    """

    def __init__(self, purpose: str) -> None:
        self.name = cuda.require_gpu(purpose)
        self.api: CudaApi = BindingsApi() if cuda.pycuda_problem() else PycudaApi()
        with self._explained():
            self.api.open()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with self._explained():
            self.api.push()
            try:
                yield
            finally:
                self.api.pop()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self.api.out_of_memory as error:
            raise MachineError(
                f"{self.name} is out of memory ({error}). Free some, or use smaller shapes."
            ) from None
        except self.api.error as error:
            raise BuildError(
                f"CUDA failed on {self.name}: {error}. If `trtq doctor` finds nothing wrong, the "
                "fault is in the engine or a plugin: check the inputs' values, and build it again."
            ) from None


class Buffer:
    """Pinned host memory and device memory of one size. It grows, and never shrinks.

    All methods but `view` need the context to be current. Copies move bytes from and to the pinned
    side only, because pycuda would send a Fortran-ordered array in the wrong order.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._api = gpu.api
        self._allocation: DeviceMemory | None = None
        self._pinned: Array = np.empty(0, np.uint8)
        self._used = 0
        self.device_address = 0

    @property
    def host_address(self) -> int:
        return int(self._pinned.ctypes.data)

    def reserve(self, size: int, alignment: int = 256) -> None:
        """TensorRT wants an address even for an empty tensor, so at least a byte is kept."""
        if max(size, 1) > self._pinned.size or self.device_address % alignment:
            self.free()
            self._allocation = self._api.allocate(size + alignment)
            self.device_address = -(-int(self._allocation) // alignment) * alignment
            self._pinned = self._api.allocate_pinned(max(size, 1))
        self._used = size

    def view(self, dtype: np.dtype[Any], shape: Shape) -> Array:
        """The pinned side as a C-ordered array, which is what the next copy moves."""
        self._used = math.prod(shape) * dtype.itemsize
        return self._pinned[: self._used].view(dtype).reshape(shape)

    def upload(self, stream: CudaStream) -> None:
        if self._used:
            self._api.upload(self.device_address, self._pinned[: self._used], stream)

    def download(self, stream: CudaStream) -> None:
        if self._used:
            self._api.download(self._pinned[: self._used], self.device_address, stream)

    def free(self) -> None:
        allocation, self._allocation = self._allocation, None
        self._pinned, self._used, self.device_address = np.empty(0, np.uint8), 0, 0
        if allocation is not None:
            allocation.free()


def copy_into(target: Array, values: Array, name: str) -> None:
    """Copy with a change of order or type. Refuses integers that would not survive it."""
    if target.dtype.kind in "iu" and values.size and not np.can_cast(values.dtype, target.dtype):
        limits = np.iinfo(target.dtype)
        if int(values.min()) < limits.min or int(values.max()) > limits.max:
            raise InputError(
                f"input {name!r} runs from {values.min()} to {values.max()}, and TensorRT takes "
                f"it as {target.dtype}. Keep its values in that range."
            )
    np.copyto(target, values, casting="unsafe")
