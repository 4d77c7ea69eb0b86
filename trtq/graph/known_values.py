"""Small tensors whose values follow from constants and from the sizes that are fixed.

An exporter computes a rank, an axis or a condition from a Shape even where it can have only one
value. A Shape with dynamic sizes is known in part, which is enough to pick a fixed size from it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs
from onnx import helper

from trtq.graph.constants import is_constant, size_of
from trtq.graph.ir import NOTES, Graph, op_of, producers
from trtq.graph.operators import READ_ONLY_SHAPE, RESHAPES
from trtq.graph.signature import Array, Shape

_MOST_ELEMENTS = 1024
_SELECTING = RESHAPES | {"Gather", "Slice", "Split", "Concat", "Cast"}
_COMPUTED = _SELECTING | {
    *("Constant", "ConstantOfShape", "Expand", "Range", "CastLike", "Where", "Clip", "Min", "Max"),
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Floor", "Ceil", "Not", "And", "Or", "Xor"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
    *("ReduceProd", "ReduceSum", "ReduceMin", "ReduceMax"),
}


class _Partial(NamedTuple):
    values: Array
    is_known: Array  # for each of them


def known_values(
    graph: Graph, wanted: Iterable[gs.Tensor], shapes: Mapping[str, Shape] | None = None
) -> dict[str, Array]:
    """Those of `wanted` that can be told. `shapes` overrule the tensors' inferred ones."""
    wanted = [tensor for tensor in wanted if tensor.name]
    needed, stack = set(), [maker for tensor in wanted for maker in tensor.inputs]
    while stack:
        node = stack.pop()
        if id(node) not in needed and op_of(node) in _COMPUTED | READ_ONLY_SHAPE:
            needed.add(id(node))
            stack += producers(node) if node.op in _COMPUTED else []

    found: dict[str, _Partial] = {}

    def look_up(tensor: gs.Tensor) -> _Partial | None:
        if is_constant(tensor) and size_of(tensor) <= _MOST_ELEMENTS:
            return _whole(tensor.values)
        return found.get(tensor.name)

    for node in (node for node in graph.nodes if id(node) in needed):
        if node.op in READ_ONLY_SHAPE:
            source = node.inputs[0]
            results = _sizes(node, (shapes or {}).get(source.name, source.shape))
        else:
            operands = {tensor.name: look_up(tensor) for tensor in node.inputs if tensor.name}
            results = _computed(node, operands, graph.opset)
        for tensor, result in zip(node.outputs, results, strict=False):
            if result.values.size <= _MOST_ELEMENTS:
                found[tensor.name] = result
    answers = {tensor.name: look_up(tensor) for tensor in wanted}
    return {name: each.values for name, each in answers.items() if each and each.is_known.all()}


def _whole(values: Array) -> _Partial:
    return _Partial(np.asarray(values), np.ones(np.shape(values), bool))


def _sizes(node: gs.Node, shape: Iterable[int | str] | None) -> list[_Partial]:
    if shape is None:
        return []
    dims = list(shape)[node.attrs.get("start") : node.attrs.get("end")]
    is_known = np.array([not isinstance(size, str) for size in dims], bool)
    sizes = np.array([0 if isinstance(size, str) else size for size in dims], np.int64)
    if node.op == "Size":
        return [_Partial(np.asarray(sizes.prod()), np.asarray(is_known.all()))]
    return [_Partial(sizes, is_known)]


def _computed(node: gs.Node, found: Mapping[str, _Partial | None], opset: int) -> list[_Partial]:
    operands = {name: each for name, each in found.items() if each is not None}
    if len(operands) < len(found):
        return []
    values = {name: each.values for name, each in operands.items()}
    open_names = {name for name, each in operands.items() if not each.is_known.all()}
    if not open_names:
        return [] if _is_large(node, values) else list(map(_whole, _run(node, values, opset)))
    data = {tensor.name for tensor in node.inputs[: None if node.op == "Concat" else 1]}
    if node.op not in _SELECTING or not open_names <= data:
        return []
    masks = values | {name: operands[name].is_known.astype(np.int64) for name in data}
    pairs = zip(_run(node, values, opset), _run(node, masks, opset), strict=False)
    return [_Partial(result, mask.astype(bool)) for result, mask in pairs]


def _is_large(node: gs.Node, values: Mapping[str, Array]) -> bool:
    if node.op == "Range":
        start, limit, step = (float(values[tensor.name].item()) for tensor in node.inputs)
        return not abs(limit - start) <= _MOST_ELEMENTS * abs(step)
    if node.op in ("Expand", "ConstantOfShape"):
        return math.prod(map(int, values[node.inputs[-1].name].flat)) > _MOST_ELEMENTS
    return False


def _run(node: gs.Node, feed: Mapping[str, Array], opset: int) -> list[Array]:
    """Nothing if the node cannot take `feed`, as in a branch that is never taken."""
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    outputs = [tensor.name for tensor in node.outputs]
    proto = helper.make_node(node.op, [tensor.name for tensor in node.inputs], outputs)
    for name, value in node.attrs.items():
        if name != NOTES:
            is_message = hasattr(value, "ref_attr_name")
            proto.attribute.append(value if is_message else helper.make_attribute(name, value))
    try:
        with np.errstate(all="raise"):
            results = ReferenceEvaluator(proto, opsets={"": opset}).run(None, dict(feed))
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
        return []
    return [np.asarray(each) for each in results]
