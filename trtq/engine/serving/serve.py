"""Handing an engine to what will run it: Triton, or Ultralytics."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from trtq.engine.serving.triton import TritonEntry, write_triton_entry
from trtq.engine.tensorrt.compat import Backend
from trtq.graph.interface import Interface
from trtq.graph.signature import Profile
from trtq.graph.source import ModelSource, metadata_of
from trtq.options import BuildOptions
from trtq.store.engine_header import header_text
from trtq.system.progress import warn

# Releases of Ultralytics differ in which of these they can do without.
_ULTRALYTICS_KEYS = ("stride", "task", "batch", "imgsz", "names")


def engine_header(source: ModelSource, options: BuildOptions) -> str:
    return header_text(metadata_of(source), options.use_dla_core) if options.ultralytics else ""


def warn_of_ultralytics(
    source: ModelSource, engine: Path, profiles: Sequence[Profile], backend: Backend
) -> None:
    """What its loader takes for granted."""
    metadata = metadata_of(source)
    if missing := [key for key in _ULTRALYTICS_KEYS if key not in metadata]:
        warn(
            f"--ultralytics: the metadata of {source.name} lacks {', '.join(missing)}, which its "
            "loader reads. Use the ONNX file as Ultralytics exported it."
        )
    if [spec.name for spec in source.inputs] != ["images"]:
        warn("--ultralytics: its loader feeds one input named 'images', and this model differs.")
    if engine.suffix != ".engine":
        warn(f"--ultralytics: its loader knows an engine by the suffix .engine, unlike {engine}.")
    if backend.name == "rtx":
        warn(
            f"--ultralytics: its loader uses mainline TensorRT, and cannot load {backend}'s engine."
        )
    if len(profiles) > 1:
        warn("--ultralytics: its loader uses only the first profile.")
    size = [int(number) for number in re.findall(r"\d{1,9}", metadata.get("imgsz", ""))]
    shapes = profiles[0].get("images") if profiles else None
    if shapes is not None and len(size) == 2 and len(shapes.opt) == 4:
        sides = zip(shapes.min[2:], size, shapes.max[2:], strict=True)
        if not all(low <= side <= high for low, side, high in sides):
            warn(
                f"--ultralytics: the model's imgsz is {size}, and the engine takes "
                f"{list(shapes.min)} to {list(shapes.max)}. Widen it with --dims."
            )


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
    is_new: bool,
) -> str | None:
    """Bring Triton's entry up to date, if one was asked for, and return its plan."""
    entry = triton_entry(source, options)
    if entry is None:
        return None
    tensors = interface.specs(source.inputs), interface.specs(source.outputs)
    profiles = interface.profiles(profiles)
    plan = write_triton_entry(
        entry, engine, *tensors, profiles, has_int64=backend.has_int64, is_new=is_new
    )
    if options.version_compatible:
        warn(
            "Triton loads a version-compatible engine only if it is started with "
            "--backend-config=tensorrt,version-compatible=true."
        )
    return str(plan)
