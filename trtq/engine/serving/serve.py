"""Handing an engine to Triton."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path

from trtq.engine.serving.rows import why_rows_cannot_be_joined
from trtq.engine.serving.triton import TritonEntry, write_triton_entry
from trtq.engine.serving.triton_config import config_text, largest_batch, load_problems
from trtq.engine.tensorrt.compat import Backend
from trtq.graph.interface import Interface
from trtq.graph.signature import Profile, TensorSpec
from trtq.graph.source import ModelSource
from trtq.options import BuildOptions
from trtq.results import EngineTensor
from trtq.system.progress import log
from trtq.version import __version__


def triton_entry(source: ModelSource, options: BuildOptions) -> TritonEntry | None:
    if options.triton_repo is None:
        return None
    version = None if options.triton_version == "next" else int(options.triton_version)
    return TritonEntry(options.triton_repo, options.triton_name or source.stem, version)


def serve(
    source: ModelSource,
    engine: Path,
    profiles: Sequence[Profile],
    options: BuildOptions,
    backend: Backend,
    interface: Interface,
    *,
    tensors: Sequence[EngineTensor],
    is_new: bool,
) -> str | None:
    """Bring Triton's entry up to date, if one was asked for, and return its plan.

    `tensors` are those in the engine's report. An earlier release's report has none.
    """
    entry = triton_entry(source, options)
    if entry is None:
        return None
    declared = interface.specs([*source.inputs, *source.outputs])
    tensors = tensors or [
        _as_declared(spec, index < len(source.inputs), backend)
        for index, spec in enumerate(declared)
    ]
    _warn_of_other_types(declared, tensors)
    for problem in load_problems(tensors, backend, options):
        log.warning("%s", problem)

    # Showing that rows are independent runs the model, which an engine that is kept need not wait
    # for. So the config names what it was made from.
    facts = [__version__, source.content_digest, list(tensors), profiles, options.use_dla_core]
    origin = f"# For engine {hashlib.sha256(repr([entry.name, facts]).encode()).hexdigest()[:12]}\n"
    config = entry.unedited_config()
    if not config.startswith(origin):
        batch = largest_batch(tensors, interface.profiles(profiles))
        if batch and (reason := why_rows_cannot_be_joined(source, profiles[0], batch)):
            log.warning("Triton will not join requests along the first axis: %s.", reason)
            batch = 0
        config = origin + config_text(
            entry.name, tensors, len(profiles), batch, options.use_dla_core
        )
    return str(write_triton_entry(entry, engine, config, is_new=is_new))


def _as_declared(spec: TensorSpec, is_input: bool, backend: Backend) -> EngineTensor:
    """With the types that the parser narrows to. An output's declared sizes may be untrue, and
    Triton takes an open one for any."""
    narrowed = {"float64": "float32", "int64": "int64" if backend.has_int64 else "int32"}
    shape = None
    if spec.shape is not None:
        shape = tuple(size if is_input and isinstance(size, int) else None for size in spec.shape)
    dtype = narrowed.get(spec.dtype.name, spec.dtype.name)
    return EngineTensor(name=spec.name, is_input=is_input, dtype=dtype, shape=shape)


def _warn_of_other_types(declared: Sequence[TensorSpec], tensors: Sequence[EngineTensor]) -> None:
    types = {spec.name: spec.dtype.name for spec in declared}
    for tensor in tensors:
        if types.get(tensor.name, tensor.dtype) != tensor.dtype:
            log.warning(
                "this TensorRT has no %s, so Triton serves %r as %s. Clients must use that type.",
                *(types[tensor.name], tensor.name, tensor.dtype),
            )
