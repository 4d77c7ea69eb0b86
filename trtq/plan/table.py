"""What a plan means to a builder that has a calibration table, and no Q/DQ.

Such a builder may run any node in INT8 whose tensors have scales. So the nodes between quantized
layers are taken to be INT8, with every tensor that they read or write, and all others are pinned to
float. That includes all that follows the last quantized layer, such as a detector's decoding.

A node that only picks, moves or clips values rounds nothing if its input has its result's scale. So
a tensor that only such nodes read takes their range, and a builder's fusing them changes nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import onnx_graphsurgeon as gs

from trtq.errors import InputError
from trtq.graph import operators as ops
from trtq.graph.constants import is_constant
from trtq.graph.disjoint_sets import DisjointSets
from trtq.graph.ir import Graph, constant_at, is_float, op_of, producers, varying_tensors
from trtq.plan.placement import quantized_edges, range_source, residual_branch
from trtq.plan.plan import Plan
from trtq.targets.target import Target

_PICKING = ops.MOVES | {"Concat", "MaxPool", "GlobalMaxPool"}
_COMPUTING = {
    *("Add", "Sub", "Mul", "Sum", "Max", "Min", "BatchNormalization", "Resize", "ReduceMean"),
    *("Relu", "Clip", "LeakyRelu", "PRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish"),
}
_MAY_BE_INT8 = _PICKING | _COMPUTING | ops.POOLS


@dataclass(frozen=True)
class TablePlacement:
    int8_nodes: tuple[str, ...]
    float_nodes: tuple[str, ...]  # the others that make activations
    quantized: dict[str, float]  # the range of each tensor that an INT8 node reads or writes
    unused: dict[str, float]  # of the others before a quantized layer, so that no region has a gap


def activations(graph: Graph) -> list[str]:
    """The tensors that a table may have a scale for."""
    varying = varying_tensors(graph)
    for node in (node for node in graph.nodes if op_of(node) in ops.LAYER_OPS):
        varying.update(tensor.name for tensor in node.inputs[:2] if not is_constant(tensor))
    return [
        name for name, each in graph.all_tensors().items() if name in varying and is_float(each)
    ]


def place_table(
    graph: Graph, plan: Plan, ranges: Mapping[str, float], target: Target
) -> TablePlacement:
    """`graph` is the plan's, perhaps with nodes rewritten. `ranges` has each tensor's own."""
    data = set(activations(graph))
    nodes = [node for node in graph.nodes if _named(node.outputs, data)]
    layers = set(plan.quantized_layers)
    for node in (node for node in nodes if node.name in layers):
        for name in (name for name in _tensors(node, data) if name not in ranges):
            raise InputError(
                f"there is no range for {name!r}, and a table needs one on both sides of "
                f"{node.name!r}. Pass --calib with samples."
            )
    able = [node for node in nodes if ranges.keys() >= set(_tensors(node, data))]
    int8 = _in_int8(able, plan)
    inside = [node for node in nodes if node.name in int8]

    wanted = _ranges_wanted(graph, inside, data, ranges)
    sets = DisjointSets[str]()
    for node in inside:
        if op_of(node) in ops.SHARE_SCALE or (target.on_dla and op_of(node) in ops.POOLS):
            for name in _named(node.inputs, data):
                sets.join(name, node.outputs[0].name)
    quantized: dict[str, float] = {}
    for group in sets.partition(list(wanted)):
        quantized |= dict.fromkeys(group, max(wanted[name] for name in group))

    early = _feeding(nodes, layers, {node.name for node in nodes})
    others = (name for node in nodes if node.name in early for name in _tensors(node, data))
    return TablePlacement(
        int8_nodes=tuple(node.name for node in inside),
        float_nodes=tuple(node.name for node in nodes if node.name not in int8),
        quantized=quantized,
        unused={name: ranges[name] for name in others if name in ranges and name not in quantized},
    )


def without_spared_inputs(graph: Graph, plan: Plan, placed: TablePlacement) -> TablePlacement:
    """Where nothing can be pinned, a layer stays float by its input's having no scale, nor one to
    borrow. No builder can then round that tensor."""
    tensors, quantized = graph.all_tensors(), dict(placed.quantized)
    chosen = (name for name, each in plan.layers.items() if each.spared or each.pinned)
    floats = [name for name in chosen if not plan.layers[name].is_quantized]
    for edge in quantized_edges(graph, floats, ()):
        while name := range_source(tensors[edge.tensor], quantized):
            del quantized[name]
    return replace(placed, quantized=quantized, unused={})


def _in_int8(nodes: list[gs.Node], plan: Plan) -> set[str]:
    layers = set(plan.quantized_layers)
    free = {
        node.name
        for node in nodes
        if op_of(node) in _MAY_BE_INT8 and node.name not in plan.fp32
        if node.name in plan.residuals or not residual_branch(node)
    }
    feeding, found = _feeding(nodes, layers, free), set(layers)
    for node in (node for node in nodes if node.name in free):
        makers = {maker.name for maker in producers(node)}
        is_fused = _is_rectifier(node) and not makers.isdisjoint(layers)
        if is_fused or (node.name in feeding and not makers.isdisjoint(found)):
            found.add(node.name)
    return found


def _feeding(nodes: list[gs.Node], layers: Collection[str], through: Collection[str]) -> set[str]:
    """`layers`, and the nodes of `through` that reach one by way of such nodes."""
    found = set(layers)
    for node in reversed(nodes):
        readers = (reader.name for tensor in node.outputs for reader in tensor.outputs)
        if node.name in through and not found.isdisjoint(readers):
            found.add(node.name)
    return found


def _ranges_wanted(
    graph: Graph, inside: list[gs.Node], data: Collection[str], ranges: Mapping[str, float]
) -> dict[str, float]:
    """For each tensor of the INT8 nodes, the widest range that any of its readers needs."""
    passing = {n.name for n in inside if op_of(n) in _PICKING or _is_rectifier(n)}
    wanted: dict[str, float] = {}

    def needed_by(reader: gs.Node, name: str) -> float:
        if reader.name not in passing:
            return ranges[name]
        return max(wanted[result] for result in _named(reader.outputs, data))

    involved = {name for node in inside for name in _tensors(node, data)}
    made = [tensor for node in graph.nodes for tensor in node.outputs]
    for tensor in (each for each in reversed([*graph.inputs, *made]) if each.name in involved):
        readers = [each for each in tensor.outputs if op_of(each) not in ops.READ_ONLY_SHAPE]
        needs = [needed_by(reader, tensor.name) for reader in readers]
        if graph.is_output(tensor) or not needs:
            needs.append(ranges[tensor.name])
        wanted[tensor.name] = max(needs)
    return dict(reversed(wanted.items()))


def _is_rectifier(node: gs.Node) -> bool:
    low = constant_at(node, 1) if op_of(node) == "Clip" else None
    return op_of(node) == "Relu" or (low is not None and low.item() == 0)


def _tensors(node: gs.Node, data: Collection[str]) -> list[str]:
    return _named([*node.inputs, *node.outputs], data)


def _named(tensors: list[gs.Tensor], data: Collection[str]) -> list[str]:
    return [tensor.name for tensor in tensors if tensor.name in data]
