"""The derivative of each operator, written as ONNX nodes.

A rule takes the gradient of a node's result and returns that of input `slot`. Gradients only weigh
errors, so a few are approximate, as their docstrings say. For an operator without a rule, the
relative error is taken to pass through unchanged.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from trtq.graph import operators as ops
from trtq.graph.constants import derive, is_constant
from trtq.graph.ir import constant_at, given, op_of
from trtq.graph.layers import weighted
from trtq.graph.signature import Shape
from trtq.graph.writer import Writer

Tensor = Any
_STEP = 2.0**-7
_NUMBER_TYPES = {  # for operators that ONNX Runtime cannot run on INT64
    "Resize": TensorProto.INT32,
    "DepthToSpace": TensorProto.DOUBLE,
    "SpaceToDepth": TensorProto.DOUBLE,
}


@dataclass(frozen=True)
class Step:
    """One input of one node, and the gradient `g` of the node's result."""

    write: Writer
    shapes: Mapping[str, Shape]
    noise_like: Callable[[Tensor], Tensor]
    node: gs.Node
    slot: int
    gradients: list[Tensor | None]
    shared: dict[str, Any]  # by the steps of one node

    @property
    def x(self) -> Tensor:
        return self.node.inputs[self.slot]

    @property
    def y(self) -> Tensor:
        return next(t for t, g in zip(self.node.outputs, self.gradients, strict=True) if g)

    @property
    def g(self) -> Tensor:
        return next(filter(None, self.gradients))

    def shape(self, tensor: Tensor) -> Shape:
        return tuple(tensor.shape) if is_constant(tensor) else self.shapes[tensor.name]

    def times(self, factor: Tensor | float) -> Tensor:
        return self.write("Mul", self.g, factor)

    def where(self, condition: Tensor) -> Tensor:
        return self.times(self.write("Cast", condition, to=TensorProto.FLOAT))

    def late_zero(self) -> Tensor:
        """0, once the gradient exists. ONNX Runtime runs a node as soon as it can, so a mask of
        the forward pass alone would be in memory all through that pass."""
        write = self.write
        nothing = write("Slice", write("Flatten", self.g, axis=0), write.ints(0), write.ints(0))
        return write("ReduceSum", nothing, keepdims=0)

    def shaped_as_x(self, values: Tensor) -> Tensor:
        return self.write("Reshape", values, self.write("Shape", self.x), allowzero=1)

    def unbroadcast(self, values: Tensor, full: Shape | None = None) -> Tensor:
        full, own = self.shape(self.y) if full is None else full, self.shape(self.x)
        padded = (1,) * (len(full) - len(own)) + own
        axes = [axis for axis, size in enumerate(padded) if size == 1 != full[axis]]
        values = self.write("ReduceSum", values, self.write.ints(*axes)) if axes else values
        return values if len(own) == len(full) else self.shaped_as_x(values)

    def again(self, *inputs: Tensor, outputs: int = 1) -> list[Tensor]:
        """The node itself, on other inputs."""
        graph = self.write.graph
        results = [gs.Variable(graph.fresh("again")) for _ in range(outputs)]
        graph.add_node(self.node.op, inputs, results, **self.node.attrs)
        return results


def _arithmetic(s: Step) -> Tensor:
    op, other = s.node.op, s.node.inputs[1 - s.slot] if len(s.node.inputs) == 2 else None
    if op == "Mul":
        result = s.times(other)
    elif op == "Div" and s.slot == 0:
        result = s.write("Div", s.g, other)
    elif op == "Div":
        result = s.times(s.write("Neg", s.write("Div", s.y, s.x)))
    elif op == "Sub" and s.slot == 1:
        result = s.write("Neg", s.g)
    elif op in ("Max", "Min"):
        result = s.where(s.write("Equal", s.x, s.y))
    elif op == "Where":
        result = s.write("Where", s.node.inputs[0], *([s.g, 0.0] if s.slot == 1 else [0.0, s.g]))
    else:
        result = s.times(1 / len(s.node.inputs)) if op == "Mean" else s.g
    return s.unbroadcast(result)


def _clip(s: Step) -> Tensor:
    """By the result alone, so that the node can still be fused with the layer before it."""
    write, zero = s.write, s.late_zero()
    inside = [
        write(op, s.y, write("Add", bound, zero))
        for op, bound in (("Greater", given(s.node, 1)), ("Less", given(s.node, 2)))
        if bound is not None
    ]
    if not inside:
        return s.g
    return s.where(write("And", *inside) if len(inside) == 2 else inside[0])


