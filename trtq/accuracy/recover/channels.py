"""Which channels can be rescaled without changing what the model computes, and by which edits.

The one exception is a Clip such as ReLU6. A channel may grow until its largest value seen meets the
bound, so a larger value on other data is cut where the float model would have let it through.

Each channel of each tensor gets a variable: its gain. A layer, a norm or a constant Mul starts new
variables, since its constants can take a gain, and ends its input's, since they can undo one. ReLU,
pooling and the like pass variables on, and an Add ties two sets together. Anything else that reads
a tensor pins its variables at 1. Layers that share a weight across branches are tied too, so that
they go on sharing it.

A pinned tensor that comes from a pointwise kernel of its own, such as GELU or hard-swish, gets its
gains from one more Mul in that kernel. No node is ever put between a layer and its Q otherwise.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph import operators as ops
from trtq.graph.branches import weights_shared_by_branches
from trtq.graph.constants import along, is_constant
from trtq.graph.disjoint_sets import DisjointSets
from trtq.graph.ir import Graph, constant_at, constant_slot, given, made_by, op_of, producer
from trtq.graph.layers import Weighted, weighted
from trtq.graph.signature import Array, Shape
from trtq.plan.placement import Edge
from trtq.plan.precision import SAFE_PEAK

PINNED = 0
MAX_GAIN = 256.0
_NORMS = ("LayerNormalization", "RMSNormalization", "InstanceNormalization", "GroupNormalization")
_Track: TypeAlias = "tuple[int, Array]"  # an axis, and the variable of each channel on it


@dataclass(frozen=True)
class ScaledInput:
    """Input `slot` of `node` is multiplied by `gains[variables] ** power`."""

    node: str
    slot: int
    variables: Array
    power: int


@dataclass(frozen=True)
class SmoothingConstraints:
    """Which gains exist, which must be equal, how large they may be, and where they go."""

    variables: dict[str, Array]  # for the channels of each quantized tensor, as its layers see it
    inputs: list[ScaledInput]
    ceiling: Array  # the largest gain of each variable
    bounds: dict[str, float]  # of each tensor that a Clip makes, which no gain moves


def channel_axes(
    graph: Graph, edges: Sequence[Edge], shapes: Mapping[str, Shape]
) -> dict[str, int | None]:
    """The channel axis of each tensor on an edge, if its readers agree on one."""
    nodes = graph.by_name()
    votes: dict[str, set[int | None]] = {}
    for edge in edges:
        node, axis = nodes[edge.node], None
        if node.op == "Add":
            axis = 1 if len(shapes[edge.tensor]) == len(shapes[node.outputs[0].name]) else None
        elif (layer := weighted(node)) and layer.is_plain:
            axis = layer.channel_axis % len(shapes[edge.tensor])
        votes.setdefault(edge.tensor, set()).add(axis)
    return {name: next(iter(axes)) if len(axes) == 1 else None for name, axes in votes.items()}


class _Tracer:
    def __init__(
        self,
        graph: Graph,
        shapes: Mapping[str, Shape],
        axes: Mapping[str, int | None],
        locked: Collection[str],
    ) -> None:
        self.shapes, self.measured, self.locked = shapes, axes, locked
        self.shared = weights_shared_by_branches(graph)
        self.sharing: dict[tuple[str, bool], Array] = {}  # by weight: its inputs or its outputs
        self.sets, self.count = DisjointSets[int](), PINNED + 1
        self.tracks: dict[str, _Track] = {}
        self.scaled_inputs: list[ScaledInput] = []
        self.bounds: dict[str, float] = {}
        self.hints = {name: axis for name, axis in axes.items() if axis is not None}
        for node in reversed(graph.nodes):  # a scalar Mul has no axis but the one wanted later
            name = node.outputs[0].name
            if name in self.hints and op_of(node) in _PASS_HINTS:
                for tensor in node.inputs:
                    if len(shapes.get(tensor.name, ())) == len(shapes[name]):
                        self.hints.setdefault(tensor.name, self.hints[name])

    def fresh(self, count: int) -> Array:
        self.count += count
        return np.arange(self.count - count, self.count)

    def tie(self, left: Array, right: Array) -> None:
        for a, b in zip(left.tolist(), right.tolist(), strict=True):
            self.sets.join(a, b)

    def pin(self, tensor: gs.Tensor) -> None:
        if track := self.tracks.get(tensor.name):
            self.tie(track[1], np.zeros_like(track[1]))

    def on(self, tensor: gs.Tensor, axis: int) -> Array:
        """The variables of `tensor` along `axis`: pinned ones, if its own lie along another."""
        track = self.tracks.get(tensor.name)
        if track and track[0] == axis:
            return track[1]
        self.pin(tensor)
        return np.zeros(self.shapes[tensor.name][axis], np.int64)

    def rank(self, tensor: gs.Tensor) -> int:
        return len(self.shapes[tensor.name])

    def start(self, node: gs.Node, axis: int, slots: Sequence[int], spread: int) -> None:
        """New variables for the node's result, taken by `slots` along the `spread`-th last axis."""
        result = node.outputs[0]
        variables = self.fresh(self.shapes[result.name][axis])
        self.tracks[result.name] = axis, variables
        self.scaled_inputs += [
            ScaledInput(node.name, slot, along(variables, -spread, spread), 1) for slot in slots
        ]

    def visit(self, node: gs.Node) -> None:
        tensors = [t for t in (*node.inputs, *node.outputs) if t.name and not is_constant(t)]
        known = all(tensor.name in self.shapes for tensor in tensors)
        is_free = known and bool(node.inputs) and node.name not in self.locked
        handled = self._handle(node) if is_free else ()
        for slot, tensor in enumerate(node.inputs):
            if slot not in handled:
                self.pin(tensor)

    def _handle(self, node: gs.Node) -> Collection[int]:
        """Track the node's result, and return the inputs whose gains it can live with."""
        op = op_of(node)
        if op in ops.READ_ONLY_SHAPE:
            return (0,)
        if weighted(node):
            return self._layer(node)
        if op in (*_NORMS, "BatchNormalization"):
            return self._norm(node)
        if op in ("Mul", "Div", "Add", "Sub"):
            return self._product(node) if op in ("Mul", "Div") else self._sum(node)
        if op == "Concat":
            return self._concat(node)
        if (track := self.tracks.get(node.inputs[0].name)) is None:
            return ()
        results = self._passed(node, *track)
        self.tracks |= {t.name: new for t, new in zip(node.outputs, results, strict=False)}
        return (0,) if results else ()

    def _layer(self, node: gs.Node) -> Collection[int]:
        layer = weighted(node)
        if layer is None or not layer.is_plain:
            return ()
        inputs = self.on(layer.data, layer.channel_axis % self.rank(layer.data))
        self._scale_weight(layer, inputs, of_outputs=False)
        bias = given(node, 2)
        if bias is None or is_constant(bias):
            self.start(node, layer.channel_axis % self.rank(node.outputs[0]), [2], 1)
            self._scale_weight(layer, self.tracks[node.outputs[0].name][1], of_outputs=True)
        return (0,)

    def _scale_weight(self, layer: Weighted, variables: Array, *, of_outputs: bool) -> None:
        factor = layer.factor(variables, of_outputs=of_outputs)
        self.scaled_inputs.append(ScaledInput(layer.node.name, 1, factor, 1 if of_outputs else -1))
        if layer.weight.name in self.shared:
            first = self.sharing.setdefault((layer.weight.name, of_outputs), variables)
            if len(first) == len(variables):
                self.tie(first, variables)

    def _norm(self, node: gs.Node) -> Collection[int]:
        rank, slots = self.rank(node.outputs[0]), [s for s in (1, 2) if given(node, s) is not None]
        last = node.op in _NORMS[:2]
        axis = rank - 1 if last else 1
        channels = (self.shapes[node.outputs[0].name][axis],)
        if all(is_constant(node.inputs[s]) and node.inputs[s].shape == channels for s in slots):
            self.start(node, axis, slots, 1)
        return ()

    def _product(self, node: gs.Node) -> Collection[int]:
        result, slot = node.outputs[0], constant_slot(node)
        rank, axis = self.rank(result), self.hints.get(result.name)
        if slot is None:  # a gate: one factor may carry a gain
            for side in (0, 1) if node.op == "Mul" else (0,):
                tensor, other = node.inputs[side], node.inputs[1 - side]
                whole = self.shapes.get(tensor.name) == self.shapes[result.name]
                if (
                    whole
                    and tensor.name in self.tracks
                    and not self._is_read_elsewhere(tensor, node, other)
                ):
                    self.tracks[result.name] = self.tracks[tensor.name]
                    return (side,)
            return ()
        data = node.inputs[1 - slot]
        if (
            axis is None
            or (node.op, slot) == ("Div", 0)
            or self.shapes[data.name] != self.shapes[result.name]
        ):
            return ()
        sign, outputs = (1 if node.op == "Mul" else -1), self.fresh(self.shapes[result.name][axis])
        self.tracks[result.name] = axis, outputs
        for variables, power in (self.on(data, axis), -sign), (outputs, sign):
            self.scaled_inputs.append(
                ScaledInput(node.name, slot, along(variables, axis, rank), power)
            )
        return (1 - slot,)

    def _is_read_elsewhere(self, tensor: gs.Tensor, node: gs.Node, other: gs.Tensor) -> bool:
        """Whether a function of `tensor` will pin it anyway, as in x * sigmoid(x)."""
        return tensor is other or any(
            reader is not node and op_of(reader) in ops.POINTWISE for reader in tensor.outputs
        )

    def _sum(self, node: gs.Node) -> Collection[int]:
        result = node.outputs[0]
        operands = [tensor for tensor in node.inputs if not is_constant(tensor)]
        track = next((self.tracks[t.name] for t in operands if t.name in self.tracks), None)
        if track is None or any(self.rank(t) != self.rank(result) for t in operands):
            return ()
        axis, variables = track
        if any(self.shapes[t.name][axis] != self.shapes[result.name][axis] for t in operands):
            return ()
        for tensor in operands:
            self.tie(variables, self.on(tensor, axis))
        if (slot := constant_slot(node)) is not None:
            self.scaled_inputs.append(
                ScaledInput(node.name, slot, along(variables, axis, self.rank(result)), 1)
            )
        self.tracks[result.name] = track
        return (0, 1)

    def _concat(self, node: gs.Node) -> Collection[int]:
        axis = node.attrs["axis"] % self.rank(node.outputs[0])
        if any(map(is_constant, node.inputs)) or self.hints.get(node.outputs[0].name) != axis:
            return ()
        joined = np.concatenate([self.on(tensor, axis) for tensor in node.inputs])
        self.tracks[node.outputs[0].name] = axis, joined
        return range(len(node.inputs))

    def _passed(self, node: gs.Node, axis: int, variables: Array) -> list[_Track]:
        """The tracks of a node that passes the gains of its first input on."""
        op, same = op_of(node), [(axis, variables)]
        before, after = self.shapes[node.inputs[0].name], self.shapes[node.outputs[0].name]
        kept = len(after) == len(before) and after[axis] == before[axis]
        if op in ops.HOMOGENEOUS or (op in ops.POOLS and axis == 1):
            return same if kept else []
        if op == "Clip":
            return same if self._allow_clip(node, axis) else []
        if op == "Transpose":
            order = list(node.attrs.get("perm", range(len(before))[::-1]))
            return [(order.index(axis), variables)]
        if op in ops.RESHAPES:
            prefix = math.prod(before[:axis]), before[axis]
            places = [i for i, size in enumerate(after) if (math.prod(after[:i]), size) == prefix]
            return [(places[-1], variables)] if places and before[axis] > 1 else []
        if op == "Split" and node.attrs.get("axis", 0) % len(before) == axis:
            ends = np.cumsum([self.shapes[tensor.name][axis] for tensor in node.outputs])
            return [(axis, part) for part in np.split(variables, ends[:-1])]
        axes = constant_at(node, 1) if op in ("ReduceMean", "ReduceMax", "ReduceSum") else None
        if axes is not None:
            axes = axes % len(before)
            dropped = 0 if node.attrs.get("keepdims", 1) else int((axes < axis).sum())
            return [] if axis in axes or not axes.size else [(axis - dropped, variables)]
        if op == "Pad":
            pads, value = constant_at(node, 1), constant_at(node, 2)
            zero = given(node, 2) is None or (value is not None and not value.any())
            plain = (
                pads is not None and given(node, 3) is None and not pads[axis :: len(before)].any()
            )
            return same if zero and plain else []
        if op == "Resize":
            return same if kept and not node.attrs.get("extrapolation_value") else []
        return []

    def _allow_clip(self, node: gs.Node, axis: int) -> bool:
        """A channel that stays short of the bounds, as most after ReLU6 do, may grow up to them."""
        bounds = [constant_at(node, slot) for slot in (1, 2) if given(node, slot) is not None]
        if any(bound is None for bound in bounds):
            return False
        reach = min((abs(b.item()) for b in bounds if b is not None and b.item()), default=math.inf)
        if reach > SAFE_PEAK:
            return True
        if self.measured.get(node.outputs[0].name) != axis:
            return False
        low, high = constant_at(node, 1), constant_at(node, 2)
        if (low is not None and low.item() > 0) or (high is not None and high.item() < 0):
            return False
        self.bounds[node.outputs[0].name] = reach
        return True


