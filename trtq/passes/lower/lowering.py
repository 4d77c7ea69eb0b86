"""From a simplified float graph and a plan to the graph that TensorRT gets. Nothing is decided."""

from __future__ import annotations

from collections.abc import Sequence

from trtq.graph.branches import is_lifted
from trtq.graph.convert import nested
from trtq.graph.ir import Graph
from trtq.graph.opset import raise_opset
from trtq.graph.types import infer_types
from trtq.passes.lower.bias_rounding import offset_bias_rounding
from trtq.passes.lower.branches import fit_to_branches
from trtq.passes.lower.flatten_rows import flatten_rows
from trtq.passes.lower.for_parser import fit_to_parser
from trtq.passes.lower.fp16 import convert_to_fp16
from trtq.passes.lower.ort_defaults import shield_from_defaults
from trtq.passes.lower.qdq import insert_pairs, narrow_weights
from trtq.passes.lower.qdq_to_dq import fold_weight_quantizers
from trtq.passes.lower.upsampling import rewrite_upsampling
from trtq.passes.normalize.clamps import leave_clips_to_clamps
from trtq.passes.normalize.lift_branches import lift_branches, share_equal_weights
from trtq.plan.edits import change_codes, scale_inputs, shift_outputs
from trtq.plan.plan import Pair, TargetPlan
from trtq.plan.shifts import apply_shifts
from trtq.plan.token_scales import apply_token_scales, per_token_layers


def lower(source: Graph, plan: TargetPlan) -> Graph:
    """`source` is left as it is."""
    graph = source.clone()
    shift_outputs(graph, plan.recovery)
    scale_inputs(graph, plan.recovery)
    apply_token_scales(graph, per_token_layers(plan.choices), plan.recovery)
    apply_shifts(graph, plan.shifts)
    change_codes(graph, plan.recovery, plan.weight_pairs)
    offset_bias_rounding(graph, plan)

    weights: Sequence[Pair] = plan.weight_pairs
    if plan.fp16:
        convert_to_fp16(graph, plan.fp16, {(pair.node, pair.slot) for pair in weights})
    if not plan.target.has_int8_convtranspose:
        weights = rewrite_upsampling(graph, weights)
        rewrite_upsampling(graph, plan.activation_pairs)  # a computed kernel keeps its one scale
    narrow_weights(graph, [pair for pair in weights if pair.node in plan.fp16 & plan.float_weights])
    flatten_rows(graph, weights)
    pairs = (*plan.activation_pairs, *weights)
    graph = _at_opset(graph, max((pair.spec.format.lowest_opset for pair in pairs), default=0))
    insert_pairs(graph, pairs, plan.fp16)
    leave_clips_to_clamps(graph)
    if plan.target.takes_quantized_constants:
        fold_weight_quantizers(graph, but_for=plan.float_weights)
    share_equal_weights(graph)
    fit_to_branches(graph, plan.target)
    shield_from_defaults(graph)
    return fit_to_parser(nested(graph), plan.target)


def _at_opset(graph: Graph, opset: int) -> Graph:
    """Converting puts lifted branches back in their bodies, where no pair could reach them."""
    lifted = {node.name for node in graph.nodes if is_lifted(node)}
    raised = raise_opset(graph, opset)
    if lift_branches(raised, lambda node: node.name in lifted):
        infer_types(raised)
    return raised
