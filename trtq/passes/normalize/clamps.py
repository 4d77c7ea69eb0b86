"""A Q whose clamp at -128 does the work of a Clip, as after a shifted Relu.

Without the Clip, the layer before meets its Q directly, which every TensorRT fuses. But the model
is then wrong without that Q. So loading puts a Clip before each Q that has this form:

    a bias is added -> symmetric INT8 with one scale -> layers whose bias can undo a shift

Lowering drops a Clip only where that form is left, so nothing but the graph has to survive another
tool. A pair that has the form by chance loses nothing: its Clip cuts what its Q would.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.ir import Graph, constant_at, given, made_by, op_of, producer, reroute
from trtq.graph.operators import LAYER_OPS, MOVES, READ_ONLY_SHAPE
from trtq.graph.parser_faults import literal
from trtq.graph.quantizers import is_dq, is_q

_CODES = np.iinfo(np.int8)
_KEEP_VALUES = MOVES | {"Cast"}
_LOWERED_STEPS = 32  # a shift lowers a bias by 128 steps, and its own mean may make up for some


def leave_clips_to_clamps(graph: Graph) -> None:
    for clip in [node for node in graph.nodes if op_of(node) == "Clip"]:
        source, result = clip.inputs[0], clip.outputs[0]
        step = _common_step(graph, result)
        if step is None or not _cuts_as_a_clamp(clip, step):
            continue
        is_alone = all(node is clip for node in _value_readers(source))
        if is_alone and not graph.is_output(source) and _may_be_shifted(source, result, step):
            graph.replace(result, source)
    graph.tidy()


def restore_clips(graph: Graph) -> None:
    read = {node.inputs[0].name: node.inputs[0] for node in graph.nodes if is_q(node)}
    for tensor in read.values():
        step = _common_step(graph, tensor)
        if step is None or tensor.dtype is None or not _may_be_shifted(tensor, tensor, step):
            continue
        quantizers = _value_readers(tensor)
        bounds = _CODES.min * step, _CODES.max * step
        ends = [graph.constant(f"{tensor.name}/bound", each, tensor.dtype) for each in bounds]
        clipped = graph.add("Clip", [tensor, *ends], f"{tensor.name}/clipped", tensor.dtype)
        clipped.shape = tensor.shape
        reroute(tensor, clipped, quantizers)
    graph.tidy()


def _value_readers(tensor: gs.Tensor) -> list[gs.Node]:
    return [node for node in tensor.outputs if op_of(node) not in READ_ONLY_SHAPE]


def _common_step(graph: Graph, tensor: gs.Tensor) -> float | None:
    """If nothing reads `tensor` but Q nodes of symmetric INT8, all with this one scale."""
    steps = set(map(_step_of, _value_readers(tensor)))
    return steps.pop() if len(steps) == 1 and not graph.is_output(tensor) else None


def _step_of(node: gs.Node) -> float | None:
    if not is_q(node):
        return None
    scale, zero = literal(node, 1), literal(node, 2)
    if scale is None or zero is None or scale.size != 1 or zero.dtype != np.int8 or zero.any():
        return None
    step = float(scale.item())
    return step if 0 < step < np.inf else None


def _cuts_as_a_clamp(clip: gs.Node, step: float) -> bool:
    low, high = constant_at(clip, 1), constant_at(clip, 2)
    if low is None or low.item() != _CODES.min * step:
        return False
    return given(clip, 2) is None or (high is not None and high.item() > (_CODES.max - 0.5) * step)


def _may_be_shifted(made: gs.Tensor, quantized: gs.Tensor, step: float) -> bool:
    """By the node behind `made`, and by those after the pairs on `quantized`."""
    readers = list(_readers_after_pairs(quantized))
    return _has_a_lowered_bias(made, step) and bool(readers) and all(map(_can_undo, readers))


def _readers_after_pairs(tensor: gs.Tensor) -> Iterator[gs.Node]:
    stack = _value_readers(tensor)
    while stack:
        node = stack.pop()
        if is_q(node) or is_dq(node) or op_of(node) in ("Cast", "Reshape", "Identity"):
            stack += _value_readers(node.outputs[0])
        else:
            yield node


def _can_undo(reader: gs.Node) -> bool:
    """Zero padding would not be shifted."""
    pads = reader.attrs.get("pads")
    is_padded = isinstance(pads, list) and any(pads)
    return op_of(reader) in ("Conv", "Gemm", "MatMul", "Add") and not is_padded


def _has_a_lowered_bias(tensor: gs.Tensor, step: float) -> bool:
    """A layer's bias may also undo its input's shift, so its values tell nothing. A norm's do."""
    node = producer(_behind_moves(tensor))
    op = op_of(node)
    if op in LAYER_OPS:
        return given(node, 2) is not None
    if op == "Add":
        if any(made_by(_behind_moves(each)) in LAYER_OPS for each in node.inputs):
            return True
        biases = [literal(node, 0), literal(node, 1)]
    else:
        biases = [literal(node, 2)] if op.endswith("Normalization") else []
    means = [bias.astype(np.float64).mean() for bias in biases if bias is not None and bias.size]
    return any(mean < -_LOWERED_STEPS * step for mean in means)


def _behind_moves(tensor: gs.Tensor) -> gs.Tensor:
    while made_by(tensor) in _KEEP_VALUES:
        tensor = producer(tensor).inputs[0]
    return tensor
