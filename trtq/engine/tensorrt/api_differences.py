"""The calls that differ between TensorRT's versions and TensorRT-RTX."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from trtq.engine.tensorrt.compat import Backend
from trtq.errors import BuildError, InputError


def polygraphy_environment(backend: Backend) -> dict[str, str]:
    """Polygraphy reads its backend from the environment when it is imported."""
    rtx = str(int(backend.name == "rtx"))
    return {"POLYGRAPHY_USE_TENSORRT_RTX": rtx, "POLYGRAPHY_AUTOINSTALL_DEPS": "0"}


def network_flags(trt: Any, backend: Backend, strongly_typed: bool) -> int:
    if backend.is_before(10):
        return 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)
    return 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED) if strongly_typed else 0


def make_portable(trt: Any, backend: Backend, parser: Any) -> None:
    """Before 10, InstanceNormalization is a plugin, which compatible engines cannot hold."""
    if backend.is_before(10):
        parser.set_flag(trt.OnnxParserFlag.NATIVE_INSTANCENORM)


def name_capabilities(trt: Any, config: Any, wanted: Iterable[Sequence[int]]) -> list[str]:
    """Have TensorRT-RTX build for those of `wanted` that it knows. Returns them, as "8.9"."""
    members = trt.ComputeCapability.__members__
    names = {f"{major}.{minor}": f"SM{major}{minor}" for major, minor in wanted}
    known = {number: members[name] for number, name in names.items() if name in members}
    config.num_compute_capabilities = len(known)
    for index, (number, capability) in enumerate(known.items()):
        if not config.set_compute_capability(capability, index):
            raise BuildError(
                f"TensorRT-RTX refuses to build for compute capability {number}.\n"
                "Try a later version, or mainline TensorRT on the GPU that the engine is for."
            )
    return list(known)


def layer_metadata(backend: Backend, layer: Any) -> str:
    return "" if backend.is_before(8, 6) else str(layer.metadata)


def parser_complaint(backend: Backend, complaint: Any) -> str:
    text = str(complaint.desc()).strip()
    if backend.is_before(10):
        return f"node {complaint.node()}: {text}" if complaint.node() >= 0 else text
    name = complaint.node_name()
    return f"node {name!r} ({complaint.node_operator()}): {text}" if name else text


def create_runtime(trt: Any, backend: Backend, logger: Any) -> Any:
    """A runtime that also loads version-compatible plans, which carry a runtime of their own."""
    runtime = trt.Runtime(logger)
    if backend.name == "tensorrt" and not backend.is_before(8, 6):
        runtime.engine_host_code_allowed = True
    return runtime


def can_capture(backend: Backend, context: Any, stream: int) -> bool:
    """Later releases of TensorRT-RTX tell. With any other, a capture that cannot work fails."""
    tells = backend.name == "rtx" and hasattr(context, "is_stream_capturable")
    return not tells or bool(context.is_stream_capturable(stream))


def load_plugins(trt: Any, backend: Backend, logger: Any, paths: Iterable[Path]) -> None:
    """Register TensorRT's own plugins and those in `paths`."""
    trt.init_libnvinfer_plugins(logger, "")
    for path in paths:
        try:
            library = ctypes.CDLL(os.path.abspath(path), ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise InputError(
                f"cannot load the plugin library {path}: {error}. Give one built for {backend}."
            ) from None
        # Most libraries register as they load. The others export a list for the registry to read.
        listed = hasattr(library, "getCreators") or hasattr(library, "getPluginCreators")
        if listed and not backend.is_before(8, 6):
            registry = trt.get_plugin_registry()
            registry.load_library(os.path.abspath(path))