_PASS_HINTS = (
    ops.HOMOGENEOUS
    | ops.POOLS
    | {"Clip", "Add", "Sub", "Mul", "Div", "Concat", "Pad", "Resize", "Split"}
)


def has_own_kernel(tensor: gs.Tensor) -> bool:
    node = producer(tensor)
    slot = constant_slot(node) if op_of(node) == "Add" else None
    if slot is not None:
        return made_by(node.inputs[1 - slot]) in ops.OWN_KERNEL
    return op_of(node) in ops.OWN_KERNEL


def _meeting_one_weight(
    readers: Mapping[str, Sequence[Weighted | None]], shared: Collection[str]
) -> list[list[str]]:
    """Partition the tensors. Those that one of the `shared` weights multiplies go together."""
    sets = DisjointSets[str]()
    first_input: dict[str, str] = {}
    for name, layers in readers.items():
        for layer in filter(None, layers):
            if layer.weight.name in shared:
                sets.join(name, first_input.setdefault(layer.weight.name, name))
    return [list(group) for group in sets.partition(list(readers))]


def find_constraints(
    graph: Graph,
    edges: Sequence[Edge],
    *,
    shapes: Mapping[str, Shape],
    axes: Mapping[str, int | None],
    peaks: Mapping[str, float],
    fixed: Collection[str],
    locked: Collection[str],
    alone: Collection[str],
) -> SmoothingConstraints:
    """`fixed` tensors must keep their values, and `locked` nodes their operands. Only tensors that
    are `alone` in their scale group get a Mul."""
    tracer, known = _Tracer(graph, shapes, axes, locked), graph.all_tensors()
    for node in graph.nodes:
        tracer.visit(node)
    for name in (*fixed, *(name for name, axis in axes.items() if axis is None)):
        tracer.pin(known[name])
    variables = {
        name: np.zeros(1, np.int64) if axis is None else tracer.on(known[name], axis)
        for name, axis in axes.items()
    }
    nodes = graph.by_name()
    readers: dict[str, list[Weighted | None]] = {}
    for edge in edges:
        layer = None if edge.node in locked else weighted(nodes[edge.node])
        readers.setdefault(edge.tensor, []).append(layer)

    def can_take_a_mul(name: str) -> bool:
        pinned = not any(map(tracer.sets.root, variables[name].tolist()))
        is_free = name in alone and all(readers[name]) and len(variables[name]) > 1
        return pinned and is_free and has_own_kernel(known[name])

    for twins in _meeting_one_weight(readers, tracer.shared):
        if not all(map(can_take_a_mul, twins)) or len({len(variables[n]) for n in twins}) > 1:
            continue
        own = tracer.fresh(len(variables[twins[0]]))
        for name in twins:
            variables[name], axis = own, axes[name] or 0
            for layer in filter(None, readers[name]):
                tracer.scaled_inputs += [
                    ScaledInput(layer.node.name, 0, along(own, axis, len(shapes[name])), 1),
                    ScaledInput(layer.node.name, 1, layer.factor(own, of_outputs=False), -1),
                ]

    roots = np.array([tracer.sets.root(variable) for variable in range(tracer.count)])
    ceiling = np.full(len(roots), MAX_GAIN)
    for name, (_, members) in tracer.tracks.items():
        np.minimum.at(ceiling, roots[members], max(SAFE_PEAK / max(peaks.get(name, 0), 1e-9), 1))
    return SmoothingConstraints(
        {name: roots[members] for name, members in variables.items()},
        [
            ScaledInput(scaled.node, scaled.slot, roots[scaled.variables], scaled.power)
            for scaled in tracer.scaled_inputs
        ],
        ceiling,
        tracer.bounds,
    )
