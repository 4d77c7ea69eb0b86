"""Make another tool's quantization sound for TensorRT. Sound pairs stay as they are.

An unsound pair is taken out, and a symmetric one goes where TensorRT wants it: before a layer with
a quantized weight, and on a residual input. Weights keep their trained scales wherever those lie
along the right axis around zero.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.constants import is_constant
from trtq.graph.ir import Graph, op_of, producer
from trtq.graph.layers import weight_axis
from trtq.graph.operators import LAYER_OPS
from trtq.graph.quantizers import Quantizer, dequantizer_of, is_dq
from trtq.graph.signature import Array
from trtq.graph.types import infer_types
from trtq.passes.checks.rules import quantizer_problems
from trtq.passes.lower.qdq import add_pair
from trtq.passes.normalize.einsum_to_matmul import einsum_to_matmul
from trtq.passes.normalize.fold_constants import fold_constants
from trtq.passes.normalize.move_code_clips import move_code_clips
from trtq.passes.requantize.blocks import repair_blocks
from trtq.passes.requantize.formats import repair_fp8, repair_mixed_layers
from trtq.passes.requantize.strip import Grid, Stripped, WeightGrid, regularize, strip
from trtq.plan.complete import has_one_scale
from trtq.plan.placement import quantized_edges, range_source, residual_adds
from trtq.plan.precision import FP16_TINY
from trtq.plan.scales import weight_scales
from trtq.targets.formats import INT8, QuantSpec
from trtq.targets.target import Target

Refit = Callable[[Graph, Mapping[str, Grid]], Mapping[str, float]]
_MENDED_WARNINGS = ("activation-scale-shape", "axis-omitted")


class Repairs(NamedTuple):
    notes: tuple[str, ...]  # what was done
    guessed_seven_bits: bool  # and a range rests on that guess


def repair(
    graph: Graph,
    target: Target,
    refit: Refit | None = None,
    *,
    may_guess: bool = True,
    keep_lone_weights: bool = False,
    in_int4: Collection[str] | None = None,
) -> Repairs:
    """`refit` fits steps to a float graph's tensors on real samples. For one that it leaves out,
    `may_guess` allows taking the model for a 7-bit one. A weight whose layer has no input range
    becomes float, unless `keep_lone_weights` says that calibration will supply one. `in_int4` is
    as for `repair_blocks`."""
    fold_constants(graph)
    clips_on_codes = move_code_clips(graph)
    expanded = regularize(graph)
    if einsum_to_matmul(graph):
        infer_types(graph)
    blocks = repair_blocks(graph, target, in_int4)
    why_float = "TensorRT takes only symmetric INT4 blocks"
    if in_int4 is not None and not in_int4:
        why_float = "they are to be quantized anew"
    fp8_pairs = repair_fp8(graph, target)

    def is_unsound(each: Quantizer) -> bool:
        pair = [each]
        if is_dq(each.node) and each.q is not None:
            pair.append(Quantizer(each.q))
        pair += [Quantizer(reader) for reader in each.node.outputs[0].outputs if is_dq(reader)]
        return any(
            severity == "error" or rule in _MENDED_WARNINGS
            for member in pair
            for severity, rule, _, _ in quantizer_problems(member, graph.opset, target)
        )

    found = strip(graph, is_unsound)
    kept, refitted = _restore_weights(graph, found, target, keep_lone_weights)
    seven_bits = may_guess and _trained_on_seven_bits(found, graph.header.producer_name)
    moved, unmeasured = _restore_activations(graph, found, refit, seven_bits)
    mixed = repair_mixed_layers(graph)
    fold_constants(graph)
    counts = (
        (expanded, "integer operators written as Q/DQ"),
        (clips_on_codes, "Clips on codes moved before their Q"),
        (moved, "activation ranges made symmetric INT8"),
        (found.clips, "Relu or Clip nodes restored"),
        (found.biases, "INT32 biases made float"),
        (blocks.exact, "weights in blocks rewritten as signed INT4"),
        (blocks.clipped, "weights in blocks rewritten as signed INT4, with codes of 8 taken to 7"),
        (blocks.floated, f"weights in blocks made float, as {why_float}"),
        (
            fp8_pairs,
            "FP8 pairs rewritten, as their axis, zero point, scale or saturation was wrong",
        ),
        (mixed, "layers changed whose operands differed in format"),
        (kept, "weights rewritten with their trained scales"),
        (refitted, "weights given new scales, as their axis, zero point or scale was wrong"),
    )
    notes = tuple(f"{count} {what}" for count, what in counts if count)
    if not notes and (found.activations or found.weights):
        notes = ("unusable Q/DQ removed",)
    return Repairs(notes, seven_bits and unmeasured > 0)


def _restore_weights(
    graph: Graph, found: Stripped, target: Target, keep_lone: bool
) -> tuple[int, int]:
    kept = refitted = 0
    for node in [node for node in graph.nodes if op_of(node) in LAYER_OPS]:
        for slot in (0, 1):
            weight, order = _untransposed(node.inputs[slot])
            grid = found.weights.get(weight.name)
            if grid is None or not (keep_lone or _has_range(node.inputs[1 - slot], found)):
                continue
            stored = weight
            if order is not None:
                values = np.ascontiguousarray(weight.values.transpose(order))
                weight = graph.constant(weight.name, values)
            axis = weight_axis(node, slot, len(weight.shape))
            if axis is not None and (weight.shape[axis] == 1 or has_one_scale(node.op, target)):
                axis = None
            own = axis if order is None or axis is None else order[axis]
            spec = QuantSpec(INT8, axis)
            scale = _trained_scale(grid, own, weight, spec)
            if scale is not None:
                kept += 1
            else:  # start from the values that the model computed with
                refitted += 1
                values = grid.rounded(stored.values)
                values = values if order is None else values.transpose(order)
                weight = graph.constant(weight.name, np.ascontiguousarray(values), weight.dtype)
                scale = _usable(weight_scales(values, spec), weight.dtype)
            node.inputs[slot] = add_pair(graph, weight, spec, scale)
    graph.tidy()
    return kept, refitted


def _untransposed(tensor: gs.Tensor) -> tuple[gs.Tensor, list[int] | None]:
    node = producer(tensor)
    if op_of(node) == "Transpose" and is_constant(node.inputs[0]):
        weight = node.inputs[0]
        return weight, list(node.attrs.get("perm", range(len(weight.shape))[::-1]))
    return tensor, None


def _has_range(tensor: gs.Tensor, found: Stripped) -> bool:
    return bool(dequantizer_of(tensor) or range_source(tensor, found.activations))


def _usable(scale: Array, dtype: np.dtype[np.generic]) -> Array:
    return np.asarray(np.maximum(scale, FP16_TINY) if dtype == np.float16 else scale)


def _trained_scale(
    grid: WeightGrid, axis: int | None, weight: gs.Constant, spec: QuantSpec
) -> Array | None:
    """The trained scales, if every code still fits INT8 once the zero point is taken off."""
    if grid.axis not in (None, axis):
        return None
    values = weight.values.astype(np.float32)
    peaks = spec.peaks(values)
    flat = grid.scale.reshape(() if grid.axis is None else -1)
    scale = np.abs(np.broadcast_to(flat, peaks.shape))
    valid = np.isfinite(scale) & (scale > 1e-30)
    low, high = grid.limits
    centred = high - low < 256 and (grid.zero == (low + high + 1) // 2).all()
    fits = centred or (peaks <= (INT8.largest + 0.5) * scale)[valid].all()
    if not (valid.any() and fits):
        return None
    return _usable(np.where(valid, scale, weight_scales(values, spec)), weight.dtype)


def _restore_activations(
    graph: Graph, found: Stripped, refit: Refit | None, seven_bits: bool
) -> tuple[int, int]:
    """Returns how many pairs it added, and how many of them had no histogram to go by."""
    nodes, known = graph.by_name(), graph.all_tensors()
    layers = [
        node.name
        for node in graph.nodes
        if op_of(node) in LAYER_OPS and any(map(dequantizer_of, node.inputs[:2]))
    ]
    sources = {
        edge: source
        for edge in quantized_edges(graph, layers, residual_adds(graph, layers))
        if not dequantizer_of(known[edge.tensor])
        and (source := range_source(known[edge.tensor], found.activations))
    }
    grids = {edge.tensor: found.activations[source] for edge, source in sources.items()}
    steps = refit(graph, grids) if refit and grids else {}
    pairs = {}
    for name, grid in grids.items():
        step = _step(grid, steps.get(name), seven_bits)
        pairs[name] = add_pair(
            graph, known[name], QuantSpec(INT8), _usable(np.asarray(step), known[name].dtype)
        )
    for edge in sources:
        nodes[edge.node].inputs[edge.slot] = pairs[edge.tensor]
    graph.tidy()
    return len(pairs), len(grids.keys() - steps.keys())


def _trained_on_seven_bits(found: Stripped, exporter: str) -> bool:
    """PyTorch's fbgemm config: UINT8 ranges fitted to codes 0 to 127, and per-channel weights.

    A signed tensor's zero point then lies near 64, and not near 128.
    """
    grids = list(found.activations.values())
    signed = [-grid.low for grid in grids if grid.low]
    if (
        not grids
        or not all(grid.unsigned for grid in grids)
        or max(signed, default=0) > INT8.largest
    ):
        return False
    if exporter.startswith("onnx.quantize") or (signed and np.mean(signed) >= 96):
        return False
    return exporter == "pytorch" and (found.per_channel or bool(signed))


def _step(grid: Grid, refitted: float | None, seven_bits: bool) -> float:
    """The old step reproduces the old values exactly, as long as 127 of them reach far enough."""
    if max(-grid.low - 1, grid.high) <= INT8.largest:
        return grid.step
    if refitted is not None:
        return refitted
    return grid.step if seven_bits else grid.reach / INT8.largest
