"""Once there is a plan: the interface that the result gets, and its accuracy with that."""

from __future__ import annotations

from dataclasses import replace

from trtq.graph.operators import LAYER_OPS, MOVES
from trtq.options import QuantizeOptions
from trtq.passes.lower.interface import is_fp16_inside
from trtq.pipeline.asked_interface import state_pairs
from trtq.pipeline.model import Model, float_graph
from trtq.pipeline.planning import PASS_DATA, stats_for_fp16
from trtq.pipeline.prepare import Prepared, measured_anew, require_fp16_flag, require_measured
from trtq.pipeline.request import Request
from trtq.plan.io_precision import fp32_tensors, readers_past_moves
from trtq.system.progress import warn

# Rounding an output to FP16 is noise below -66 dB, which moves such a figure by under 0.05 dB.
_UNMOVED_BELOW_DB = 45.0
_WARNINGS_SHOWN = 5


def settle_interface(
    model: Model, request: Request, prepared: Prepared, options: QuantizeOptions
) -> tuple[Request, Prepared]:
    """Raw images need no new figure: the model gets the very values that it would be fed."""
    asked = request.asked_interface
    if not asked.fp16:
        return replace(request, interface=asked), prepared
    require_fp16_flag(request, prepared.plan.target, prepared.plan.choices.remainder)
    kept = _kept_in_fp32(model, request, prepared, options)
    for name, reason in list(kept.items())[:_WARNINGS_SHOWN]:
        warn(f"{name!r} stays FP32 though FP16 was asked for: {reason}.")
    if len(kept) > _WARNINGS_SHOWN:
        warn(f"{len(kept) - _WARNINGS_SHOWN} more stay FP32. The report lists those that are FP16.")
    fp16 = tuple(name for name in asked.fp16 if name not in kept)
    request = replace(request, interface=replace(asked, fp16=fp16))
    settled = measured_with_interface(model, request, prepared, options)
    if prepared.accuracy.sqnr_db is not None:
        require_measured(settled.accuracy, options)
    return request, settled


def measured_with_interface(
    model: Model, request: Request, prepared: Prepared, options: QuantizeOptions
) -> Prepared:
    """`prepared` has a figure that knows nothing of FP16 inputs and outputs. Give it one that
    does, or none."""
    earlier, fp16 = prepared.accuracy, request.interface.fp16
    if earlier.sqnr_db is None or not any(_may_move_the_figure(prepared, name) for name in fp16):
        return prepared
    again = measured_anew(model, request, prepared, options, "FP16 inputs and outputs")
    figure = again.accuracy.sqnr_db
    if figure is not None and figure > earlier.sqnr_db and not prepared.plan.fp16:
        return prepared  # the builder's flags bring FP16, which only that one has seen
    return again


def _kept_in_fp32(
    model: Model, request: Request, prepared: Prepared, options: QuantizeOptions
) -> dict[str, str]:
    graph, stats = prepared.source, prepared.planned.stats
    if not stats.peaks:  # nothing else was to be FP16
        graph = float_graph(model)
        stats = stats_for_fp16(model, graph, request, options.device)
        if request.samples is None and request.cached is None and request.table is None:
            warn(
                "with no samples, the ranges that decide which inputs and outputs can be FP16 are "
                f"made up. {PASS_DATA}"
            )
    kept = fp32_tensors(graph, stats.peaks, stats.fp32, prepared.plan.choices.fp32)
    for pair in state_pairs(model.source, options, request.origin).items():
        for name, other in (pair, pair[::-1]):
            if other in kept:
                kept.setdefault(name, f"it is one state with {other!r}, which is FP32")
    return {name: kept[name] for name in request.asked_interface.fp16 if name in kept}


def _may_move_the_figure(prepared: Prepared, name: str) -> bool:
    """Not if the figure has seen that tensor rounded to FP16 already."""
    graph, plan, accuracy = prepared.graph, prepared.plan, prepared.accuracy
    tensor = graph.all_tensors()[name]
    if is_fp16_inside(graph, tensor):
        return False
    if graph.is_output(tensor):
        return accuracy.streamed or (accuracy.sqnr_db or 0) > _UNMOVED_BELOW_DB
    if plan.target.strongly_typed or plan.choices.remainder != "fp16":
        return True
    readers = readers_past_moves(prepared.source.all_tensors()[name])
    return any(node.op not in (*LAYER_OPS, *MOVES) or node.name in plan.fp32 for node in readers)
