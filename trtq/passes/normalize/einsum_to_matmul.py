"""Write an Einsum with one constant operand as a MatMul, so that it is a layer.

Each label is of one kind: a row (in x and the result), a column (in the weight and the result),
summed (in both operands alone) or a batch (in all three). Then

    x[rows, batch, last row, summed]  @  w[batch, summed, columns]

with the summed axes flattened into one, and the columns too. Keras writes its dense and attention
layers so. A label that only one operand has is summed first. A diagonal stays an Einsum, and so
does a quantized weight whose scales do not lie along a column label.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.constants import derive, is_constant
from trtq.graph.einsum import ELLIPSIS, parse_equation
from trtq.graph.ir import Graph, is_real, producer
from trtq.graph.quantizers import Quantizer, is_dq, is_q
from trtq.graph.signature import Array
from trtq.passes.normalize.expansion import Expansion, expand


def einsum_to_matmul(graph: Graph) -> int:
    """Constants must be folded, and types inferred. Returns how many were rewritten."""
    return expand(graph, {"Einsum": _as_matmul})


def _as_matmul(write: Expansion, node: gs.Node) -> gs.Tensor | None:
    slots = [slot for slot, tensor in enumerate(node.inputs) if _is_weight(tensor)]
    if len(slots) != 1 or len(node.inputs) != 2:
        return None
    slot = slots[0]
    ranks = [None if tensor.shape is None else len(tensor.shape) for tensor in node.inputs]
    equation = parse_equation(node.attrs["equation"], ranks)
    if equation is None:
        return None
    x, weight = node.inputs[1 - slot], node.inputs[slot]
    own, theirs, result = equation.operands[1 - slot], equation.operands[slot], equation.result
    if any(len(set(term)) < len(term) for term in (own, theirs, result)):
        return None

    sizes = dict(zip(theirs, map(int, weight.shape), strict=True))
    rows = [label for label in own if label in result and label not in theirs]
    batch = [label for label in own if label in result and label in theirs]
    summed = [label for label in own if label not in result and label in theirs]
    columns = [label for label in result if label not in own]
    if not summed or not all(sizes.values()) or _broadcasts(x, own, sizes, summed):
        return None
    if _scaled_axis(weight) not in (None, *map(theirs.index, columns)):
        return None
    if not is_constant(weight) and len(theirs) > len(batch + summed + columns):
        return None  # codes cannot be summed
    leading = [*rows[:-1], *batch, *rows[-1:]]
    is_in_order = [*leading, *summed] == list(own) and [*leading, *columns] == list(result)
    if ELLIPSIS in own and (batch or not is_in_order):
        return None

    if alone := [axis for axis, label in enumerate(own) if label not in (*leading, *summed)]:
        x = write("ReduceSum", x, alone, keepdims=0)
        own = "".join(label for axis, label in enumerate(own) if axis not in alone)
    x = _transposed(write, x, list(own), [*leading, *summed])
    depth = math.prod(sizes[label] for label in summed)
    if len(summed) > 1 or not rows:
        x = _with_last_axes(write, x, leading, len(summed), [depth] if rows else [1, depth])
    y = write.layer("MatMul", x, _matrix(write, weight, theirs, batch, summed, columns))
    if len(columns) != 1 or not rows:
        y = _with_last_axes(write, y, leading, 1, [sizes[label] for label in columns])
    return _transposed(write, y, [*leading, *columns], list(result))


def _is_weight(tensor: gs.Tensor) -> bool:
    """A float constant, or any constant behind a Q and DQ with constant scales."""
    if is_constant(tensor):
        return is_real(tensor)
    maker = producer(tensor)
    if not is_dq(maker) or tensor.shape is None:
        return False
    source = producer(maker.inputs[0])
    pair = [Quantizer(node) for node in (maker, source) if is_dq(node) or is_q(node)]
    is_static = all(each.scale is not None and each.zero is not None for each in pair)
    return is_static and is_constant(pair[-1].node.inputs[0]) and not pair[0].is_blocked


def _scaled_axis(weight: gs.Tensor) -> int | None:
    if is_constant(weight) or not Quantizer(producer(weight)).is_per_axis:
        return None
    return Quantizer(producer(weight)).axis % len(weight.shape)


def _broadcasts(x: gs.Tensor, own: str, sizes: dict[str, int], summed: list[str]) -> bool:
    """Whether a summed axis is 1 long in one operand alone. A MatMul would not stretch it."""
    for label in summed:
        size = "?" if x.shape is None else x.shape[own.index(label)]
        if size != sizes[label] and (isinstance(size, int) or (sizes[label] == 1 and x.shape)):
            return True
    return False


def _transposed(write: Expansion, x: gs.Tensor, labels: list[str], wanted: list[str]) -> gs.Tensor:
    if labels == wanted:
        return x
    return write("Transpose", x, perm=[labels.index(label) for label in wanted])


def _with_last_axes(
    write: Expansion, x: gs.Tensor, leading: list[str], count: int, sizes: list[int]
) -> gs.Tensor:
    """`x` with `sizes` in place of the `count` axes that follow those of `leading`."""
    if ELLIPSIS not in leading:
        return write("Reshape", x, [0] * len(leading) + sizes)
    kept = write("Slice", write("Shape", x), [0], [-count])
    return write("Reshape", x, write("Concat", kept, sizes, axis=0))


def _matrix(
    write: Expansion,
    weight: gs.Tensor,
    labels: str,
    batch: list[str],
    summed: list[str],
    columns: list[str],
) -> gs.Tensor:
    sizes = dict(zip(labels, weight.shape, strict=True))
    if not is_constant(weight):  # a Q or DQ, whose scales follow their columns
        maker, axis = producer(weight), _scaled_axis(weight)
        source = _matrix(write, maker.inputs[0], labels, batch, summed, columns)
        parameters = [tensor for tensor in maker.inputs[1:] if tensor.name]
        if axis is not None:
            indices = np.indices([sizes[label] for label in columns])[columns.index(labels[axis])]
            parameters = [
                write.graph.constant(each.name, each.values[indices.ravel()]) for each in parameters
            ]
        return write(maker.op, source, *parameters, **maker.attrs | {"axis": len(batch) + 1})
    order = [labels.index(label) for label in (*batch, *summed, *columns)]
    alone = [axis for axis in range(len(labels)) if axis not in order]
    shape = [sizes[label] for label in batch]
    shape += [math.prod(sizes[label] for label in group) for group in (summed, columns)]

    def arranged(values: Array) -> Array:
        values = values.transpose(*order, *alone).reshape(*shape, -1)
        return values.sum(-1) if alone else values[..., 0]

    return derive(write.graph.fresh(f"{weight.name}/matrix"), weight, arranged, shape=shape)
