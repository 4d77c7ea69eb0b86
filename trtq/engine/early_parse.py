"""Before calibrating, ask TensorRT-RTX's own parser. It publishes no source to read its rules from,
and it needs no GPU."""

from __future__ import annotations

from collections.abc import Sequence

from trtq.engine.tensorrt.build.builder import parses
from trtq.engine.tensorrt.compat import Backend
from trtq.errors import BuildError
from trtq.graph.save import save_graph
from trtq.graph.signature import Profile
from trtq.options import BuildOptions
from trtq.passes.lower.dimension_names import drop_untrue_names
from trtq.passes.lower.pin_size_inputs import with_pinned_sizes
from trtq.pipeline.importable import float_graph_for_parser
from trtq.pipeline.model import Model
from trtq.system.files import temporary_folder
from trtq.targets.target import Target


def require_parsed(
    model: Model,
    target: Target,
    backend: Backend,
    options: BuildOptions,
    profiles: Sequence[Profile],
    shape_values: Profile,
) -> None:
    """`shape_values` are the ranges of the inputs that may decide a shape."""
    if backend.name != "rtx":
        return
    graph = with_pinned_sizes(float_graph_for_parser(model, target), profiles, shape_values)
    drop_untrue_names(graph, profiles)
    with temporary_folder() as folder:
        save_graph(graph, folder / "model.onnx")
        complaint = parses(folder / "model.onnx", backend, options)
    if complaint is not None:
        raise BuildError(
            f"{backend} cannot read {model.source.name}, so it was not calibrated: {complaint}",
            "Export the model without that node, name a plugin library for it with --plugins, or "
            "try another TensorRT.",
        )
