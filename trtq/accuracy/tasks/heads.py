"""What the last nodes before an output say of it."""

from __future__ import annotations

import re
from typing import Any

import onnx_graphsurgeon as gs

from trtq.graph.constants import is_constant
from trtq.graph.ir import op_of, producer
from trtq.graph.operators import GLOBAL_POOLS, LAYER_OPS, POINTWISE, RESHAPES
from trtq.graph.signature import Shape

CLASS_NAME = re.compile(r"logit|prob|class|(?<![a-z])cls|label|softmax")
EMBEDDING_NAME = re.compile(r"embed|hidden|feat|pooler|descriptor")
SOFTMAXES = ("Softmax", "LogSoftmax")
_UNCHANGING = RESHAPES | {"Cast", "QuantizeLinear", "DequantizeLinear"}
_AFTER_A_LAYER = _UNCHANGING | {"Transpose", "Resize", "Slice", "Add", "Mul", "Div"}
_IN_A_HEAD = _UNCHANGING | POINTWISE | {"Relu", "Clip", "Add", "Sub", "Mul", "Div", "Dropout"}
_LONGEST_HEAD = 24  # nodes, which two layers with a written-out GELU and a norm take
_MOST_LAYERS_IN_A_HEAD = 3


def maker_of(tensor: gs.Tensor) -> Any:
    """The last node that computed anything, or None."""
    while op_of(producer(tensor)) in _UNCHANGING:
        tensor = producer(tensor).inputs[0]
    return producer(tensor)


def last_layer(tensor: gs.Tensor) -> Any:
    """The layer whose result this is, but for a bias, a factor and its arrangement; or None."""
    node = producer(tensor)
    while op_of(node) in _AFTER_A_LAYER:
        varying = [each for each in node.inputs[:2] if each.name and not _is_weight(each)]
        if node.op in ("Add", "Mul", "Div") and len(varying) != 1:
            return None
        node = producer(varying[0]) if varying else None
    return node if op_of(node) in LAYER_OPS else None


def class_axis(tensor: gs.Tensor, shape: Shape, default: int) -> int:
    """The axis that a Softmax works along, or that lists the last layer's outputs."""
    node, layer = producer(tensor), last_layer(tensor)
    if op_of(node) in SOFTMAXES:
        return int(node.attrs.get("axis", -1)) % len(shape)
    weights = [each for each in layer.inputs[:2] if _is_weight(each)] if layer else []
    if not weights or weights[0].shape is None:
        return default % len(shape)
    is_first = layer.op == "Conv" or layer.attrs.get("transB") or weights[0] is layer.inputs[0]
    width = weights[0].shape[1 if layer.op == "ConvTranspose" else 0 if is_first else -1]
    axes = [axis for axis in range(1, len(shape)) if shape[axis] == width]
    if not axes:
        return default % len(shape)
    return axes[0] if layer.op.startswith("Conv") else axes[-1]


def is_a_head_on_a_pool(tensor: gs.Tensor) -> bool:
    """Whether a few layers make it of pooled features or of one token, as in any classifier."""
    node, layers = last_layer(tensor), 0
    for _ in range(_LONGEST_HEAD):
        op = op_of(node)
        if op in GLOBAL_POOLS | {"AveragePool"} or (op == "Gather" and _takes_one_token(node)):
            return True
        layers += op in LAYER_OPS
        if not (op in _IN_A_HEAD or op in LAYER_OPS or op.endswith("Normalization")):
            return False
        varying = [each for each in node.inputs if each.name and not _is_weight(each)]
        if layers > _MOST_LAYERS_IN_A_HEAD or not varying:
            return False
        node = producer(varying[0])
    return False


def _takes_one_token(gather: gs.Node) -> bool:
    index = gather.inputs[1]
    return is_constant(index) and not index.shape and gather.attrs.get("axis") == 1


def _is_weight(tensor: gs.Tensor) -> bool:
    while op_of(producer(tensor)) in ("QuantizeLinear", "DequantizeLinear", "Cast"):
        tensor = producer(tensor).inputs[0]
    return is_constant(tensor)
