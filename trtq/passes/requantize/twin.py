"""Split a soundly quantized graph into its float twin and the pairs that a plan puts back."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.constants import is_constant
from trtq.graph.convert import body_graph
from trtq.graph.ir import Graph, bodies, producer
from trtq.graph.operators import LAYER_OPS, RECURRENT
from trtq.graph.quantizers import Quantizer, dequantizer_of, is_dq, is_q, other_format
from trtq.graph.work import does_work
from trtq.passes.checks.operands import quantized_operand
from trtq.passes.requantize.strip import real_weight
from trtq.plan.plan import Decision, FloatType, Pair
from trtq.plan.token_scales import scaling_in
from trtq.targets.formats import FORMATS, INT8, Format, QuantSpec


def decisions_in(graph: Graph, macs: Mapping[str, int]) -> dict[str, Decision]:
    """What the model's own Q/DQ nodes decide for each layer."""
    decisions: dict[str, Decision] = {}
    for node in graph.nodes:
        for body in bodies(node):
            decisions |= _decisions_in_body(body_graph(graph.clone(), node, body), node, macs)
        if not does_work(node):
            continue
        float_type: FloatType = "fp16" if node.outputs[0].dtype == np.float16 else "fp32"
        if format_name := _other_format(node):
            decisions[node.name] = Decision(
                op=node.op,
                reason=f"{format_name.upper()} in the model, and kept as it is",
                float_type=float_type,
                macs=macs.get(node.name),
                pinned=True,
                kept_format=format_name,
            )
            continue
        read = (each for each in node.inputs[:2] if not _is_looked_up(each))
        operands = [Quantizer(dq) for dq in map(dequantizer_of, read) if dq]
        is_quantized = len(operands) == 2 and node.op not in RECURRENT
        weights = [_spec(each) for each in operands if is_quantized and each.constant is not None]
        inputs = [_input_spec(each) for each in operands if is_quantized and each.constant is None]
        decisions[node.name] = Decision(
            op=node.op,
            reason="quantized in the model"
            if is_quantized
            else "not quantized in the model, or without a range that TensorRT can use",
            activations=inputs[0] if inputs else None,
            weight=weights[0] if weights else None,
            float_type=float_type,
            macs=macs.get(node.name),
            pinned=True,
            from_model=is_quantized,
        )
    return decisions


def _decisions_in_body(body: Graph, outer: gs.Node, macs: Mapping[str, int]) -> dict[str, Decision]:
    """Listed so that their work counts. Their Q/DQ stay as nodes."""
    reason = f"inside the body of {outer.op} {outer.name!r}, which is left as it is"
    return {
        name: Decision(
            op=each.op,
            reason=reason,
            float_type="fp32",
            macs=each.macs,
            pinned=True,
            kept_format=each.kept_format or (each.format.name if each.format else None),
        )
        for name, each in decisions_in(body, macs).items()
        if each.op in LAYER_OPS
    }


def lift_pairs(graph: Graph) -> tuple[Pair, ...]:
    """Take every pair that a plan can describe out of `graph`, whose constants are folded.

    The others stay as nodes, and lowering passes them through: other formats, scales by block or
    by an activation's channel, and codes that are inputs or outputs or that other nodes read.
    """
    pairs: list[Pair] = []
    floats: list[tuple[gs.Variable, gs.Tensor]] = []
    for node in graph.nodes:
        dq = Quantizer(node)
        if not (is_dq(node) and _can_lift(graph, dq)):
            continue
        result, spec, scale = node.outputs[0], _spec(dq), np.asarray(dq.scale, np.float32)
        scale = scale.reshape(()) if spec.axis is None else scale
        for reader in {id(each): each for each in result.outputs}.values():
            slots = [slot for slot, tensor in enumerate(reader.inputs) if tensor is result]
            pairs += [Pair(reader.name, slot, spec, scale) for slot in slots]
        if dq.constant is not None:
            floats.append((result, real_weight(graph, dq)))
        else:
            floats.append((result, producer(node.inputs[0]).inputs[0]))
    for result, tensor in floats:
        graph.replace(result, tensor)
    graph.tidy()
    return tuple(pairs)


def _other_format(node: gs.Node) -> str | None:
    """A layer is called after its weight's format, which may be its only quantized operand."""
    operands = (each for each in node.inputs[1::-1] if not _is_looked_up(each))
    return next(filter(None, map(other_format, operands)), None)


def _is_looked_up(tensor: gs.Tensor) -> bool:
    """Rows of a packed table are float by the time that a layer reads them."""
    dq = dequantizer_of(tensor)
    return dq is not None and not dq.domain and quantized_operand(tensor) is None


def _format(quantizer: Quantizer) -> Format | None:
    return next((each for each in FORMATS.values() if each.dtype == quantizer.code_type), None)


def _spec(dq: Quantizer) -> QuantSpec:
    by_axis = dq.is_per_axis and dq.constant is not None
    axis = dq.axis % len(dq.weight_shape) if by_axis else None
    return QuantSpec(_format(dq) or INT8, axis)


def _input_spec(dq: Quantizer) -> QuantSpec:
    return scaling_in(dq.q.inputs[0], _spec(dq)) if dq.q and _format(dq) is INT8 else _spec(dq)


def _can_lift(graph: Graph, dq: Quantizer) -> bool:
    codes, result, source = dq.node.inputs[0], dq.node.outputs[0], producer(dq.node.inputs[0])
    if dq.scale is None or dq.zero is None or dq.zero.any() or dq.is_blocked or not _format(dq):
        return False
    if graph.is_output(result) or any(map(is_q, result.outputs)):
        return False
    if is_constant(codes):
        return True
    if not is_q(source) or graph.is_output(codes) or not all(map(is_dq, codes.outputs)):
        return False
    same_type = source.inputs[0].dtype == result.dtype
    same_scale = np.array_equal(np.asarray(Quantizer(source).scale), dq.scale)
    if is_constant(source.inputs[0]):
        return same_type and same_scale
    return same_type and same_scale and dq.constant is None and dq.scale.size == 1
