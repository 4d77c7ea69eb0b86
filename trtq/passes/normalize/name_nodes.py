"""Give every node a name of its own: plans are keyed by name, and TensorRT refuses duplicates.

The first node with a name keeps it. A nameless one is called after its operator and position.
"""

from __future__ import annotations

from trtq.graph.ir import Graph, bodies
from trtq.graph.protos import all_nodes


def name_nodes(graph: Graph) -> None:
    seen: set[str] = set()

    def unique(name: str, op: str) -> str:
        if not name or name in seen:
            name = graph.fresh(name or f"{op}_{len(seen)}")
        seen.add(name)
        return name

    for node in graph.nodes:
        node.name = unique(node.name, node.op)
    for body in (body for node in graph.nodes for body in bodies(node)):
        del body.value_info[:]  # may be stale
        for inner in all_nodes(body):
            inner.name = unique(inner.name, inner.op_type)
