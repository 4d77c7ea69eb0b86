"""Where Q/DQ goes: on the inputs of weighted layers and on the skip input of residual Adds.

Never on a layer's output, which would keep TensorRT from fusing what follows it, and never on a
transformer's residual stream, whose outliers INT8 cannot hold.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import onnx_graphsurgeon as gs

from trtq.graph.constants import is_constant
from trtq.graph.disjoint_sets import DisjointSets
from trtq.graph.ir import Graph, bodies, made_by, op_of, producer
from trtq.graph.layers import weighted
from trtq.graph.operators import GLOBAL_POOLS, LAYER_OPS, MOVES, SHARE_SCALE
from trtq.graph.protos import all_nodes
from trtq.graph.quantizers import dequantizer_of
from trtq.graph.work import does_work
from trtq.plan.layer_formats import can_be_quantized, quantized_decision, why_not
from trtq.plan.plan import Decision, Pair, Plan
from trtq.targets.formats import INT8, Format

_GATE_LENGTH = 16  # nodes from a squeeze-and-excite pool to its Mul
_LONGEST_BRANCH = 8  # nodes: enough to tell a residual block from its shortcut
_NO_WEIGHT = "this Einsum is not the product of one activation and one weight"
_RECURRENT = "a recurrent layer's state has no place for Q/DQ"


class Edge(NamedTuple):
    """Input `slot` of `node`, which reads the activation `tensor`."""

    node: str
    slot: int
    tensor: str


def default_decisions(
    graph: Graph, format: Format, block_size: int | None = None
) -> dict[str, Decision]:
    gates, decisions = _gate_layers(graph), {}
    for node in graph.nodes:
        if op_of(node) in LAYER_OPS:
            objection = _objection(node, gates, format)
            decision = Decision(op=node.op, reason=objection or "weighted layer")
            if objection is None:
                decision = quantized_decision(decision, node, format, block_size)
            decisions[node.name] = decision
        elif does_work(node):  # listed so that its work counts
            reason = _NO_WEIGHT if node.op == "Einsum" else _RECURRENT
            decisions[node.name] = Decision(op=node.op, reason=reason)
        for inner in (each for body in bodies(node) for each in all_nodes(body)):
            if inner.op_type in LAYER_OPS and not inner.domain:
                reason = f"inside the body of {node.op} {node.name!r}, which is left as it is"
                decisions[inner.name] = Decision(op=inner.op_type, float_type="fp32", reason=reason)
    return decisions


def _objection(node: gs.Node, gates: Collection[str], format: Format) -> str | None:
    layer = weighted(node)
    if not can_be_quantized(node):
        return "has no constant float weight"
    if not can_be_quantized(node, format):
        return why_not(node, format)
    if layer is None and node.op.startswith("Conv"):
        return f"its kernel is computed, and gets one scale in {format}: --include asks for that"
    if layer is None:
        return (
            f"multiplies two activations: that is {format} only in attention that fuses and loses "
            "little"
        )
    if node.op == "ConvTranspose" and layer.groups > 1:
        return "grouped ConvTranspose: no weight axis lists its output channels"
    if layer.axis is None:
        return f"its weight is a vector: there is too little work for {format} to save"
    if node.name in gates:
        return f"squeeze-and-excite gate: {format} adds kernels and saves no work"
    return None


def _gate_layers(graph: Graph) -> set[str]:
    """Layers on a branch that pools a tensor to a vector and multiplies it back in."""
    found: set[str] = set()
    for pool in graph.nodes:
        if op_of(pool) not in GLOBAL_POOLS | {"AveragePool"}:
            continue
        node = pool
        branch: list[str] = []
        for _ in range(_GATE_LENGTH):
            readers = [r for r in node.outputs[0].outputs if op_of(r) != "Shape"]
            if not readers:
                break
            node = readers[-1]
            if op_of(node) == "Mul" and any(tensor is pool.inputs[0] for tensor in node.inputs):
                found.update(branch)
                break
            if op_of(node) in LAYER_OPS:
                branch.append(node.name)
    return found


def residual_branch(add: gs.Node, layers: Collection[str] | None = None) -> tuple[str, int] | None:
    """For an Add that a convolution can fuse: that convolution, and the slot of the skip input."""
    if op_of(add) != "Add" or any(map(is_constant, add.inputs)):
        return None
    left, right = add.inputs
    if left is right or _is_broadcast(left, right):
        return None
    mains = [
        (_depth(tensor), slot)
        for slot, tensor in enumerate(add.inputs)
        if made_by(tensor) == "Conv" and len(tensor.outputs) == 1
    ]
    if not mains:
        return None
    slot = max(mains)[1]
    conv = add.inputs[slot].inputs[0].name
    return (conv, 1 - slot) if layers is None or conv in layers else None


def _is_broadcast(left: gs.Tensor, right: gs.Tensor) -> bool:
    if left.shape is None or right.shape is None:
        return bool({made_by(left), made_by(right)} & {"Unsqueeze", "Reshape"})
    sizes = zip(left.shape[1:], right.shape[1:], strict=False)
    return len(left.shape) != len(right.shape) or any((a == 1) != (b == 1) for a, b in sizes)


def _depth(tensor: gs.Tensor) -> int:
    """The length of the unbranched path that ends in `tensor`: a shortcut's is the shorter."""
    depth = 0
    while len(tensor.outputs) == 1 and depth < _LONGEST_BRANCH:
        node = producer(tensor)
        if node is None or not node.inputs:
            break
        tensor, depth = node.inputs[0], depth + 1
    return depth


