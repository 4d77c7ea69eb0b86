"""Take FP8 pairs and weights in blocks out of a graph, and note the error that each stood for.

`strip` leaves these alone, since a repair keeps them as they are.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.constants import derive, is_constant
from trtq.graph.ir import Graph, op_of
from trtq.graph.quantizers import Quantizer, ScaleLayout, dequantizer_of, is_dq, wrong_length
from trtq.graph.signature import Array
from trtq.graph.types import infer_types
from trtq.passes.checks.blocks import follows_onnx
from trtq.passes.checks.dialects import standardize_fp8
from trtq.targets.formats import FP8, INT4, Format


@dataclass(frozen=True)
class Fp8Grid:
    scale: float

    def rounded(self, values: Array) -> Array:
        return np.asarray(FP8.nearest_codes(values / self.scale) * self.scale)


@dataclass(frozen=True)
class WeightScales:
    """`order` is how the weight's axes were permuted after its DQ."""

    format: Format
    scale: Array
    layout: ScaleLayout
    order: tuple[int, ...]

    def expected_error(self, weight: Array) -> Array:
        """Squared, of each value. A code of 0 stands for any value below half a step."""
        shape = tuple(weight.shape[self.order.index(axis)] for axis in range(weight.ndim))
        scale = np.broadcast_to(self.layout.spread(np.abs(self.scale), shape), shape)
        scale = scale.transpose(self.order)
        magnitudes = np.abs(weight) if self.format is FP8 else scale
        return np.asarray(np.square(self.format.rms_error(magnitudes, scale)))


@dataclass
class OtherFormats:
    """Each activation is the result of an Identity that stands where its DQ stood, since other
    layers may read the same tensor in another format."""

    activations: dict[str, Fp8Grid] = field(default_factory=dict)
    weights: dict[str, WeightScales] = field(default_factory=dict)


def strip_other_formats(graph: Graph, layers: Collection[str] | None = None) -> OtherFormats:
    """All, or those that `layers` read. Constants must be folded. A pair whose scales are computed
    at run time stays."""
    standardize_fp8(graph)
    found, nodes = OtherFormats(), list(filter(is_dq, graph.nodes))
    if layers is not None:
        operands = (each for node in graph.nodes if node.name in layers for each in node.inputs)
        read = {id(dequantizer_of(each)) for each in operands}
        nodes = [node for node in nodes if id(node) in read]
    for dq in map(Quantizer, nodes):
        is_ours = dq.code_type == FP8.dtype or (dq.is_blocked and "int" in dq.code_type.name)
        if not is_ours or dq.scale is None or dq.zero is None:
            continue
        if is_constant((dq.q or dq.node).inputs[0]):
            _strip_weight(graph, dq, found)
        elif dq.q is not None and dq.q.outputs[0] is dq.node.inputs[0]:
            result = dq.node.outputs.pop()
            graph.add_node("Identity", [dq.q.inputs[0]], [result])
            dq.node.outputs.append(gs.Variable(graph.fresh(result.name)))
            if 0 < (scale := float(np.abs(dq.scale).max())) < np.inf:
                found.activations[result.name] = Fp8Grid(scale)
    infer_types(graph.tidy())
    return found


def _strip_weight(graph: Graph, dq: Quantizer, found: OtherFormats) -> None:
    stored, layout, has_q = (dq.q or dq.node).inputs[0], dq.layout, dq.q is not None
    scales_fit = follows_onnx(dq) if dq.is_blocked else not wrong_length(dq, tuple(stored.shape))
    if not scales_fit or graph.is_output(dq.node.outputs[0]):
        return
    scale, zero = (np.asarray(each, np.float32) for each in (dq.scale, dq.zero))
    result, order = dq.node.outputs[0], tuple(range(len(stored.shape)))
    reader = graph.sole_reader(result)
    if op_of(reader) == "Transpose" and not graph.is_output(reader.outputs[0]):
        result, order = reader.outputs[0], tuple(reader.attrs.get("perm", order[::-1]))

    def real(values: Array) -> Array:
        if not has_q:
            shift = layout.spread(zero, values.shape) if zero.any() else 0
            values = (values.astype(np.float32) - shift) * layout.spread(scale, values.shape)
        return np.ascontiguousarray(values.transpose(order))

    name, shape = graph.fresh(f"{stored.name}/real"), [stored.shape[axis] for axis in order]
    graph.replace(result, derive(name, stored, real, dtype=dq.node.inputs[1].dtype, shape=shape))
    number_format = FP8 if dq.code_type == FP8.dtype else INT4
    found.weights[name] = WeightScales(number_format, scale, layout, order)
