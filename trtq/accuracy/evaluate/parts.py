"""What in a judged tensor is signal. A loud part or a constant would hide the error in the rest.

* An output that concatenates different quantities is judged part by part. A copy of the steps that
  assemble it is run on part numbers, which labels every element with its part.
* A constant that is added to it, or filled in, is not signal where it dwarfs the rest. A copy of
  those steps is run with zeros for all that varies, which leaves the constant.
* Masked elements, such as -10,000 in place of a logit, are right as long as they stay masked.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto, helper, numpy_helper

from trtq.accuracy.tasks.class_scores import MASKED
from trtq.graph.ir import Graph, is_real, op_of, producer
from trtq.graph.operators import MOVES
from trtq.graph.signature import Array
from trtq.graph.writer import Writer

_JOINS = {"Concat": None, "ScatterND": (0, 2), "ScatterElements": (0, 2)}
_MAX_PARTS = 64
_MAX_DEPTH = 64
_CONSTANT_DEPTH = 12  # nodes back from the output
_DWARFS = 16.0  # in power: parts closer than this are one quantity
_MASK_GAP = 10.0  # no other element comes this close to the fill


def label_parts(graph: Graph, tensor: gs.Tensor) -> tuple[gs.Tensor, list[str]] | None:
    """Add nodes that label each element of `tensor` with its part. Returns the labels and the
    parts' names, or None if it is all of a piece."""
    write = Writer(graph, "parts")
    names: list[str] = []
    done: dict[str, gs.Tensor] = {}

    def label(each: gs.Tensor, depth: int) -> gs.Tensor:
        if each.name not in done:
            done[each.name] = trace(each, depth)
        return done[each.name]

    def trace(each: gs.Tensor, depth: int) -> gs.Tensor:
        node, op = producer(each), op_of(producer(each))
        if depth > _MAX_DEPTH or len(names) > _MAX_PARTS or not _is_assembled(each):
            names.append(each.name)
            return _filled_like(write, each, len(names) - 1)
        if op == "Cast":
            return label(node.inputs[0], depth + 1)
        slots = (_JOINS[op] or range(len(node.inputs))) if op in _JOINS else (0,)
        inputs = [label(t, depth + 1) if i in slots else t for i, t in enumerate(node.inputs)]
        return _repeated(graph, node, inputs, each)

    return (label(tensor, 0), names) if _is_assembled(tensor) else None


def _is_assembled(tensor: gs.Tensor) -> bool:
    while tensor.inputs and is_real(tensor):
        node = producer(tensor)
        if op_of(node) in _JOINS:
            return node.attrs.get("reduction", "none") == "none"
        if op_of(node) not in (MOVES | {"Cast"}) - {"Pad", "Trilu"}:
            break
        tensor = node.inputs[0]
    return False


def _filled_like(write: Writer, tensor: gs.Tensor, number: float) -> gs.Tensor:
    value = helper.make_attribute("value", numpy_helper.from_array(np.array([number], np.float32)))
    return write("ConstantOfShape", write("Shape", tensor), value=value)


def _repeated(graph: Graph, node: gs.Node, inputs: list[Any], result: gs.Tensor) -> gs.Tensor:
    """What a copy of `node` gives in place of `result`, on other `inputs`."""
    outputs = [gs.Variable(graph.fresh("parts/copy")) for _ in node.outputs]
    graph.add_node(node.op, inputs, outputs, **node.attrs)
    return next(new for new, old in zip(outputs, node.outputs, strict=True) if old is result)


def trace_constant(graph: Graph, tensor: gs.Tensor, varying: Collection[str]) -> gs.Tensor | None:
    """Add nodes that compute what constants add to `tensor`. None if they add nothing."""
    write = Writer(graph, "constant")
    done: dict[str, gs.Tensor | None] = {}

    def constant_in(each: gs.Tensor, depth: int) -> gs.Tensor | None:
        if each.name not in done:
            done[each.name] = trace(each, depth)
        return done[each.name]

    def trace(each: gs.Tensor, depth: int) -> gs.Tensor | None:
        if each.name not in varying:
            return write("Cast", each, to=TensorProto.FLOAT)
        node = producer(each)
        slots = _linear_slots(node, varying) if depth < _CONSTANT_DEPTH and is_real(each) else []
        found = {slot: constant_in(node.inputs[slot], depth + 1) for slot in slots}
        is_scaling = op_of(node) in ("Mul", "Div")
        adding = [slot for slot in slots if not is_scaling or node.inputs[slot].name in varying]
        if all(found[slot] is None for slot in adding):
            return None
        if node.op == "Cast":
            return found[0]
        inputs = list(node.inputs)
        for slot, constant in found.items():
            inputs[slot] = _filled_like(write, inputs[slot], 0) if constant is None else constant
        return _repeated(graph, node, inputs, each)

    return constant_in(tensor, 0) if tensor.name in varying else None


def _linear_slots(node: gs.Node | None, varying: Collection[str]) -> list[int]:
    """The float inputs of a node whose result is a sum of terms that each come from one of them."""
    op = op_of(node)
    if node is None:
        return []
    if op in ("Add", "Sub", "Concat"):
        return list(range(len(node.inputs)))
    if op in ("Mul", "Div"):
        factors = node.inputs if op == "Mul" else node.inputs[1:]
        return [0, 1] if any(tensor.name not in varying for tensor in factors) else []
    if op == "Where":
        return [1, 2]
    if op == "Pad" and len(node.inputs) > 2 and node.inputs[2].name:
        return [0, 2]
    return [0] if op in MOVES | {"Cast"} else []


def dominant_constant(values: Array, constant: Array) -> Array | None:
    """`constant` where it dwarfs what else is in `values`, and 0 elsewhere. None if nowhere."""
    with np.errstate(all="ignore"):
        constant = np.nan_to_num(constant.astype(np.float64), posinf=0, neginf=0)
        rest = np.nan_to_num(values - constant, posinf=0, neginf=0)
    if not rest.any():
        return None
    dominant = np.square(constant) > _DWARFS * np.square(rest[rest != 0]).mean()
    dominant |= (rest == 0) & (constant != 0)  # filled in
    return np.where(dominant, constant, 0).astype(np.float32) if dominant.any() else None


def rightly_masked(want: Array, got: Array) -> Array | None:
    """The elements that are masked in both. None if the reference has no mask."""
    if want.dtype.kind != "f" or not want.size or not want.min() <= MASKED:
        return None
    masked = want <= MASKED
    others = np.abs(want[~masked])
    if not others.size or _MASK_GAP * float(others.max()) > -float(want[masked].max()):
        return None
    return np.asarray(masked & (got <= MASKED / 2))


def merge_alike(powers: Sequence[float]) -> list[list[int]]:
    """The indices of parts, gathered by like power. An all-zero part joins the faintest."""
    groups: list[list[int]] = []
    for index in sorted(range(len(powers)), key=lambda i: -powers[i]):
        power = powers[index]
        if groups and (not power or powers[groups[-1][0]] < _DWARFS * power):
            groups[-1].append(index)
        else:
            groups.append([index])
    return sorted(map(sorted, groups))
