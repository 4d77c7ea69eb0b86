"""One run of the float model: proof that it works on the data, and the shape of every tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtq.errors import InputError, MachineError
from trtq.graph.branches import scopes_of
from trtq.graph.constants import is_constant
from trtq.graph.ir import Graph, op_of
from trtq.graph.operators import LAYER_OPS
from trtq.graph.quantizers import is_q
from trtq.graph.signature import Feed, Shape
from trtq.graph.types import shapes_for_inputs
from trtq.graph.writer import Writer
from trtq.ort.bfloat16 import BFLOAT16
from trtq.ort.blame import FloatModelError, blaming_the_model
from trtq.ort.plugins import missing_operator, past_plugins, runnable_part
from trtq.ort.routes import find_routes
from trtq.ort.session import BYTES_PER_ELEMENT, Session
from trtq.ort.supplied import is_supplied
from trtq.samples.profile import shapes_to_fill_in
from trtq.samples.store import Samples
from trtq.system.memory import physical_bytes


def custom_operators(graph: Graph) -> list[str]:
    """The operators that ONNX Runtime lacks, each with a node that uses it."""
    return list(filter(None, map(missing_operator, graph.nodes)))


def has_runnable_layer(graph: Graph) -> bool:
    """Or no plugin at all."""
    stuck = past_plugins(graph)
    return not stuck or any(op_of(n) in LAYER_OPS and n.name not in stuck for n in graph.nodes)


def require_runnable(graph: Graph) -> None:
    if not has_runnable_layer(graph):
        raise InputError(
            f"ONNX Runtime cannot run the custom operator {custom_operators(graph)[0]}, and no "
            "layer comes before it, so nothing can be calibrated or measured. Supply it with "
            "--custom-ops, as a Python function or a library for ONNX Runtime, or pass a TensorRT "
            "text cache to --calib."
        )


def unseen_nodes(
    graph: Graph, samples: Samples, runs: Sequence[int], device: str
) -> dict[str, str]:
    """Those that none of `runs` reaches, each with the reason."""
    stuck = past_plugins(graph)
    found = {
        name: f"it follows {cause}, which --custom-ops does not supply"
        for name, cause in stuck.items()
    }
    return untaken_nodes(graph, samples, runs, device) | found


def untaken_nodes(
    graph: Graph, samples: Samples, runs: Sequence[int], device: str
) -> dict[str, str]:
    """Those in a branch that none of `runs` takes, each with the reason."""
    part = runnable_part(graph)
    taken = {each for route in find_routes(part, samples, runs, device) for each in route.branches}
    return {
        name: f"it is in {branch}, which no sample takes"
        for name, scope in scopes_of(part)[0].items()
        for branch in reversed(scope)
        if branch not in taken
    }


def tensor_shapes(
    graph: Graph, samples: Samples, device: str, *, infer: bool = True
) -> dict[str, Shape]:
    """In the first run that has each tensor. With made-up samples, or without `infer`, the model is
    really run, which shows whether it works."""
    part, shapes = runnable_part(graph), dict[str, Shape]()
    routes = find_routes(part, samples, range(len(samples)), device) if part.outputs else []
    for route in routes:
        shapes = _shapes_in(route.graph, samples, route.runs[0], device, infer) | shapes
    if device == "cpu" and shapes:
        _require_memory(shapes, samples)
    return shapes


def _require_memory(shapes: Mapping[str, Shape], samples: Samples) -> None:
    """Or the system would kill the process later, with no word of the cause."""
    name = max(shapes, key=lambda each: math.prod(shapes[each]))
    needed, there = BYTES_PER_ELEMENT * math.prod(shapes[name]), physical_bytes()
    if needed > there:
        remedy = "Use smaller samples or a smaller batch."
        if samples.is_synthetic and any(spec.is_dynamic for spec in samples.inputs):
            remedy = f"Give smaller shapes: {shapes_to_fill_in(samples.inputs)}"
        raise MachineError(
            f"tensor {name!r} is {list(shapes[name])}, so a run needs about {needed / 1e9:.0f} GB "
            f"of memory, and this machine has {there / 1e9:.0f}. {remedy}"
        )


def _shapes_in(
    graph: Graph, samples: Samples, run: int, device: str, infer: bool
) -> dict[str, Shape]:
    feed = samples[run]
    shapes = inferred_shapes(graph, feed) if infer and not samples.is_synthetic else None
    try:
        return shapes or survey(graph, feed, device)
    except FloatModelError as error:
        if not samples.is_synthetic or not any(spec.is_dynamic for spec in samples.inputs):
            raise
        line = shapes_to_fill_in(samples.inputs)
        raise FloatModelError(f"{error} With no data, fill in {line}", error.cause, feed) from None


def survey(graph: Graph, feed: Feed, device: str = "cpu") -> dict[str, Shape]:
    probe = graph.clone()
    write = Writer(probe, "survey")
    nodes, probe.nodes = probe.nodes, []
    shapes: dict[str, Any] = {}
    past_custom = False  # where inference stops, though the results are tensors
    for node in nodes:
        probe.nodes.append(node)
        past_custom = past_custom or is_supplied(node)
        if "Sequence" not in op_of(node) or op_of(node) in ("SequenceAt", "ConcatFromSequence"):
            typed = [
                t for t in node.outputs if t.name and (past_custom or _has_shape_kernel(t, node))
            ]
            for tensor in typed:  # ONNX Runtime has no Shape of FP8 or 4-bit codes
                shapes[tensor.name] = write("Shape", node.inputs[0] if is_q(node) else tensor)
    probe.outputs = [*probe.outputs, *shapes.values()]
    with blaming_the_model(feed):
        results = Session(probe, device, once=True)(feed)
    found = {name: tuple(results[shape.name].tolist()) for name, shape in shapes.items()}
    return found | {name: array.shape for name, array in feed.items()}


def _has_shape_kernel(tensor: gs.Tensor, maker: gs.Node) -> bool:
    if tensor.dtype is None:
        return False
    return is_q(maker) or np.dtype(tensor.dtype).isbuiltin == 1 or tensor.dtype == BFLOAT16


def inferred_shapes(graph: Graph, feed: Feed) -> dict[str, Shape] | None:
    """What `survey` would find, without the run, if inference reaches every tensor."""
    shapes = shapes_for_inputs(graph, {name: array.shape for name, array in feed.items()})
    varying = [name for name, tensor in graph.all_tensors().items() if not is_constant(tensor)]
    return {name: shapes[name] for name in varying} if shapes.keys() >= set(varying) else None


def element_count(shapes: Mapping[str, Shape], names: Iterable[str]) -> int:
    return sum(math.prod(shapes[name]) for name in names if name in shapes)
