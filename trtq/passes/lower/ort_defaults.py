"""Keep ONNX Runtime's default optimizations from ruining a model with FP16 scales or FP8.

Its WeightBiasQuantization pass turns a quantized layer's bias into `round(bias / step)`, where
`step` is the product of the two scales, and it computes both in FP16. The quotient can overflow and
the step can underflow. The pass leaves a bias alone unless it is declared as a vector as long as
the weight's scales. So, only where the pass would do harm:

- The bias of a Gemm or a MatMul gets the shape [1, N], which TensorRT broadcasts it to anyway.
- A convolution's bias is also declared as a graph input of symbolic length. It is still an
  initializer, and TensorRT's parser skips such inputs: its network is the same, and so is each
  fusion.
- A convolution that must have one scale gets its bias from an Add, since the pass then looks at no
  length. That is the last resort: nothing shows that mainline TensorRT folds the Add back.

Other passes take a Q for an integer's, and delete the Relu or the Clip before it. They leave a Q
alone whose zero point is a graph input, so those of FP8 activations are declared as one.
"""

from __future__ import annotations

import copy

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto, ValueInfoProto, helper

from trtq.graph.constants import along
from trtq.graph.ir import Graph, given, op_of, producer
from trtq.graph.layers import weight_axis
from trtq.graph.operators import LAYER_OPS, MOVES
from trtq.graph.quantizers import Quantizer, is_dq, is_q
from trtq.passes.lower.rewriter import Rewriter
from trtq.plan.edits import bias_input
from trtq.targets.formats import FP8

_MOST_ERROR = 2.0**-9  # of a bias: two of FP16's own roundings


def shield_from_defaults(graph: Graph) -> None:
    open_ended = _shielded_biases(graph) | _shielded_zero_points(graph)
    if open_ended:
        graph.header = copy.deepcopy(graph.header)
        others = [value for value in graph.header.graph.input if value.name not in open_ended]
        del graph.header.graph.input[:]
        graph.header.graph.input.extend([*others, *open_ended.values()])


def _shielded_biases(graph: Graph) -> dict[str, ValueInfoProto]:
    """Returns the graph inputs to declare."""
    open_ended = {}
    for layer in list(graph.nodes):
        found = _harmed_bias(graph, layer)
        if found is None:
            continue
        adder, slot = found
        bias = adder.inputs[slot]
        if not layer.op.startswith("Conv"):
            adder.inputs[slot] = graph.constant(bias.name, bias.values[None])
        elif _has_scales_by_channel(graph, layer):
            length = [f"{bias.name}/length"]
            open_ended[bias.name] = helper.make_tensor_value_info(
                bias.name, TensorProto.FLOAT16, length
            )
        elif _reaches_a_quantizer(layer):
            _add_bias_afterwards(graph, layer)
    return open_ended


def _shielded_zero_points(graph: Graph) -> dict[str, ValueInfoProto]:
    """All share one, since ONNX Runtime logs a warning for each such input."""
    pairs = [Quantizer(node) for node in graph.nodes if is_q(node) or is_dq(node)]
    ours = [
        each.node
        for each in pairs
        if each.code_type == FP8.dtype and each.constant is None and len(each.node.inputs) == 3
        if each.zero is not None and each.zero.shape == () and not each.zero.any()
    ]
    if not ours:
        return {}
    zero = graph.constant("fp8_zero_point", np.zeros((), FP8.dtype))
    for node in ours:
        node.inputs[2] = zero
    graph.tidy()
    return {zero.name: helper.make_tensor_value_info(zero.name, TensorProto.FLOAT8E4M3FN, [])}


def _harmed_bias(graph: Graph, layer: gs.Node) -> tuple[gs.Node, int] | None:
    """The node that reads it, and its slot. ONNX Runtime makes a Gemm of a MatMul and its Add."""
    if op_of(layer) not in LAYER_OPS or not all(is_dq(producer(t)) for t in layer.inputs[:2]):
        return None
    found = bias_input(graph, layer)
    bias = given(*found[:2]) if found else None
    if found is None or bias is None or bias.dtype != np.float16 or len(bias.shape) != 1:
        return None
    data, weight = (Quantizer(producer(tensor)) for tensor in layer.inputs[:2])
    is_of_a_vector = layer.inputs[0].shape is not None and len(layer.inputs[0].shape) == 1
    if weight.constant is None or is_of_a_vector:
        return None
    return found[:2] if _would_be_harmed(bias, data, weight) else None


def _would_be_harmed(bias: gs.Constant, data: Quantizer, weight: Quantizer) -> bool:
    """The pass's own arithmetic, with its step exact and with its step in FP16."""
    if data.scale is None or weight.scale is None or data.scale.size != 1:
        return False
    if weight.scale.size not in (1, bias.values.size):
        return False
    values, exact = (
        bias.values,
        data.scale.astype(float).item() * weight.scale.astype(float).ravel(),
    )
    with np.errstate(all="ignore"):
        step = exact.astype(np.float16)
        result = np.rint(values / step).astype(float) * step
        allowed = exact + _MOST_ERROR * np.abs(values)
        return not (np.abs(result - values) <= allowed).all()


def _has_scales_by_channel(graph: Graph, layer: gs.Node) -> bool:
    """A weight's one scale is repeated for each channel, if it can be."""
    weight = Quantizer(producer(layer.inputs[1]))
    if weight.is_per_axis:
        return True
    axis, channels = weight_axis(layer, 1, len(weight.weight_shape)), layer.inputs[2].shape[0]
    is_shared = len(weight.node.outputs[0].outputs) > 1
    if is_shared or axis is None or channels == 1 or weight.weight_shape[axis] != channels:
        return False
    for node in [weight.node] if weight.q is None else [weight.q, weight.node]:
        node.attrs["axis"] = axis
        for slot, old in list(enumerate(node.inputs))[1:]:
            node.inputs[slot] = graph.constant(old.name, np.resize(old.values, channels))
    return True


def _reaches_a_quantizer(layer: gs.Node) -> bool:
    """Otherwise the pass leaves the layer alone."""
    readers = layer.outputs[0].outputs
    while len(readers) == 1 and op_of(readers[0]) in MOVES | {"Relu", "Clip", "MaxPool"}:
        readers = readers[0].outputs[0].outputs
    return any(map(is_q, readers))


def _add_bias_afterwards(graph: Graph, layer: gs.Node) -> None:
    write, bias = Rewriter(graph, layer), layer.inputs.pop()
    rank = len(Quantizer(producer(layer.inputs[1])).weight_shape)
    inner, result = write.detach()
    inner.dtype, inner.shape = result.dtype, result.shape
    write.make(result, "Add", inner, along(bias.values, 1, rank))
    graph.tidy()
