"""Placement and ranges that protect what matters, whatever the samples say about noise."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import onnx_graphsurgeon as gs

from trtq.graph import operators as ops
from trtq.graph.branches import Branch, scopes_of
from trtq.graph.ir import Graph, constant_at, op_of, producer
from trtq.plan.plan import Decision
from trtq.plan.precision import FP16_TINY
from trtq.targets.formats import FP8

_NO_WORK = 2e-4  # of all layers' MACs
_NO_WORK_BESIDE_OTHERS = 0.02  # of the mean layer's, since in a deep model every share is small
_PROBABILITIES = ("Softmax", "Sigmoid", "HardSigmoid")
_NEAR_ITS_BOUND = 0.5
# Activations have about exponential tails, so the largest of n values grows as ln n. It takes this
# many to see most of the range that suits 8 bits.
_ENOUGH_VALUES = 2000
_MOST_HEADROOM = 4.0  # two of the eight bits
_FP8_HEADROOM = 2.0
_LARGEST_FP8_RANGE = 60_000.0  # whose ends are finite in FP16


def protected(
    graph: Graph,
    decisions: Mapping[str, Decision],
    macs: Mapping[str, int],
    exact: Mapping[str, str],
) -> dict[str, Decision]:
    """`decisions`, with the layers in float that must be `exact` or that have next to no work.

    Such a layer gains nothing, and is often the one that decodes boxes or ranks classes.
    """
    others = {name for name, decision in decisions.items() if decision.op not in ops.LAYER_OPS}
    macs = {name: count for name, count in macs.items() if name not in others}
    shares = work_shares(graph, macs)
    least = min(_NO_WORK, _NO_WORK_BESIDE_OTHERS / max(len(macs), 1))
    result = dict(decisions)
    for name, decision in decisions.items():
        if decision.pinned or not decision.is_quantized:
            continue
        if name in exact:
            result[name] = decision.in_float(exact[name], float_type="fp32")
        elif shares.get(name, 1) < least and any(macs.values()):
            result[name] = decision.in_float(
                f"it has next to no work for {decision.format} to save"
            )
    return result


def work_shares(graph: Graph, macs: Mapping[str, int]) -> dict[str, float]:
    """Each layer's, of the layers that run when it does, and not in an If's other side."""
    scopes = scopes_of(graph)[0]

    @functools.cache
    def total(scope: tuple[Branch, ...]) -> int:
        sides = dict(scope)
        return sum(
            count
            for name, count in macs.items()
            if all(sides.get(node, side) == side for node, side in scopes.get(name, ()))
        )

    return {name: count / (total(tuple(scopes.get(name, ()))) or 1) for name, count in macs.items()}


def without_unseen(
    decisions: Mapping[str, Decision], unseen: Mapping[str, str]
) -> dict[str, Decision]:
    """`decisions`, with the layers in FP32 that no sample reached. Those have no range."""
    return {
        name: decision.in_float(unseen[name], float_type="fp32")
        if name in unseen and not decision.from_model
        else decision
        for name, decision in decisions.items()
    }


def with_headroom(amax: float, largest: float, values: int | None) -> float:
    """A range that was seen on few `values` of each channel, widened for those not yet seen."""
    if values is None or values >= _ENOUGH_VALUES:
        return amax
    headroom = min(math.log(_ENOUGH_VALUES) / math.log(max(values, 2)), _MOST_HEADROOM)
    return max(amax, headroom * min(amax, largest))


def with_fp8_headroom(amax: float) -> float:
    """Room costs FP8 nothing, so it gets more, and as much as gives it a scale that FP16 holds."""
    wider = max(amax, min(_FP8_HEADROOM * amax, _LARGEST_FP8_RANGE))
    least = FP8.largest * FP16_TINY
    return max(wider, least) if amax * FP8.slack > least else wider


def least_range(tensor: gs.Tensor, largest: float) -> float:
    """The tensor's known bound, below which it is never clipped; or 0 if it has none.

    A probability always has one. A Tanh or a Clip that the samples keep far inside its bound, with
    values up to `largest`, is as good as unbounded.
    """
    bound, stack, seen = 0.0, [tensor], set()
    while stack:
        node = producer(stack.pop())
        op = op_of(node)
        if node is None or node.name in seen:
            continue
        seen.add(node.name)
        if op in ops.MOVES | {"Cast", "MaxPool", "Relu", "Resize"}:
            stack.append(node.inputs[0])
        elif op == "Concat":
            stack += node.inputs
        elif op in _PROBABILITIES:
            bound = max(bound, 1.0)
        elif _NEAR_ITS_BOUND * _bound(node) <= largest:
            bound = max(bound, _bound(node))
    return bound


def _bound(node: gs.Node) -> float:
    if op_of(node) in ops.UNIT_RANGE:
        return 1.0
    ends = [constant_at(node, slot) for slot in (1, 2)] if op_of(node) == "Clip" else [None]
    return max(math.inf if end is None else abs(float(end.item())) for end in ends)
