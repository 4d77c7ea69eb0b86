"""CUDA graphs, which pycuda lacks, through the driver API of cuda-bindings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trtq.errors import BuildError
from trtq.system.progress import log


class CudaGraph:
    """Recorded work that is launched as one. Needs the context to be current."""

    def __init__(self, driver: Any, executable: Any, stream: int) -> None:
        self._driver, self._executable, self._stream = driver, executable, driver.CUstream(stream)

    def launch(self) -> None:
        (status,) = self._driver.cuGraphLaunch(self._executable, self._stream)
        if status != 0:
            raise BuildError(f"launching the CUDA graph failed: {status!r}. Pass --noCudaGraph.")

    def close(self) -> None:
        self._driver.cuGraphExecDestroy(self._executable)


def capture(enqueue: Callable[[], None], stream: int) -> CudaGraph | None:
    """Record what `enqueue` puts on `stream`, or return None where that cannot be done."""
    try:
        from cuda.bindings import driver

        handle = driver.CUstream(stream)
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        (status,) = driver.cuStreamBeginCapture(handle, mode)
    except (ImportError, RuntimeError) as error:
        log.debug("no CUDA graph: %s", error)
        return None
    if status != 0:
        return None
    enqueued = False
    try:
        enqueue()
        enqueued = True
    except BuildError as error:  # loops and some plugins synchronize, which capture forbids
        log.debug("no CUDA graph: %s", error)
    finally:
        status, graph = driver.cuStreamEndCapture(handle)
    if status != 0:
        return None
    status, executable = driver.cuGraphInstantiate(graph, 0) if enqueued else (1, None)
    driver.cuGraphDestroy(graph)
    return CudaGraph(driver, executable, stream) if status == 0 else None
