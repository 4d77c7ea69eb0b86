"""The nodes that an epsilon keeps finite, found from the graph alone.

    x / max(count, 1e-9)        x * (sum + 1e-6) ** -0.5        log(1 - min(p, 1 - 1e-7))

Samples seldom have the empty row or the black frame that such a guard is for, so no peak shows
its need. FP16 would round the epsilon away, or overflow on its inverse, and give NaN there.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_graphsurgeon as gs
from onnx import numpy_helper

from trtq.graph import operators as ops
from trtq.graph.constants import is_constant
from trtq.graph.ir import Graph, is_float, made_by, op_of, producer
from trtq.graph.parser_faults import literal

_TINY = 2.0**-10  # FP16's step at 1
_GUARDS = ("Add", "Sum", "Sub", "Max", "Min", "Clip", "Where")
_MOVES = ops.MOVES | {"Cast", "Concat"}
_SUMS = ops.SUMS | ops.SUMS_OF_SQUARES
_CARRIERS = _MOVES | _SUMS | {*_GUARDS, "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Abs", "Neg"}
_SINGULAR = ("Reciprocal", "Sqrt", "Log", "ReduceLogSum", "Acos", "Asin", "Acosh", "Atanh")
_MOST_STEPS = 8  # from a guard to what it protects


def guarded_nodes(graph: Graph) -> dict[str, str]:
    """Node names, each with the reason that it stays FP32."""
    found: dict[str, str] = {}
    for guard in graph.nodes:
        if op_of(guard) not in _GUARDS or not any(map(_is_epsilon, guard.inputs)):
            continue
        if protected := _protected_by(guard):
            reason = f"FP16 would lose the epsilon of {guard.op} {guard.name!r}"
            for node in (*protected, *_squares_before(guard)):
                found.setdefault(node.name, reason)
    return found


def _is_epsilon(tensor: gs.Tensor) -> bool:
    """One number, however often it is repeated, that lies just off 0 or just off 1."""
    if not is_float(tensor):
        return False
    while made_by(tensor) in ops.MOVES | {"Cast"}:
        tensor = producer(tensor).inputs[0]
    if is_constant(tensor):
        values = tensor.values
    elif made_by(tensor) == "ConstantOfShape" and "value" in producer(tensor).attrs:
        values = numpy_helper.to_array(producer(tensor).attrs["value"].t)
    else:
        return False
    if not values.size:
        return False
    size = abs(float(values.flat[0]))
    return 0 < min(size, abs(size - 1)) < _TINY and bool((values == values.flat[0]).all())


def _protected_by(guard: gs.Node) -> list[gs.Node]:
    """All on the ways from `guard` to an operator that has a pole or an end of its domain there."""
    steps, order, ends = {guard.name: 0}, [guard], []
    for node in order:
        for result in filter(is_float, node.outputs):
            for reader in result.outputs:
                if _is_singular(reader, result):
                    ends += [reader, *_applying_an_inverse(reader)]
                is_near = steps[node.name] < _MOST_STEPS and reader.name not in steps
                if is_near and op_of(reader) in _CARRIERS and not _is_a_quotient(reader, result):
                    steps[reader.name] = steps[node.name] + 1
                    order.append(reader)
    found = {node.name: node for node in ends}
    while ends:
        for tensor in ends.pop().inputs:
            maker = producer(tensor)
            if maker is not None and maker.name in steps and maker.name not in found:
                found[maker.name] = maker
                ends.append(maker)
    return list(found.values())


def _is_singular(node: gs.Node, operand: gs.Tensor) -> bool:
    if op_of(node) == "Pow" and node.inputs[0] is operand:
        exponent = literal(node, 1)
        return exponent is None or bool(((exponent < 0) | (exponent % 1 != 0)).any())
    return op_of(node) in _SINGULAR or (op_of(node) in ("Div", "Mod") and node.inputs[1] is operand)


def _is_a_quotient(node: gs.Node, operand: gs.Tensor) -> bool:
    """Of the data and the guarded `operand`. The guard has then done its work."""
    return op_of(node) == "Div" and node.inputs[1] is operand and not is_constant(node.inputs[0])


def _applying_an_inverse(node: gs.Node) -> Iterator[gs.Node]:
    """1 / epsilon is beyond FP16 until the data, which is then about 0, has multiplied it."""
    if not _inverts(node):
        return
    stack, seen = [node], set()
    while stack:
        for reader in (each for result in stack.pop().outputs for each in result.outputs):
            if op_of(reader) in _CARRIERS and reader.name not in seen:
                seen.add(reader.name)
                yield reader
                has_data = sum(is_float(t) and not is_constant(t) for t in reader.inputs) > 1
                if op_of(reader) in _MOVES or not has_data:
                    stack.append(reader)


def _inverts(node: gs.Node) -> bool:
    if node.op == "Pow":
        exponent = literal(node, 1)
        return exponent is not None and bool(np.any(exponent < 0))
    return bool(node.op == "Reciprocal" or (node.op == "Div" and is_constant(node.inputs[0])))


def _squares_before(guard: gs.Node) -> list[gs.Node]:
    """A faint vector's squares vanish in FP16, and it would be divided by the epsilon alone."""
    found: list[gs.Node] = []
    stack, seen = [(guard, [guard])], set()
    while stack:
        node, way = stack.pop()
        for maker in (producer(tensor) for tensor in node.inputs if is_float(tensor)):
            if maker is None or maker.name in seen:
                continue
            seen.add(maker.name)
            if _is_a_square(maker):
                found += [*way, maker]
            elif _sums_or_roots(maker) and len(way) < _MOST_STEPS:
                stack.append((maker, [*way, maker]))
    return found


def _is_a_square(node: gs.Node) -> bool:
    if op_of(node) == "Pow":
        return bool(np.all(literal(node, 1) == 2))
    is_product = op_of(node) == "Mul" and node.inputs[0] is node.inputs[1]
    return is_product or op_of(node) in ops.SUMS_OF_SQUARES


def _sums_or_roots(node: gs.Node) -> bool:
    return op_of(node) in _MOVES | ops.SUMS | {"Add", "Sum", "Sqrt", "Pow"}
