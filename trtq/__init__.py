"""Turn a float ONNX model into a TensorRT INT8 engine.

The names in `__all__` are the whole public interface. They load on first use, so that importing
trtq loads none of onnx, ONNX Runtime and TensorRT.
"""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from trtq.errors import BuildError, CheckError, InputError, MachineError, TrtqError
from trtq.version import __version__

if TYPE_CHECKING:
    from trtq.api import (
        benchmark,
        build,
        cache_list,
        cache_prune,
        cache_use,
        calibrate,
        check,
        compare,
        qdq_to_dq,
        quantize,
    )
    from trtq.engine.tensorrt.implicit.calibrator import EntropyCalibrator
    from trtq.engine.tensorrt.run.engine import Engine
    from trtq.options import BuildOptions, QuantizeOptions
    from trtq.results import CacheEntry, Comparison, Finding, Report, Timing

# ONNX Runtime reads this once, as it loads. Child processes inherit it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "BuildError",
    "BuildOptions",
    "CacheEntry",
    "CheckError",
    "Comparison",
    "Engine",
    "EntropyCalibrator",
    "Finding",
    "InputError",
    "MachineError",
    "QuantizeOptions",
    "Report",
    "Timing",
    "TrtqError",
    "__version__",
    "benchmark",
    "build",
    "cache_list",
    "cache_prune",
    "cache_use",
    "calibrate",
    "check",
    "compare",
    "qdq_to_dq",
    "quantize",
]

_HOMES = {
    "BuildOptions": "options",
    "QuantizeOptions": "options",
    "CacheEntry": "results",
    "Comparison": "results",
    "Finding": "results",
    "Report": "results",
    "Timing": "results",
    "Engine": "engine.tensorrt.run.engine",
    "EntropyCalibrator": "engine.tensorrt.implicit.calibrator",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'trtq' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trtq.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
