"""Streaming calibration batches to the GPU."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np

from trtq.engine.tensorrt.run.cuda_memory import Buffer, Gpu, copy_into
from trtq.errors import InputError
from trtq.graph.signature import Feed, Shape


class Runs(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Feed: ...


class BatchStream:
    """One pinned and one device buffer for each input, allocated once.

    While TensorRT reads a batch on the device, a thread fills the pinned side with the next.
    That thread never calls CUDA.
    """

    def __init__(self, runs: Runs, shapes: Mapping[str, Shape], has_int64: bool) -> None:
        self._gpu = Gpu("TensorRT's own calibration")
        self._runs, self._shapes, self._has_int64 = runs, shapes, has_int64
        self._buffers = {name: Buffer(self._gpu) for name in shapes}
        self._types: dict[str, np.dtype[Any]] = {}
        self._reader = ThreadPoolExecutor(1, "trtq-calibrator")
        self._ahead: Future[None] | None = None
        self._stream: Any = None
        self.served = 0

    def next_batch(self, names: Sequence[str]) -> list[int] | None:
        """Device addresses in the order of `names`, or None after the last batch."""
        if unknown := [name for name in names if name not in self._buffers]:
            raise InputError(
                f"TensorRT asks for the inputs {unknown}, and the calibrator's model has "
                f"{list(self._buffers)}. Give the calibrator the model that is being built."
            )
        if self.served == len(self._runs):
            return None
        if self._ahead is None:
            first = self._runs[0]
            self._allocate(first)
            self._fill(first, 0)
        else:
            self._ahead.result()
        with self._gpu.current():
            for buffer in self._buffers.values():
                buffer.upload(self._stream)
            self._stream.synchronize()
        self.served += 1
        if self.served < len(self._runs):
            self._ahead = self._reader.submit(self._read, self.served)
        return [self._buffers[name].device_address for name in names]

    def close(self) -> None:
        self._reader.shutdown()
        self._ahead = None
        if self._stream is not None:
            with self._gpu.current():
                self._stream = None
                for buffer in self._buffers.values():
                    buffer.free()

    def _allocate(self, feed: Feed) -> None:
        with self._gpu.current():
            self._stream = self._gpu.api.stream()
            for name, buffer in self._buffers.items():
                self._types[name] = self._calibration_type(feed[name].dtype)
                buffer.reserve(math.prod(self._shapes[name]) * self._types[name].itemsize)

    def _calibration_type(self, given: np.dtype[Any]) -> np.dtype[Any]:
        """TensorRT calibrates in FP32 whatever a float input's type is."""
        if given.kind not in "biu":
            return np.dtype(np.float32)
        return np.dtype(np.int32) if given == np.int64 and not self._has_int64 else given

    def _read(self, index: int) -> None:
        self._fill(self._runs[index], index)

    def _fill(self, feed: Feed, index: int) -> None:
        for name, shape in self._shapes.items():
            if feed[name].shape != shape:
                raise InputError(
                    f"batch {index} of input {name!r} is {list(feed[name].shape)}, and TensorRT "
                    f"calibrates at one shape, {list(shape)}. Resize or pad the samples to it."
                )
            copy_into(self._buffers[name].view(self._types[name], shape), feed[name], name)
