"""Which tensors tell whether a quantized model is accurate. The outputs alone can fool a guard.

A model makes its own decisions, as a router or a codebook does, and its outputs show their cost.
But a tiny error reorders or resizes the list that a top-k or an NMS gives, and an integer has no
error to measure. Such outputs are judged at the last float tensors before that, and by agreement.
Where layers go on from such a list, the quantized model is also judged with the float model's.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph import operators as ops
from trtq.graph.constants import is_constant
from trtq.graph.ir import Graph, bodies, is_real, op_of, producer, reroute
from trtq.graph.operators import LAYER_OPS
from trtq.graph.protos import onnx_type
from trtq.graph.signature import Shape
from trtq.plan.size_inputs import decides_a_shape

_SOON = 4  # nodes
_RESIZING = ("TopK", "NonMaxSuppression", "NonZero", "Unique", "Compress")


@dataclass(frozen=True)
class JudgedTensors:
    judged: tuple[str, ...]
    forced: tuple[str, ...]  # decisions that the quantized model takes from the float one
    deciding: tuple[str, ...] = ()  # those of `judged` that its own decisions are made from


def _decides(node: gs.Node) -> bool:
    """Rounding counts where it soon leads to an integer, as it does for a predicted length."""
    op, result = op_of(node), node.outputs[0]
    if op in ops.ROUNDING:
        readers = [node]
        for _ in range(_SOON):
            readers = [each for reader in readers for each in reader.outputs[0].outputs]
            if any(op_of(each) not in ops.ROUNDING and _decides(each) for each in readers):
                return True
    to_integer = op == "Cast" and result.dtype is not None and np.dtype(result.dtype).kind in "iu"
    return op in ops.DISCRETE or (to_integer and is_real(node.inputs[0]))


def find_judged_tensors(graph: Graph, shapes: Mapping[str, Shape]) -> JudgedTensors:
    deep: set[str] = set()  # changed by quantization
    decided: set[str] = set()  # and past a decision
    resumed: set[str] = set()  # and past a layer after that
    for node in graph.nodes:
        op, names = op_of(node), {tensor.name for tensor in node.inputs}
        results = {tensor.name for tensor in node.outputs if tensor.name}
        is_layer = op in LAYER_OPS or any(True for _ in bodies(node))
        if (is_layer or names & deep) and op not in ops.READ_ONLY_SHAPE:
            deep |= results
        if names & decided or (names & deep and _decides(node)):
            decided |= results
        if names & resumed or (is_layer and names & decided):
            resumed |= results

    listed = _lists(graph, deep, shapes)
    judged: dict[str, None] = {}
    deciding = _decision_inputs(graph, deep, decided)
    seen: set[str] = set()
    stack = [(tensor, True) for tensor in reversed(graph.outputs)]
    while stack:
        tensor, is_output = stack.pop()
        if tensor.name in seen or not tensor.name or is_constant(tensor):
            continue
        seen.add(tensor.name)
        node = producer(tensor)
        is_aligned = tensor.name not in listed and is_output
        if _is_continuous(tensor) and (
            tensor.name not in decided or tensor.name in resumed or is_aligned
        ):
            if is_output or tensor.name in deep:
                judged[tensor.name] = None
            if tensor.name in decided:
                stack += [(each, False) for each in deciding]
        elif node is not None and (tensor.name in deep or tensor.name in decided):
            stack += [(each, False) for each in reversed(node.inputs)]
    if listed.intersection(judged):
        forced = [t.name for node in graph.nodes if _decides(node) for t in node.outputs]
        return JudgedTensors(tuple(judged), tuple(name for name in forced if name in deep))
    own = [each.name for each in deciding if each.name in judged and decided.intersection(judged)]
    return JudgedTensors(tuple(judged), (), tuple(own))


def _is_continuous(tensor: gs.Tensor) -> bool:
    """Not if it is only a decision in a float type."""
    while is_real(tensor) and op_of(producer(tensor)) in ops.RESHAPES | {"Cast"}:
        tensor = producer(tensor).inputs[0]
    return is_real(tensor) and op_of(producer(tensor)) not in ops.ROUNDING


def _lists(graph: Graph, deep: set[str], shapes: Mapping[str, Shape]) -> set[str]:
    """The tensors whose length or order a decision sets, until a sum or a scatter undoes that."""
    lengths: dict[str, set[int | None]] = {}  # of each such tensor: the k of a top-k, or None
    for node in graph.nodes:
        op, found = op_of(node), set[int | None]()
        if not op.startswith(("Reduce", "Scatter")):
            found = found.union(*(lengths.get(tensor.name, ()) for tensor in node.inputs))
        if _decides(node) and any(tensor.name in deep for tensor in node.inputs):
            result = node.outputs[0].name
            if op == "TopK" and result in shapes:
                found |= {shapes[result][node.attrs.get("axis", -1)]} - {1}
            elif op in _RESIZING or decides_a_shape(graph, result):
                found.add(None)
        lengths |= {tensor.name: found for tensor in node.outputs if found}
    return {
        name
        for name, found in lengths.items()
        if None in found or name not in shapes or found.intersection(shapes[name])
    }


def _decision_inputs(graph: Graph, deep: set[str], decided: set[str]) -> list[gs.Tensor]:
    first = [node for node in graph.nodes if _decides(node) and node.outputs[0].name in decided]
    return [t for node in first for t in node.inputs if t.name in deep and t.name not in decided]


def force(graph: Graph, tensors: JudgedTensors) -> None:
    """Turn the forced tensors into inputs of the same names."""
    known = graph.all_tensors()
    for tensor in (known[name] for name in tensors.forced if name in known):
        dtype = np.float32 if is_real(tensor) else tensor.dtype
        given = gs.Variable(tensor.name, np.dtype(dtype))
        tensor.name = graph.fresh(tensor.name)
        graph.inputs.append(given)
        typed = graph.add("Cast", [given], tensor.name, to=onnx_type(tensor.dtype))
        reroute(tensor, typed, list(tensor.outputs))