def _pointwise(s: Step) -> Tensor:
    """By a central difference."""
    ends = (s.again(s.write("Add", s.x, h), *s.node.inputs[1:])[0] for h in (_STEP, -_STEP))
    return s.times(s.write("Mul", s.write("Sub", *ends), 0.5 / _STEP))


def _power(s: Step) -> Tensor | None:
    exponent = {"Sqrt": 0.5, "Reciprocal": -1.0}.get(s.node.op)
    if exponent is None:
        if (value := constant_at(s.node, 1)) is None or value.size != 1:
            return None
        exponent = float(value.item())
    base = s.x if exponent >= 1 else s.write("Add", s.x, 1e-20)
    slope = base if exponent == 2 else s.write("Pow", base, exponent - 1)
    return s.times(s.write("Mul", slope, exponent))


def _softmax(s: Step) -> Tensor:
    axes, write = s.write.ints(s.node.attrs.get("axis", -1)), s.write
    if s.node.op == "LogSoftmax":
        return write("Sub", s.g, write("Mul", write("Exp", s.y), write("ReduceSum", s.g, axes)))
    return write("Mul", s.y, write("Sub", s.g, write("ReduceSum", s.times(s.y), axes)))


def _normalization(s: Step) -> Tensor:
    """GroupNormalization is taken one channel at a time."""
    write, rank, attrs = s.write, len(s.shape(s.x)), s.node.attrs
    gain, epsilon = s.node.inputs[1], attrs.get("epsilon", 1e-5)
    if s.node.op == "BatchNormalization":
        gain = write("Div", gain, write("Sqrt", write("Add", s.node.inputs[4], epsilon)))
    if s.node.op in ("LayerNormalization", "RMSNormalization"):
        first = attrs.get("axis", -1) % rank
    else:
        first, gain = 2, write("Reshape", gain, write.ints(-1, *[1] * (rank - 2)))
    g = s.times(gain)
    if s.node.op == "BatchNormalization":
        return g

    def mean(values: Tensor) -> Tensor:
        return write("ReduceMean", values, write.ints(*range(first, rank)))

    x = s.x
    if s.node.op != "RMSNormalization":
        x, g = write("Sub", x, mean(x)), write("Sub", g, mean(g))
    variance = write("Add", mean(write("Mul", x, x)), epsilon)
    along_x = write("Mul", x, write("Div", mean(write("Mul", g, x)), variance))
    return write("Div", write("Sub", g, along_x), write("Sqrt", variance))


