"""TensorRT's lean runtime, which a version-compatible build copies into its engine.

It is a library of its own, and the `tensorrt` wheels do not hold it.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import sys

from trtq.engine.tensorrt import compat, remedies
from trtq.engine.tensorrt.child import ChildDied, Send, call_in_child
from trtq.errors import MachineError


def require_lean_runtime(backend: compat.Backend) -> None:
    if problem := lean_runtime_problem():
        raise MachineError(
            f"--versionCompatible needs the lean runtime of {backend}, which does not load "
            f"({problem}). Drop --versionCompatible, or get it: "
            f"{remedies.install_lean_runtime(backend.version)}"
        )


def lean_runtime_problem() -> str | None:
    try:
        problem: str | None = call_in_child(f"{__name__}:_try_library", None)
    except ChildDied as death:
        return f"the process that loaded it {death.how}"
    return problem


def load_lean_wheel() -> None:
    """TensorRT asks for the library by name, and finds a wheel's only once that is imported."""
    with contextlib.suppress(ImportError):
        importlib.import_module("tensorrt_lean_libs")


def _try_library(_: None, send: Send) -> str | None:
    backend = compat.load("tensorrt")[1]
    load_lean_wheel()
    try:
        if sys.platform == "win32":
            ctypes.CDLL(backend.lean_library(windows=True), winmode=0)  # on PATH, as TensorRT looks
        else:
            ctypes.CDLL(backend.lean_library(windows=False))
    except OSError as error:
        return str(error)
    return None
