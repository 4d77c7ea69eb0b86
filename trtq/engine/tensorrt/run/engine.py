"""Running a TensorRT plan on NumPy arrays."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from trtq.engine.tensorrt.run.cuda_memory import Gpu
from trtq.engine.tensorrt.run.engine_file import open_engine_file
from trtq.engine.tensorrt.run.execution import Execution
from trtq.errors import InputError
from trtq.graph.signature import Feed, Profile, TensorSpec
from trtq.options import BenchOptions, make_options
from trtq.system.files import as_path


class Engine:
    """A loaded engine: call it with a dict of arrays, and get a dict of arrays.

        with trtq.Engine("unet.int8.engine") as engine:
            outputs = engine({"image": batch})

    Shapes may change from call to call. Of the profiles that take a feed, the one whose opt shapes
    are nearest runs it. Buffers are reused, and the arrays returned are the caller's own. Calls
    from several threads take turns. `plugins` are shared libraries to load first. The file may be
    one of Ultralytics'. A plan holds code, so load only plans that you trust.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        backend: str = "auto",
        plugins: Iterable[str | os.PathLike[str]] = (),
    ) -> None:
        libraries = plugins if isinstance(plugins, (str, os.PathLike)) else list(plugins)
        options = make_options(BenchOptions, {"backend": backend, "plugins": libraries})
        plan = open_engine_file(as_path(path, "the engine"))
        gpu = Gpu(f"running {plan.path}")
        with gpu.current():
            self._execution = Execution(plan, gpu, options, for_timing=False)
        self._lock = threading.Lock()
        self._release = weakref.finalize(self, self._execution.close)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Each input's `name`, `dtype` and `shape`, in which a dynamic dimension is "?"."""
        return self._execution.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._execution.outputs

    @property
    def profiles(self) -> tuple[Profile, ...]:
        """For each optimization profile, every dynamic input's `min`, `opt` and `max` shapes."""
        return tuple(map(dict, self._execution.profiles))

    def __call__(self, feed: Mapping[str, Any]) -> Feed:
        execution = self._execution
        with self._lock:
            if not self._release.alive:
                raise InputError(f"the engine {execution.path} is closed. Load it again.")
            with execution.gpu.current():
                execution.bind(feed)
                try:
                    execution.upload()
                    execution.enqueue()
                    views = execution.download()
                finally:  # no copy may be in flight when the buffers are next written
                    execution.stream.synchronize()
                return {name: view.copy() for name, view in views.items()}

    def close(self) -> None:
        """Free the GPU's memory. Closing twice is harmless."""
        with self._lock:
            self._release()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
