"""Which tensors tell whether a quantized model is accurate. The outputs alone can fool a guard.

Past a top-k, an NMS or a rounding to an integer, a tiny error reorders or resizes everything. Such
outputs are judged at the last float tensors before that. If layers follow the decision, the
quantized model is given the float model's decision, and its output is judged as well.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph import operators as ops
from trtq.graph.constants import is_constant
from trtq.graph.ir import Graph, bodies, is_real, op_of, producer, reroute
from trtq.graph.operators import LAYER_OPS
from trtq.graph.protos import onnx_type

_SOON = 4  # nodes


@dataclass(frozen=True)
class JudgedTensors:
    judged: tuple[str, ...]
    forced: tuple[str, ...]  # decisions that the quantized model takes from the float one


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


def find_judged_tensors(graph: Graph) -> JudgedTensors:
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

    judged: dict[str, None] = {}
    seen: set[str] = set()
    stack = [(tensor, True) for tensor in reversed(graph.outputs)]
    while stack:
        tensor, is_output = stack.pop()
        if tensor.name in seen or not tensor.name or is_constant(tensor):
            continue
        seen.add(tensor.name)
        node = producer(tensor)
        stable = is_real(tensor) and op_of(node) not in ops.ROUNDING
        if stable and (tensor.name not in decided or tensor.name in resumed):
            if is_output or tensor.name in deep:
                judged[tensor.name] = None
            if tensor.name in resumed:
                stack += [(t, False) for t in _decision_inputs(graph, deep, decided)]
        elif node is not None and (tensor.name in deep or tensor.name in decided):
            stack += [(each, False) for each in reversed(node.inputs)]
    if not resumed.intersection(judged):
        return JudgedTensors(tuple(judged), ())
    forced = [t.name for node in graph.nodes if _decides(node) for t in node.outputs]
    return JudgedTensors(tuple(judged), tuple(name for name in forced if name in deep))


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
