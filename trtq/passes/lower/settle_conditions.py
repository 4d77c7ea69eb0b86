"""Replace each If whose condition follows from fixed sizes by the branch that it always takes.

PyTorch writes such an If for `tile` and `squeeze`. Its branches differ in shape, which TensorRT
refuses unless the condition is a plain constant.
"""

from __future__ import annotations

from trtq.graph.branches import SIDES, is_lifted, take_branch
from trtq.graph.ir import Graph, op_of
from trtq.graph.known_values import known_values
from trtq.graph.sizes import follows_from_shapes
from trtq.graph.types import infer_types
from trtq.passes.normalize.lift_branches import lift_branches


def settle_conditions(graph: Graph) -> int:
    """Returns how many were replaced. The shapes that follow from one may settle the next."""
    total = 0
    while taken := _settle_once(graph):
        infer_types(graph)
        total += taken
    return total


def _settle_once(graph: Graph) -> int:
    conditionals = [node for node in graph.nodes if op_of(node) == "If"]
    names = [node.inputs[0].name for node in conditionals if follows_from_shapes(node.inputs[0])]
    if not names:
        return 0
    sized = graph.clone()
    infer_types(sized, through_values=True)
    known = known_values(sized, map(sized.all_tensors().__getitem__, names))
    settled = [node for node in conditionals if node.inputs[0].name in known]
    lift_branches(graph, lambda node: any(node is each for each in settled))
    lifted = list(filter(is_lifted, settled))
    for node in reversed(lifted):
        if node.inputs:  # unless only a branch that is gone read its results
            take_branch(graph, node, SIDES[0 if known[node.inputs[0].name].all() else 1])
    return len(lifted)