def residual_adds(graph: Graph, layers: Collection[str]) -> tuple[str, ...]:
    """The residual Adds after `layers`, but for those that end the model and so stay float."""
    chosen = set(layers)
    return tuple(
        node.name
        for node in graph.nodes
        if residual_branch(node, chosen) and not graph.is_output(node.outputs[0])
    )


def quantized_edges(graph: Graph, layers: Iterable[str], residuals: Iterable[str]) -> list[Edge]:
    chosen, adds, edges = set(layers), set(residuals), []
    for node in graph.nodes:
        if node.name in chosen:
            slots = [slot for slot in (0, 1) if not is_constant(node.inputs[slot])]
        elif node.name in adds and (branch := residual_branch(node)):
            slots = [branch[1]]
        else:
            continue
        slots = [slot for slot in slots if dequantizer_of(node.inputs[slot]) is None]
        edges += [Edge(node.name, slot, node.inputs[slot].name) for slot in slots]
    return edges


def planned_edges(graph: Graph, plan: Plan) -> list[Edge]:
    """The inputs that `plan` quantizes with its own ranges."""
    layers = [name for name, d in plan.layers.items() if d.activations and not d.from_model]
    return _not_taken(quantized_edges(graph, layers, plan.residuals), plan.model_pairs)


def edge_formats(
    graph: Graph, decisions: Mapping[str, Decision], edges: Iterable[Edge], default: Format
) -> dict[Edge, Format]:
    """That of the layer which reads each. A residual Add's is its convolution's."""
    nodes, formats = graph.by_name(), {}
    for edge in edges:
        branch = None if edge.node in decisions else residual_branch(nodes[edge.node])
        decision = decisions.get(branch[0] if branch else edge.node)
        spec = decision.activations if decision else None
        formats[edge] = spec.format if spec else INT8 if default.is_for_weights_alone else default
    return formats


def candidate_edges(
    graph: Graph,
    decisions: Mapping[str, Decision],
    model_pairs: Iterable[Pair] = (),
    products: Collection[str] = (),
) -> list[Edge]:
    """Every edge that a plan may quantize, so that one calibration serves any --exclude.

    Products of two activations are costly to calibrate, so only those count that are asked for
    or in `products`.
    """
    layers = [
        node.name
        for node in graph.nodes
        if can_be_quantized(node)
        if weighted(node) or decisions[node.name].is_quantized or node.name in products
        if not decisions[node.name].from_model
    ]
    return _not_taken(quantized_edges(graph, layers, residual_adds(graph, layers)), model_pairs)


def _not_taken(edges: Iterable[Edge], model_pairs: Iterable[Pair]) -> list[Edge]:
    taken = {(pair.node, pair.slot) for pair in model_pairs}
    return [edge for edge in edges if (edge.node, edge.slot) not in taken]


def edge_tensors(edges: Iterable[Edge]) -> list[str]:
    return list(dict.fromkeys(edge.tensor for edge in edges))


def scale_groups(graph: Graph, tensors: Iterable[str]) -> list[tuple[str, ...]]:
    """Partition `tensors`. Two share a scale if Concat and MaxPool alone make one of the other,
    or both of a third, as they do of a UNet's skip connection."""
    known, names, sets = graph.all_tensors(), list(tensors), DisjointSets[str]()
    stack, seen = [known[name] for name in names], set(names)
    while stack:
        result = stack.pop()
        if made_by(result) in SHARE_SCALE:
            for tensor in result.inputs[0].inputs:
                if not is_constant(tensor):
                    sets.join(tensor.name, result.name)
                    if tensor.name not in seen:
                        seen.add(tensor.name)
                        stack.append(tensor)
    return [tuple(group) for group in sets.partition(names)]


def range_source(tensor: gs.Tensor, known: Collection[str]) -> str | None:
    """`tensor` if it is in `known`, or else the nearest one there whose range holds for it."""
    while tensor.name not in known:
        node = producer(tensor)
        if node is None or op_of(node) not in MOVES | {"MaxPool", "Relu", "Cast"}:
            return None
        tensor = node.inputs[0]
    return str(tensor.name)
