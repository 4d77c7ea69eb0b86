"""Making an engine's execution context, which is when TensorRT-RTX compiles its kernels."""

from __future__ import annotations

from typing import Any

from trtq.engine.tensorrt.compat import Backend

# What TensorRT-RTX has compiled in this process, by GPU. A build loads an engine to measure it and
# again to time it, and the candidates of --tune have most of their kernels in common.
_compiled_kernels: dict[str, bytes] = {}


class ContextMaker:
    """It must outlive the context that it makes, and go before the engine.

    TensorRT-RTX runs a new shape on general kernels while a thread compiles faster ones. That suits
    an application. With `for_timing` the first run waits for the faster ones.
    """

    def __init__(self, trt: Any, backend: Backend, gpu: str, *, for_timing: bool) -> None:
        self._trt, self._backend, self._gpu, self._for_timing = trt, backend, gpu, for_timing
        self._runtime_config: Any = None
        self._runtime_cache: Any = None

    def make(self, engine: Any) -> Any:
        """None if TensorRT cannot make one."""
        if self._backend.compiles_at_run_time:
            self._configure(engine)
            context = engine.create_execution_context(self._runtime_config)
        else:
            context = engine.create_execution_context()
        # Details slow every launch. The inspector keeps them, whatever the context is told.
        levels = self._trt.ProfilingVerbosity
        if context is not None and engine.profiling_verbosity == levels.DETAILED:
            context.nvtx_verbosity = levels.LAYER_NAMES_ONLY
        return context

    def close(self) -> None:
        """For when the context is gone, and with it the thread that compiles."""
        content = None if self._runtime_cache is None else self._runtime_cache.serialize()
        if content is not None:
            _compiled_kernels[self._gpu] = bytes(content)
        self._runtime_config = None
        self._runtime_cache = None

    def _configure(self, engine: Any) -> None:
        self._runtime_config = engine.create_runtime_config()
        if self._runtime_config is None:
            return
        if self._for_timing:
            eager = self._trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._runtime_config.dynamic_shapes_kernel_specialization_strategy = eager
        self._runtime_cache = self._runtime_config.create_runtime_cache()
        if self._runtime_cache is None:
            return
        if self._gpu in _compiled_kernels:
            self._runtime_cache.deserialize(_compiled_kernels[self._gpu])
        self._runtime_config.set_runtime_cache(self._runtime_cache)
