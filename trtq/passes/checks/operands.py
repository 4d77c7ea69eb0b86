"""The format in which a layer reads each operand."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.constants import is_constant, size_of
from trtq.graph.ir import constant_slot, op_of, producer
from trtq.graph.operators import MOVES, RESHAPES
from trtq.graph.quantizers import Quantizer, is_dq, is_q
from trtq.passes.checks.dialects import FP4_CODES, MXFP8_DEQUANTIZE
from trtq.targets.formats import FP8, INT4

_VIEWS = RESHAPES | {"Transpose", "Cast"}
_CROSSED = MOVES | {"Cast", "MaxPool"}  # TensorRT moves a DQ across these
_NAMES = {  # as TensorRT reads them
    np.dtype(np.int8): "INT8",
    np.dtype(np.uint8): "INT8",
    np.dtype(ml_dtypes.uint4): "INT4",
    INT4.dtype: "INT4",
    FP8.dtype: "FP8",
    FP4_CODES: "FP4",
}


@dataclass(frozen=True)
class QuantizedOperand:
    dq: Quantizer
    path: tuple[str, ...]  # the operators between the DQ and the layer

    @property
    def format(self) -> str:
        if self.dq.node.op == MXFP8_DEQUANTIZE:
            return "MXFP8"
        return _NAMES.get(self.dq.code_type, self.dq.code_type.name.upper())

    @property
    def is_weight(self) -> bool:
        return self.dq.constant is not None

    @property
    def is_packed_weight(self) -> bool:
        """In blocks or in four bits, so that the layer's other operand may well be float."""
        return self.is_weight and (self.dq.is_blocked or self.format in ("INT4", "FP4"))


def quantized_operand(tensor: gs.Tensor) -> QuantizedOperand | None:
    """None for a float tensor. Rows that are looked up in a packed table are float."""
    path = []
    while op_of(producer(tensor)) in _CROSSED:
        path.append(producer(tensor).op)
        tensor = producer(tensor).inputs[0]
    node = producer(tensor)
    if node is None or node.op not in ("DequantizeLinear", MXFP8_DEQUANTIZE):
        return None
    operand = QuantizedOperand(Quantizer(node), tuple(path))
    if operand.is_packed_weight and not _VIEWS.issuperset(path):
        return None
    return operand


def scaled_operand(tensor: gs.Tensor) -> QuantizedOperand | None:
    """As `quantized_operand`, and also through one constant factor, such as attention's 1/√d."""
    source = tensor
    while op_of(producer(source)) in _VIEWS:
        source = producer(source).inputs[0]
    node = producer(source)
    slot = constant_slot(node) if op_of(node) in ("Mul", "Div") else None
    if slot is None or size_of(node.inputs[slot]) != 1 or (node.op, slot) == ("Div", 0):
        return quantized_operand(tensor)
    return quantized_operand(node.inputs[1 - slot])


def operands_of(layer: gs.Node) -> list[QuantizedOperand | None]:
    return [quantized_operand(tensor) for tensor in layer.inputs[:2]]


def is_known_weight(dq: Quantizer) -> bool:
    """Whether it is a DQ of constants alone, or of a Q of constants alone."""
    source = producer(dq.node.inputs[0])
    inputs = [*source.inputs, *dq.node.inputs[1:]] if is_q(source) else dq.node.inputs
    return is_dq(dq.node) and all(is_constant(tensor) for tensor in inputs if tensor.name)


def slot_to_change(layer: gs.Node) -> int | None:
    """Of a layer whose operands differ in format: the one that `trtq quantize` can change.

    Beside a weight in blocks, the activation loses its pair. Any other weight takes the
    activation's format.
    """
    first, second = operands_of(layer)
    if first is None or second is None or first.is_weight == second.is_weight:
        return None
    weight, activation = (first, second) if first.is_weight else (second, first)
    if activation.format not in ("INT8", "FP8") or activation.dq.is_blocked:
        return None
    if weight.format not in ("INT8", "FP8", "INT4") or weight.format == activation.format:
        return None
    changed = activation if weight.dq.is_blocked else weight
    is_known = is_known_weight(weight.dq) if changed is weight else activation.dq.q is not None
    return int(changed is second) if is_known and not changed.path else None
