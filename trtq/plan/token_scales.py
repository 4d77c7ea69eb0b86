"""A scale for each token, computed at run time, and a rotation before it.

    z = rotate((x - centre) * gain)         a = max |z| over each token's channels
    y = a * (Q(z / a) @ rotate(weight / gain)) + bias + centre @ weight

In float this is the layer itself. The pair has the one scale 1/127, since TensorRT runs a pair with
a computed scale in float.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph import rotation
from trtq.graph.constants import along, derive, is_constant
from trtq.graph.ir import Graph, given, made_by, producer
from trtq.graph.layers import Weighted, weighted
from trtq.graph.signature import Array
from trtq.graph.writer import Writer
from trtq.plan.edits import bias_input, edits_of
from trtq.plan.plan import Adjustment, Decision, Edit, EditKind, Plan
from trtq.plan.value_columns import ValueColumns
from trtq.targets.formats import INT8, SCALINGS, STATIC, QuantSpec

TOKEN_SCALE = np.asarray(np.float16(1 / 127), np.float32)
_LEAST_PEAK = 2.0**-10  # keeps a row of zeros finite, and is no epsilon that would need FP32
_MOST_AXES = 6  # a butterfly adds two, and TensorRT takes eight


@dataclass(frozen=True)
class Balance:
    """`centres` and `gains` are for each channel of a layer's input. With a `fold`, the gains and
    the rotation are in the weight of attention's V, and cost nothing at run time."""

    centres: Array
    gains: Array
    is_rotated: bool
    fold: ValueColumns | None = None

    def rotate(self, values: Array, axis: int) -> Array:
        run = self.fold.columns.shape[1] if self.fold else None
        return rotation.rotated(values, axis, run) if self.is_rotated else values

    def of_the_weight(self, weight: Array, axis: int) -> Array:
        """What multiplies the balanced input. `axis` lists the inputs."""
        return self.rotate(weight / along(self.gains.astype(np.float32), axis, 2), axis)

    def folded(self, values: Array, axis: int) -> Array:
        """V's weight or bias, whose outputs lie along `axis`."""
        assert self.fold is not None
        result, columns = np.moveaxis(values, axis, -1).copy(), self.fold.columns.ravel()
        scaled = result[..., columns] * self.gains.astype(np.float32)
        turned = self.rotate(scaled.reshape(-1, len(columns)), 1)
        result[..., columns] = turned.reshape(scaled.shape)
        return np.ascontiguousarray(np.moveaxis(result, -1, axis))

    def edits(self, layer: str) -> tuple[Edit, ...]:
        fold = [Edit(EditKind.FOLD_ROTATION, *self.fold)] if self.fold else []
        centres = Edit(EditKind.CENTRE_TOKENS, layer, self.centres)
        return centres, Edit(EditKind.BALANCE_TOKENS, layer, self.gains), *fold

    @staticmethod
    def of(edits: Iterable[Edit], width: int, spec: QuantSpec) -> Balance:
        balance = Balance(np.zeros(width, np.float32), np.ones(width, np.float32), spec.rotated)
        for edit in edits:
            if edit.kind is EditKind.CENTRE_TOKENS:
                balance = replace(balance, centres=edit.values.astype(np.float32))
            elif edit.kind is EditKind.BALANCE_TOKENS:
                balance = replace(balance, gains=edit.values.astype(np.float32))
            elif edit.kind is EditKind.FOLD_ROTATION:
                balance = replace(balance, fold=ValueColumns(edit.node, edit.values))
        return balance


def why_not_per_token(node: gs.Node, spec: QuantSpec) -> str | None:
    layer = weighted(node)
    if layer is None or layer.is_convolution or not layer.is_plain or spec.format is not INT8:
        return "that is for an INT8 MatMul or Gemm with a constant matrix"
    if given(node, 2) is not None and not is_constant(node.inputs[2]):
        return "its bias is computed"
    if not 0 < _rank(layer) <= _MOST_AXES:
        return f"its input is not known to have 1 to {_MOST_AXES} axes"
    if spec.rotated and rotation.block_size(layer.input_channels) == 1:
        return "an odd number of channels cannot be rotated"
    return None


def _rank(layer: Weighted) -> int:
    return 2 if layer.node.op == "Gemm" else len(layer.data.shape or ())


def per_token_layers(plan: Plan) -> dict[str, QuantSpec]:
    """Those that lowering must rewrite. A model's own are in its graph already."""
    ours = {name: each.activations for name, each in plan.layers.items() if not each.from_model}
    return {name: spec for name, spec in ours.items() if spec and spec.per_token}


def with_input(decision: Decision, spec: QuantSpec) -> Decision:
    """An INT8 layer's `decision`, with its input scaled as `spec` says."""
    noise = decision.noise and decision.noise * decision.noise_ratio(spec)
    return replace(decision, activations=spec, noise=noise)


def with_static_scales(plan: Plan) -> Plan:
    """No search takes them back."""
    layers = plan.layers | {n: with_input(plan.layers[n], STATIC) for n in per_token_layers(plan)}
    return plan.with_layers(
        {n: replace(each, noise_by_input={}, unfused=None) for n, each in layers.items()}
    )


def best_input(decision: Decision) -> QuantSpec:
    """The way to scale an INT8 layer's input that is predicted to err least."""
    noises = decision.noise_by_input
    return SCALINGS[min(noises, key=noises.__getitem__, default=STATIC.scaling)]


