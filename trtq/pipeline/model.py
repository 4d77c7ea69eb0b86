"""The user's model, in the forms that the stages work on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trtq.errors import InputError
from trtq.graph.ir import Graph
from trtq.graph.opset import WORKING_OPSET
from trtq.graph.protos import default_opset
from trtq.graph.quantizers import Quantizer, is_dq
from trtq.graph.signature import Feed
from trtq.graph.source import ModelSource
from trtq.ort.blame import FloatModelError
from trtq.ort.runtime import RunError
from trtq.ort.session import Session
from trtq.passes.normalize.load import load_as_is, load_standard, simplify
from trtq.passes.normalize.name_nodes import name_nodes
from trtq.passes.requantize.dynamic import undo_dynamic_quantization
from trtq.passes.requantize.operators import is_quantized
from trtq.passes.requantize.strip import regularize, strip, without_quantization
from trtq.system.progress import warn
from trtq.targets.target import Target


@dataclass(frozen=True)
class Model:
    """`standard` has the model's own nodes, but for any quantization at run time."""

    source: ModelSource
    standard: Graph
    is_quantized: bool
    was_dynamic: bool  # it quantized at run time


def load_model(source: ModelSource, opset: int = WORKING_OPSET) -> Model:
    graph = load_standard(source, opset)
    was_dynamic = undo_dynamic_quantization(graph)
    if was_dynamic:
        warn(
            "the model quantizes its activations at run time, which TensorRT cannot do. It is "
            "treated as a float model with those weights, and calibrated."
        )
    for frozen in source.frozen:
        for axis, size in enumerate(frozen.spec.shape or ()):
            if (
                isinstance(size, str)
                and frozen.value.shape[axis] == 1
                and axis not in frozen.follows
            ):
                warn(
                    f"--freeze fixes axis {axis} of {frozen.spec.name!r} ({frozen.spec}) at a size "
                    "of 1, since no other input has a dimension of that name. If it should follow "
                    "another input, export the model with one name for both."
                )
    return Model(source, graph, is_quantized(graph), was_dynamic)


def users_graph(model: Model) -> Graph | None:
    """The file as it is, to judge by, with the inputs that --freeze removed. Samples feed those.

    One that quantizes at run time has noise of its own, which no result could match, so there the
    normalized model stands in. A pair whose scale is 0 or not finite is left out.
    """
    unfrozen = model.source.unfrozen
    if model.was_dynamic:
        return load_model(unfrozen).standard if unfrozen else None
    graph = load_as_is(unfrozen or model.source)
    name_nodes(graph)
    if model.is_quantized and any(map(_means_nothing, map(Quantizer, filter(is_dq, graph.nodes)))):
        regularize(graph)
        strip(graph, _means_nothing)
    return graph


def _means_nothing(quantizer: Quantizer) -> bool:
    sizes = np.abs(np.asarray(1 if quantizer.scale is None else quantizer.scale, np.float32))
    return not ((sizes >= np.finfo(np.float32).tiny) & np.isfinite(sizes)).all()


@contextlib.contextmanager
def blaming_fairly(source: ModelSource) -> Iterator[None]:
    """ONNX Runtime runs trtq's copy of the model. Blame the file only if that fails too."""
    try:
        yield
    except FloatModelError as error:
        if error.feed is None or not _runs_as_it_is(source, error.feed):
            raise
        raise InputError(
            f"{source.name} runs in ONNX Runtime, but trtq's normalized copy of it does not: "
            f"{error.cause} That is a fault in trtq; please report it. Until then, export the "
            "model without that node, or pass a TensorRT text cache to --calib."
        ) from None


def _runs_as_it_is(source: ModelSource, feed: Feed) -> bool:
    graph = load_as_is(source)
    name_nodes(graph)
    try:
        Session(graph, once=True)(feed)
    except RunError:
        return False
    return True


def float_graph(model: Model) -> Graph:
    """The simplified float model. Of a quantized one, what is left without its Q/DQ."""
    graph = without_quantization(model.standard) if model.is_quantized else model.standard.clone()
    return simplify(graph)


def for_target(model: Model, target: Target) -> Model:
    """`model`, or the same loaded at an opset that `target` parses, if the user's file allows that.

    Its nodes have the same names either way, so one plan serves both.
    """
    own_opset = default_opset(model.source.skeleton) or 1
    if target.parses_opset(model.standard.opset) or not target.parses_opset(own_opset):
        return model
    assert target.highest_opset is not None
    older = load_model(model.source, target.highest_opset)
    # Nodes that ONNX's converter adds are named after their position, which depends on the opset.
    names = {node.outputs[0].name: node.name for node in model.standard.nodes}
    for node in older.standard.nodes:
        node.name = names.get(node.outputs[0].name) or older.standard.fresh(node.name)
    older.standard.taken |= dict.fromkeys(set(names.values()) - older.standard.taken.keys(), 0)
    return older
