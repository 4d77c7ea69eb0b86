"""Rank the layers of any tool's quantized model by the output noise that each causes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtq.accuracy.calibration.collect import by_channel
from trtq.accuracy.evaluate.gradient import Gradients, map_gradients, probe_runs
from trtq.accuracy.evaluate.readout import Readout
from trtq.graph.ir import Graph, op_of, producer
from trtq.graph.layers import Weighted, weighted
from trtq.graph.operators import LAYER_OPS
from trtq.graph.signature import Array
from trtq.graph.types import infer_types
from trtq.ort.survey import tensor_shapes
from trtq.passes.normalize.widen_floats import widen_floats
from trtq.passes.requantize.other_formats import Fp8Grid, strip_other_formats
from trtq.passes.requantize.strip import Grid, WeightGrid, regularize, strip
from trtq.plan.placement import Edge
from trtq.samples.store import Samples


def layer_noise(
    quantized: Graph,
    samples: Samples,
    runs: Sequence[int],
    readout: Readout,
    device: str,
) -> dict[str, float]:
    """By layer: the noise of its weight, of its inputs, and of rounded results that no other layer
    reads."""
    graph = quantized.clone()
    widen_floats(graph)
    infer_types(graph)
    regularize(graph)
    others = strip_other_formats(graph)
    found = strip(graph, lambda _: True)
    known, shapes = graph.all_tensors(), tensor_shapes(graph, samples, device, infer=False)
    grids: dict[str, Grid | Fp8Grid] = {**found.activations, **others.activations}
    grids = {name: grid for name, grid in grids.items() if name in known}
    layers = [layer for layer in map(weighted, graph.nodes) if layer and layer.is_plain]
    edges = [
        Edge(node.name, slot, tensor.name)
        for node in graph.nodes
        for slot, tensor in enumerate(node.inputs)
        if tensor.name in grids and node.outputs[0].name in shapes
        if node.outputs[0].name not in others.activations
    ]
    edges += [  # of layers whose weight alone is quantized
        Edge(layer.node.name, list(layer.node.inputs).index(layer.data), layer.data.name)
        for layer in layers
        if layer.weight.name in others.weights and layer.data.name not in grids
        if layer.node.outputs[0].name in shapes
    ]
    nodes = graph.by_name()
    owners = {
        edge: edge.node
        if op_of(nodes[edge.node]) in LAYER_OPS
        else _layer_before(known[edge.tensor])
        for edge in edges
    }
    errors = {
        layer.node.name: (layer, _weight_error(layer, found.weights[layer.weight.name]))
        for layer in layers
        if layer.weight.name in found.weights and layer.data.name in grids
    }
    for layer in layers:
        if scales := others.weights.get(layer.weight.name):
            squared = scales.expected_error(layer.weight.values)
            errors[layer.node.name] = layer, layer.kernels(squared).sum(3)

    def reduce(_: int, run: Gradients) -> dict[str, float]:
        noise: dict[str, float] = defaultdict(float)
        totals: dict[str, float] = defaultdict(float)
        for edge, share in run.edges.items():
            totals[edge.tensor] += share
        rounding = {
            name: float(
                np.square(g * (grids[name].rounded(run.values[name]) - run.values[name])).sum()
            )
            for name, g in run.slopes.items()
            if name in grids
        }
        for edge, share in run.edges.items():
            noise[owners[edge]] += rounding.get(edge.tensor, 0) * share / (totals[edge.tensor] or 1)
        for name in errors.keys() & run.squares.keys():
            layer, error = errors[name]
            values = run.values[layer.data.name]
            rows = values.reshape(by_channel(values.shape, layer.channel_axis))
            power = np.square(rows).sum((0, 2)) / max(rows[:, 0].size, 1)
            spread = np.einsum("goi,gi->go", error, power.reshape(layer.groups, -1)).ravel()
            noise[name] += float((spread * run.squares[name].sum(0)).sum())
        return noise

    runs = probe_runs(runs, shapes, edges)
    if not (edges and readout.titles_from(known)):
        return {}
    total: dict[str, float] = defaultdict(float)
    for noise in map_gradients(
        reduce, graph, samples, runs, shapes=shapes, readout=readout, edges=edges, device=device
    ):
        for name, value in noise.items():
            total[name] += value
    return {name: value / len(runs) for name, value in total.items() if name}


def _layer_before(tensor: gs.Tensor) -> str:
    while (node := producer(tensor)) is not None and op_of(node) not in LAYER_OPS:
        tensor = next((each for each in node.inputs if each.inputs), None) or gs.Variable.empty()
    return "" if node is None else str(node.name)


def _weight_error(layer: Weighted, grid: WeightGrid) -> Array:
    """Squared, as [group, output, input]. Where only codes are left, as expected of their step."""
    weight = layer.weight.values
    error = np.square(grid.rounded(weight) - weight)
    expected = np.broadcast_to(np.nan_to_num(grid.scale, posinf=0) ** 2 / 12, weight.shape)
    squared = error if error.sum() > 1e-3 * expected.sum() else expected
    return np.asarray(layer.kernels(squared).sum(3))
