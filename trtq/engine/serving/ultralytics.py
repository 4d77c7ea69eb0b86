"""An engine for Ultralytics' loader: its header, its profile, and what that loader cannot use.

If any dimension of the input is open, the loader takes the engine to be dynamic. It then pads a
frame only to the model's stride, so that one of 16:9 arrives as 384x640 and not as 640x640, and it
goes on if TensorRT refuses that shape. Its older releases ask the header instead of the engine.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from trtq.engine.tensorrt.compat import Backend
from trtq.errors import InputError
from trtq.graph.signature import Profile, Shape
from trtq.graph.source import ModelSource, metadata_of
from trtq.options import BuildOptions
from trtq.ort.session import Session
from trtq.pipeline.model import Model, float_graph
from trtq.samples.synthetic import synthetic_samples
from trtq.store.engine_header import header_text
from trtq.system.progress import warn

_INPUT = "images"
# Releases of Ultralytics differ in which of these they can do without.
_KEYS = ("stride", "task", "batch", "imgsz", "names")


def engine_header(source: ModelSource, options: BuildOptions, profiles: Sequence[Profile]) -> str:
    """The model's metadata, in which `args` says whether the engine is dynamic."""
    if not options.ultralytics:
        return ""
    metadata = dict(metadata_of(source))
    try:
        exported_with = ast.literal_eval(metadata.get("args", ""))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        exported_with = None
    if isinstance(exported_with, dict) and "dynamic" in exported_with:
        metadata["args"] = str(exported_with | {"dynamic": _is_dynamic(profiles)})
    return header_text(metadata, options.use_dla_core)


def profiles_for_ultralytics(model: Model, profiles: tuple[Profile, ...]) -> tuple[Profile, ...]:
    """Lower the first profile's smallest height and width to the stride, if the loader needs it."""
    metadata = metadata_of(model.source)
    stride = max(_numbers(metadata, "stride"), default=0)
    is_padded = stride and metadata.get("task") != "classify"  # which crops to a square
    if not (is_padded and _is_dynamic(profiles) and list(profiles[0]) == [_INPUT]):
        return profiles
    shapes = profiles[0][_INPUT]
    smallest = (*shapes.min[:2], *(min(side, stride) for side in shapes.min[2:]))
    if len(smallest) != 4 or smallest == shapes.min:
        return profiles
    cause = f"--ultralytics: for a dynamic engine its loader pads a frame only to {stride} pixels"
    if not _runs_at(model, smallest):
        warn(
            f"{cause}, and the model does not run at {list(smallest)}. Predict with rect=False, or "
            "build for one shape: a frame outside the profile gives wrong boxes."
        )
        return profiles
    warn(f"{cause}, so the profile's smallest shape is {list(smallest)}, not {list(shapes.min)}.")
    return ({_INPUT: shapes._replace(min=smallest)}, *profiles[1:])


def warn_of_ultralytics(
    source: ModelSource, engine: Path, profiles: Sequence[Profile], backend: Backend
) -> None:
    """What its loader takes for granted."""
    metadata = metadata_of(source)
    if missing := [key for key in _KEYS if key not in metadata]:
        warn(
            f"--ultralytics: the metadata of {source.name} lacks {', '.join(missing)}, which its "
            "loader reads. Use the ONNX file as Ultralytics exported it."
        )
    if [spec.name for spec in source.inputs] != [_INPUT]:
        warn("--ultralytics: its loader feeds one input named 'images', and this model differs.")
    if engine.suffix != ".engine":
        warn(f"--ultralytics: its loader knows an engine by the suffix .engine, unlike {engine}.")
    if backend.name == "rtx":
        warn(
            f"--ultralytics: its loader uses mainline TensorRT, and cannot load {backend}'s engine."
        )
    if len(profiles) > 1:
        warn("--ultralytics: its loader uses only the first profile.")
    size = _numbers(metadata, "imgsz")
    shapes = profiles[0].get(_INPUT) if profiles else None
    if shapes is not None and len(size) == 2 and len(shapes.opt) == 4:
        sides = zip(shapes.min[2:], size, shapes.max[2:], strict=True)
        if not all(low <= side <= high for low, side, high in sides):
            warn(
                f"--ultralytics: the model's imgsz is {size}, and the engine takes "
                f"{list(shapes.min)} to {list(shapes.max)}. Widen it with --dims."
            )


def _is_dynamic(profiles: Sequence[Profile]) -> bool:
    """TensorRT makes a dimension static where the profiles allow it one size."""
    return len({shape for profile in profiles for shape in profile.get(_INPUT, ())}) > 1


def _numbers(metadata: Mapping[str, str], key: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", metadata.get(key, ""))]


def _runs_at(model: Model, shape: Shape) -> bool:
    """A model with static sides does not, nor one that picks more boxes than so few pixels give."""
    inputs = model.source.inputs
    if not all(spec.accepts(shape) for spec in inputs):
        return False
    try:
        with synthetic_samples(inputs, {_INPUT: shape}) as samples:
            Session(float_graph(model), once=True)(samples[0])
    except InputError:
        return False
    return True