def _convolution(s: Step) -> Tensor:
    write, attrs, weight = s.write, s.node.attrs, s.node.inputs[1]
    kernel = s.shape(weight)[2:]
    strides, dilations = (attrs.get(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    spans = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
    forward = s.node.op == "Conv"
    wide, narrow = (s.shape(t)[2:] for t in ((s.x, s.y) if forward else (s.y, s.x)))
    sizes = zip(wide, narrow, strides, spans, strict=True)
    same = [max((n - 1) * stride + span + 1 - w, 0) // 2 for w, n, stride, span in sizes]
    before = attrs.get("pads", same)[: len(kernel)]
    common = {"group": attrs.get("group", 1), "dilations": dilations, "strides": strides}
    layer = weighted(s.node)
    if not forward:
        result = write("Conv", s.g, weight, pads=[*before, *spans], **common)
    elif layer and set(strides) == {1} and all(map(int.__le__, before, spans)):
        outputs, inputs = weight.shape[:2]
        shape = (inputs * layer.groups, outputs // layer.groups, *kernel)
        flipped = derive(  # a convolution again, which runs much faster than a transposed one
            write.graph.fresh("flipped"),
            weight,
            lambda w: layer.kernels(w).swapaxes(1, 2)[..., ::-1].reshape(shape),
            shape=shape,
        )
        pads = [span - pad for span, pad in zip(spans, before, strict=True)]
        after = [w - n + pad for w, n, pad in zip(wide, narrow, before, strict=True)]
        if min(after) >= 0:
            return write("Conv", s.g, flipped, pads=[*pads, *after], **common)
        result = write("Conv", s.g, flipped, pads=[*pads, *spans], **common)
    else:
        result = write("ConvTranspose", s.g, weight, pads=[*before, *[0] * len(kernel)], **common)
    missing = write("Sub", write("Shape", s.x), write("Shape", result))
    return write(
        "Pad", result, write("Concat", write.ints(*[0] * (len(kernel) + 2)), missing, axis=0)
    )


def _product(s: Step) -> Tensor | None:
    write, other, attrs = s.write, s.node.inputs[int(not s.slot)], s.node.attrs
    if s.node.op == "Gemm":
        if s.slot == 2:
            return s.unbroadcast(s.times(attrs.get("beta", 1.0)))
        flips, alpha = (attrs.get("transA", 0), attrs.get("transB", 0)), attrs.get("alpha", 1.0)
        if s.slot == 0:
            result = write("Gemm", s.g, other, alpha=alpha, transB=1 - flips[1])
        else:
            result = write("Gemm", other, s.g, alpha=alpha, transA=1 - flips[0])
        return write("Transpose", result) if flips[s.slot] else result
    rank = len(s.shape(other))
    if min(rank, len(s.shape(s.x))) < 2:
        return None
    if s.slot == 0 and rank == 2:  # Gemm reads the weight where it lies, with no transposed copy
        return s.shaped_as_x(write("Gemm", write("Flatten", s.g, axis=-1), other, transB=1))
    flipped = write("Transpose", other, perm=[*range(rank - 2), rank - 1, rank - 2])
    result = write("MatMul", *([flipped, s.g] if s.slot else [s.g, flipped]))
    return s.unbroadcast(result, s.shape(s.y)[:-2] + s.shape(s.x)[-2:])


def _einsum(s: Step) -> Tensor | None:
    operands, arrow, result = s.node.attrs["equation"].replace(" ", "").partition("->")
    terms = operands.split(",")
    if not arrow or len(terms) != 2 or not set(terms[s.slot]) <= set(result + terms[1 - s.slot]):
        return None
    equation = f"{result},{terms[1 - s.slot]}->{terms[s.slot]}"
    return s.write("Einsum", s.g, s.node.inputs[1 - s.slot], equation=equation)


def _transpose(s: Step) -> Tensor:
    order = s.node.attrs.get("perm", range(len(s.shape(s.x)))[::-1])
    return s.write("Transpose", s.g, perm=np.argsort(order).tolist())


def _concat(s: Step) -> Tensor:
    if "parts" not in s.shared:
        write, axis = s.write, s.node.attrs["axis"] % len(s.shape(s.y))
        sizes = [write("Shape", t, start=axis, end=axis + 1) for t in s.node.inputs]
        parts = [gs.Variable(write.graph.fresh("part")) for _ in sizes]
        write.graph.add_node("Split", [s.g, write("Concat", *sizes, axis=0)], parts, axis=axis)
        s.shared["parts"] = parts
    return s.shared["parts"][s.slot]


def _split(s: Step) -> Tensor:
    pairs = zip(s.node.outputs, s.gradients, strict=True)
    parts = [g or s.write("ConstantOfShape", s.write("Shape", t)) for t, g in pairs]
    return s.write("Concat", *parts, axis=s.node.attrs.get("axis", 0))


def _top_k(s: Step) -> Tensor:
    sources = s.again(*s.node.inputs, outputs=2)[1]
    zeros = s.write("ConstantOfShape", s.write("Shape", s.x))
    return s.write("ScatterElements", zeros, sources, s.g, axis=s.node.attrs.get("axis", -1))


def _max_pool(s: Step) -> Tensor:
    write, sources = s.write, s.again(*s.node.inputs, outputs=2)[1]
    zeros = write("Expand", s.late_zero(), write("Mul", write("Size", s.x), write.ints(1)))
    flattened = (write("Reshape", values, write.ints(-1)) for values in (sources, s.g))
    return s.shaped_as_x(write("ScatterElements", zeros, *flattened, reduction="add"))


def _selection(s: Step) -> Tensor:
    """Run the node on element numbers to learn where each result came from, and add up there.

    Any Resize is taken as a nearest-neighbour one.
    """
    write, flat = s.write, s.write.ints(-1)
    numbers = write("Add", write.positions(write("Shape", s.x)), 1)
    rest = list(s.node.inputs[1:])
    if s.node.op == "Pad" and given(s.node, 2) is not None:
        rest[1] = gs.Variable.empty()  # padding comes from element 0, which is dropped
    if kind := _NUMBER_TYPES.get(s.node.op):
        numbers = write("Cast", numbers, to=kind)
    (sources,) = s.again(numbers, *rest)
    if s.node.op == "Resize":
        sources.inputs[0].attrs |= {"mode": "nearest", "antialias": 0, "exclude_outside": 0}
    sources = write("Cast", sources, to=TensorProto.INT64)
    room = write("ConstantOfShape", write("Add", write("Size", s.x), write.ints(1)))
    flattened = (write("Reshape", values, flat) for values in (sources, s.g))
    summed = write("ScatterElements", room, *flattened, reduction="add")
    return s.shaped_as_x(write("Slice", summed, write.ints(1), write.ints(2**62)))


def _reduction(s: Step) -> Tensor | None:
    """An AveragePool's windows are taken not to overlap."""
    write, op, g, y = s.write, s.node.op, s.g, s.y
    if not s.node.attrs.get("keepdims", 1):
        axes = given(s.node, 1) or write.ints(*range(len(s.shape(s.x))))
        g, y = write("Unsqueeze", g, axes), write("Unsqueeze", y, axes)
    if "Max" in op or "Min" in op:
        return write("Mul", g, write("Cast", write("Equal", s.x, y), to=TensorProto.FLOAT))
    if op == "ReduceL2":
        return write("Mul", s.x, write("Div", g, write("Add", y, 1e-20)))
    if op != "ReduceSum":
        g = write("Mul", g, math.prod(s.shape(s.y)) / max(math.prod(s.shape(s.x)), 1))
    if op == "AveragePool":
        empty = gs.Variable.empty
        return write("Resize", g, empty(), empty(), write("Shape", s.x), mode="nearest")
    return write("Expand", g, write("Shape", s.x))


def _unknown(s: Step) -> Tensor:
    def energy(values: Tensor) -> Tensor:
        return s.write("ReduceSumSquare", s.write("Clip", values, -1e9, 1e9), keepdims=0)

    size = float(max(math.prod(s.shape(s.y)), 1))
    passed = s.write("Mul", energy(s.g), s.write("Div", energy(s.y), size))
    ratio = s.write("Div", passed, s.write("Add", energy(s.x), 1e-30))
    return s.write("Mul", s.noise_like(s.x), s.write("Sqrt", ratio))


def _each(names: str | frozenset[str], rule: Callable[[Step], Tensor]) -> dict[str, Any]:
    return dict.fromkeys(names.split() if isinstance(names, str) else names, rule)


_OF_ANY_INPUT: dict[str, Callable[[Step], Tensor]] = {
    **_each("Add Sub Mul Div Sum Mean Max Min Where", _arithmetic),
    **_each("MatMul Gemm", _product),
    "Einsum": _einsum,
    "Concat": _concat,
}
_OF_FIRST_INPUT: dict[str, Callable[[Step], Tensor]] = {
    **_each(ops.MOVES | {"Resize"}, _selection),
    **_each(ops.RESHAPES, lambda s: s.shaped_as_x(s.g)),
    **_each(ops.POINTWISE | {"PRelu"}, _pointwise),
    **_each(ops.ROUNDING | {"Cast", "Dropout", "LRN"}, lambda s: s.g),
    **_each("Pow Sqrt Reciprocal", _power),
    **_each("Softmax LogSoftmax", _softmax),
    **_each("Conv ConvTranspose", _convolution),
    **_each(ops.GLOBAL_POOLS | {"AveragePool", "ReduceSum", "ReduceMin", "ReduceL2"}, _reduction),
    **{
        f"{kind}Normalization": _normalization
        for kind in ["Layer", "RMS", "Instance", "Group", "Batch"]
    },
    "Relu": lambda s: s.where(s.write("Greater", s.y, s.late_zero())),
    "Log": lambda s: s.write("Div", s.g, s.write("Add", s.x, 1e-20)),
    "Expand": lambda s: s.unbroadcast(s.g),
    "Clip": _clip,
    "MaxPool": _max_pool,
    "TopK": _top_k,
    "Transpose": _transpose,
    "Split": _split,
}


def knows_shapes(node: gs.Node, shapes: Mapping[str, Shape]) -> bool:
    """Whether those of its inputs are known, as an exact derivative needs."""
    return all(is_constant(t) or t.name in shapes for t in node.inputs if t.name)


def derivative(step: Step, *, exact: bool = True) -> Tensor:
    """Without `exact`, every operator is treated as one without a rule."""
    op = op_of(step.node)
    rule = _OF_ANY_INPUT.get(op) or (_OF_FIRST_INPUT.get(op) if step.slot == 0 else None)
    return (rule(step) if rule and exact else None) or _unknown(step)
