"""One 8-bit format for a network, where its target cannot hold FP8 and INT8 together."""

from __future__ import annotations

from trtq.graph.ir import Graph
from trtq.plan.layer_formats import why_not
from trtq.plan.placement import edge_formats, planned_edges
from trtq.plan.plan import Plan
from trtq.targets.formats import FP8, INT8, Format
from trtq.targets.target import Target


def in_the_other_format(graph: Graph, plan: Plan, target: Target) -> dict[str, str]:
    """The nodes that must go to float, each with its reason, whoever chose their format.

    INT8 gives way if it only stands in for FP8. Otherwise the format with less of the work does.
    """
    precisions = {each.precision for each in plan.layers.values()}
    if target.mixes_fp8_with_int8 or "fp4" in precisions:  # which only Blackwell runs
        return {}
    formats: tuple[Format, ...] = FP8, INT8
    readers = {format: _readers(graph, plan, format) for format in formats}
    if not all(readers.values()):
        return {}

    def work(format: Format) -> int:
        return sum(plan.layers[name].macs or 1 for name in readers[format] if name in plan.layers)

    keeps_fp8 = only_stands_in(graph, plan) or work(FP8) >= work(INT8)
    kept, other = (FP8, INT8) if keeps_fp8 else (INT8, FP8)
    reason = f"{target.title} takes no {other} layer beside {kept} ones before Blackwell"
    return dict.fromkeys(readers[other], reason)


def only_stands_in(graph: Graph, plan: Plan) -> bool:
    """Whether the plan is of FP8, with INT8 only in the layers that FP8 has no kernel for."""
    nodes = graph.by_name()
    in_int8 = (name for name, each in plan.layers.items() if each.format is INT8)
    return plan.format is FP8 and all(why_not(nodes[name], FP8) for name in in_int8)


def _readers(graph: Graph, plan: Plan, format: Format) -> list[str]:
    edges = edge_formats(graph, plan.layers, planned_edges(graph, plan), plan.format)
    names = [name for name, each in plan.layers.items() if each.precision == format.name]
    names += [edge.node for edge, each in edges.items() if each is format]
    names += [pair.node for pair in plan.model_pairs if pair.spec.format is format]
    return list(dict.fromkeys(names))