def fitting_the_folds(recovery: Sequence[Adjustment]) -> tuple[Adjustment, ...]:
    """What was fitted to a weight holds only with the fold that it had, or with none."""
    folded = {edit.node for edit in edits_of(recovery, EditKind.FOLD_ROTATION)}
    return tuple(
        each
        for each in recovery
        if each.after_a_fold == (each.layer in folded)
        or any(edit.kind is EditKind.BALANCE_TOKENS for edit in each.edits)
    )


def apply_token_scales(
    graph: Graph, specs: Mapping[str, QuantSpec], recovery: Iterable[Adjustment]
) -> dict[str, str]:
    """Returns the nodes that it added, each with the layer that it serves."""
    nodes, added = graph.by_name(), dict[str, str]()
    edits: dict[str | None, list[Edit]] = defaultdict(list)
    for adjustment in recovery:
        edits[adjustment.layer] += adjustment.edits
    layers = {name: Weighted(nodes[name], 1) for name in specs}
    balances = {n: Balance.of(edits[n], x.input_channels, specs[n]) for n, x in layers.items()}
    for balance in balances.values():
        if balance.fold:
            _fold(graph, Weighted(nodes[balance.fold.layer], 1), balance)

    scaled: dict[Hashable, tuple[gs.Tensor, gs.Tensor]] = {}  # Q, K and V share theirs
    for name, layer in layers.items():
        balance, first_new = balances[name], len(graph.nodes)
        key = layer.data.name, specs[name], balance.centres.tobytes(), balance.gains.tobytes()
        if key not in scaled:
            scaled[key] = _scale_tokens(graph, layer, balance)
        _rewrite_layer(graph, layer, balance, *scaled[key])
        for node in graph.nodes[first_new:]:
            added[node.name] = name
            for tensor in node.outputs:
                tensor.dtype = np.dtype(np.float32)
    if specs:
        graph.tidy()
    return added


def _fold(graph: Graph, layer: Weighted, balance: Balance) -> None:
    change = functools.partial(balance.folded, axis=layer.axis or 0)
    layer.node.inputs[1] = derive(graph.fresh(layer.weight.name), layer.weight, change)
    node, slot, _ = bias_input(graph, layer.node) or (layer.node, 2, 1.0)
    if (bias := given(node, slot)) is not None:
        whole = bias.values + np.zeros(layer.output_channels, np.float32)
        node.inputs[slot] = graph.constant(bias.name, balance.folded(whole, -1))


def _scale_tokens(graph: Graph, layer: Weighted, balance: Balance) -> tuple[gs.Tensor, gs.Tensor]:
    """The tokens, each within -1 to 1, and what each was divided by."""
    write, tensor = Writer(graph, f"{layer.node.name}/per_token"), layer.data
    width, centres, gains = layer.input_channels, balance.centres, balance.gains
    if balance.fold:
        tensor = write("Sub", tensor, balance.rotate((centres * gains)[None], 1)[0])
    else:
        tensor = write("Sub", tensor, centres) if centres.any() else tensor
        size = rotation.block_size(width) if balance.is_rotated else 1
        factors = gains / np.float32(math.sqrt(size))
        tensor = write("Mul", tensor, factors) if (factors != 1).any() else tensor
        if balance.is_rotated:
            tensor = rotation.write_butterflies(write, tensor, _rank(layer), width)
    peaks = write.reduce("ReduceMax", write("Abs", tensor), [_rank(layer) - 1])
    peaks = write("Max", peaks, _LEAST_PEAK)
    tokens = write("Div", tensor, peaks)
    tokens.shape = layer.data.shape
    return tokens, peaks


def _rewrite_layer(
    graph: Graph,
    layer: Weighted,
    balance: Balance,
    tokens: gs.Tensor,
    peaks: gs.Tensor,
) -> None:
    node, weight, write = layer.node, layer.weight, Writer(graph, f"{layer.node.name}/per_token")
    bias = layer.response(weight.values, balance.centres)
    if node.op == "Gemm" and given(node, 2) is not None:
        bias = bias + node.inputs[2].values * np.float32(node.attrs.get("beta", 1.0))
    elif node.op == "MatMul" and (found := bias_input(graph, node)):
        add, slot, _ = found
        add.inputs[slot] = write.tensor((add.inputs[slot].values + bias).astype(np.float32))
        bias = np.zeros_like(bias)
    node.attrs.pop("beta", None)

    change = functools.partial(balance.of_the_weight, axis=int(not layer.axis))
    node.inputs = [tokens, derive(graph.fresh(weight.name), weight, change)]
    result = node.outputs[0]
    node.outputs[0] = gs.Variable(graph.fresh(f"{result.name}/unit"), result.dtype, result.shape)
    last = write("Mul", node.outputs[0], peaks)
    if bias.any():
        last.shape = result.shape
        last = write("Add", last, bias.astype(np.float32))
    producer(last).outputs = [result]


def scaling_in(tensor: gs.Tensor, spec: QuantSpec) -> QuantSpec:
    """`spec`, with what the graph does to `tensor`, which a Q reads."""
    makers = ["Div", "Max", "ReduceMax", "Abs"]
    source = tensor
    for op, slot in zip(makers, (1, 0, 0, 0), strict=True):
        source = _before_casts(source)
        if made_by(source) != op:
            return spec
        source = producer(source).inputs[slot]
    if _before_casts(source) is not _before_casts(producer(_before_casts(tensor)).inputs[0]):
        return spec
    return replace(spec, per_token=True, rotated=rotation.is_made_by_butterflies(source))


def _before_casts(tensor: gs.Tensor) -> gs.Tensor:
    while made_by(tensor) == "Cast":
        tensor = producer(tensor).inputs[0]
    return tensor
