"""What running and timing need of CUDA. pycuda and cuda-bindings each provide it."""

from __future__ import annotations

from typing import Any, Protocol

from trtq.graph.signature import Array


class DeviceMemory(Protocol):
    def __int__(self) -> int: ...

    def free(self) -> None: ...


class CudaStream(Protocol):
    handle: int

    def synchronize(self) -> object: ...


class CudaEvent(Protocol):
    def record(self, stream: CudaStream) -> object: ...

    def synchronize(self) -> object: ...

    def time_till(self, end: Any) -> float:
        """Milliseconds to `end`, an event of the same library."""


class CudaApi(Protocol):
    """One context. What it makes is released with the last reference, on whichever thread.

    Every method but `open` and `push` needs the context to be current.
    """

    library: str
    error: type[Exception]
    out_of_memory: type[Exception]

    def open(self) -> None:
        """Take the calling thread's context, or else the device's primary one."""

    def push(self) -> None: ...

    def pop(self) -> None: ...

    def allocate(self, size: int) -> DeviceMemory: ...

    def allocate_pinned(self, size: int) -> Array: ...

    def upload(self, address: int, pinned: Array, stream: CudaStream) -> None: ...

    def download(self, pinned: Array, address: int, stream: CudaStream) -> None: ...

    def stream(self) -> CudaStream: ...

    def event(self) -> CudaEvent: ...
