"""What moving a layer to float costs, besides its multiply-accumulates."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from trtq.graph.constants import is_constant, size_of
from trtq.graph.ir import Graph
from trtq.graph.layers import weighted
from trtq.graph.signature import Shape
from trtq.plan.plan import Plan
from trtq.plan.protection import work_shares

_BITS_OF_FLOAT = 16
# What the conversions around a depthwise layer count for, since TensorRT-RTX makes them anyway.
_DEPTHWISE_SHARE = 1 / 3


@dataclass(frozen=True)
class SparingCosts:
    """Each by layer, as a share of what all quantized layers have."""

    # What it reads and writes. Beside quantized layers, each tensor is converted or written twice.
    tensors: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    growth: Mapping[str, float] = field(default_factory=dict)  # of weights in blocks, in bytes
    work: Mapping[str, float] = field(default_factory=dict)  # of the layers that run with it

    def work_in(self, plan: Plan) -> Mapping[str, float]:
        total = sum(plan.layer_macs.values()) or 1
        return self.work or {name: count / total for name, count in plan.layer_macs.items()}

    def conversions(self, layers: Iterable[str]) -> float:
        shares = {name: x for each in layers for name, x in self.tensors.get(each, {}).items()}
        return sum(shares.values())


def sparing_costs(graph: Graph, plan: Plan, shapes: Mapping[str, Shape]) -> SparingCosts:
    sizes: dict[str, dict[str, int]] = {}
    counts: dict[str, float] = {}
    bits: dict[str, tuple[float, float]] = {}  # as planned, and in float
    for node in (node for node in graph.nodes if node.name in plan.layers):
        decision, layer = plan.layers[node.name], weighted(node)
        if decision.activations:
            names = [t.name for t in (*node.inputs[:2], node.outputs[0]) if not is_constant(t)]
            sizes[node.name] = {name: math.prod(shapes.get(name, ())) for name in names}
            counts[node.name] = _DEPTHWISE_SHARE if layer and layer.is_depthwise else 1.0
        elif layer and decision.weight and decision.weight.block_size:
            each = decision.weight.format.bits + _BITS_OF_FLOAT / decision.weight.block_size
            bits[node.name] = each * size_of(layer.weight), _BITS_OF_FLOAT * size_of(layer.weight)
    elements = sum({name: size for each in sizes.values() for name, size in each.items()}.values())
    planned = sum(narrow for narrow, _ in bits.values())
    return SparingCosts(
        {
            name: {tensor: counts[name] * size / (elements or 1) for tensor, size in each.items()}
            for name, each in sizes.items()
        },
        {name: (wide - narrow) / planned for name, (narrow, wide) in bits.items()},
        work_shares(graph, plan.layer_macs),
    )
