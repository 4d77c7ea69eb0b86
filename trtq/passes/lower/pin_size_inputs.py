"""Fix the batch axis of an input whose values are sizes, where the profiles have one batch size.

TensorRT takes an input for a shape tensor only if the input's own shape is static.
"""

from __future__ import annotations

from collections.abc import Sequence

from trtq.graph.ir import Graph, is_real, op_of
from trtq.graph.operators import READ_ONLY_SHAPE
from trtq.graph.signature import Profile
from trtq.graph.sizes import sizes_of


def with_pinned_sizes(graph: Graph, profiles: Sequence[Profile], candidates: Profile) -> Graph:
    """`candidates` are the inputs whose values have a known range. `graph` is left as it is."""
    fixed = {}
    for name in candidates:
        shapes = {shape for profile in profiles for shape in profile.get(name, ())}
        if len(shapes) == 1 and _is_size(graph, name):
            fixed[name] = shapes.pop()
    if not fixed:
        return graph
    pinned = graph.clone()
    for tensor in pinned.inputs:
        tensor.shape = fixed.get(tensor.name, tensor.shape)
    return pinned


def _is_size(graph: Graph, name: str) -> bool:
    reached = {name}
    for node in graph.nodes:
        if op_of(node) in READ_ONLY_SHAPE or not any(t.name in reached for t in node.inputs):
            continue
        if any(tensor.name in reached for tensor in sizes_of(node)):
            return True
        reached.update(tensor.name for tensor in node.outputs if not is_real(tensor))
    return False
