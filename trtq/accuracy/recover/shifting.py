"""Shifting: find the tensors that leave many of INT8's codes unused, and where their values lie.

ReLU, GELU, SiLU and hard-swish give nothing far below 0. With their floor at code -128 the steps
are half as large. A norm's outliers sit far from 0, each on its own side, and need less range once
each channel is centred. `plan.shifts` says how a shift is undone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtq.accuracy.recover.channels import MAX_GAIN, has_own_kernel
from trtq.accuracy.recover.noise import ActivationNoise
from trtq.accuracy.recover.technique import Evidence, Recovered, Technique
from trtq.graph.ir import op_of, producer
from trtq.graph.layers import weighted
from trtq.graph.signature import Array
from trtq.plan.biases import rectifier_bound, returning_bias, source_of, value_readers
from trtq.plan.placement import Edge
from trtq.plan.precision import SAFE_PEAK
from trtq.system.threads import each_layer
from trtq.targets.formats import INT8, UNSIGNED

_WORTHWHILE = 0.97  # of the noise without a shift
_BELOW_THE_LOWEST = 1.25  # a floor that is not 0 lies this many times as low as any value seen
_FP16_ERROR = 2.0**-12.25  # relative, as a root mean square
_ARITHMETIC = ("Mul", "Div", "Add", "Sub")
_GATES = ("Relu", "Clip", "Sigmoid", "HardSigmoid", "Erf", "Tanh")
_WHOLE_GATES = ("Gelu", "HardSwish", "Mish", "Swish")
_LONGEST_ACTIVATION = 6  # nodes from its gate to its result


class Shifting(Technique):
    name = "shifting"
    summary = "tensors shifted"

    def fit(self, evidence: Evidence, recovered: Recovered) -> None:
        tensors, nodes = evidence.graph.all_tensors(), evidence.graph.by_name()
        edges: dict[str, list[Edge]] = {}
        for edge in evidence.edges:
            edges.setdefault(edge.tensor, []).append(edge)

        def best_shift(name: str) -> ActivationNoise | None:
            readers = [(nodes[edge.node], edge.slot) for edge in edges[name]]
            if not _is_free_to_shift(evidence, tensors[name], readers):
                return None
            best, least = None, _WORTHWHILE * _least_noise(evidence.activations[name])
            for each in _candidates(evidence, tensors[name]):
                noise = _least_noise(each)
                if noise < least:
                    noise += sum(_noise_of_bias(evidence, node, each) for node, _ in readers)
                if noise < least:
                    best, least = each, noise
            return best

        alone = [group[0] for group in evidence.groups if len(group) == 1]
        for name, shifted in zip(
            alone, each_layer(best_shift, alone, evidence.workers), strict=True
        ):
            if shifted is not None:
                recovered.shift(self, edges[name][0], shifted)


def _is_free_to_shift(
    evidence: Evidence, tensor: gs.Tensor, readers: Sequence[tuple[gs.Node, int]]
) -> bool:
    """Whether a shift would be exact, and add no kernel."""
    name, graph, weights = tensor.name, evidence.graph, evidence.formats.weights
    if evidence.formats.tensors.get(name) is not INT8 or evidence.axes[name] is None:
        return False
    if name in evidence.fixed or not all(half.count for half in evidence.halves[name]):
        return False
    biases = [returning_bias(graph, node, slot) for node, slot in readers]
    for (node, _), bias in zip(readers, biases, strict=True):
        if bias is None or node.name in evidence.locked or bias.node.name in evidence.locked:
            return False
        layer = weights.get(bias.node.name if node.op == "Add" else node.name)
        if layer is None or layer.format is not INT8:
            return False
    source = source_of(graph, tensor, biases[0].spatial_axes) if biases[0] else None
    if source and any(node.name in evidence.locked for node in source.nodes):
        return False
    is_all_quantized = value_readers(tensor) == {(node.name, slot) for node, slot in readers}
    return has_own_kernel(tensor) or (source is not None and is_all_quantized)


def _candidates(evidence: Evidence, tensor: gs.Tensor) -> Iterator[ActivationNoise]:
    plain, (first, second) = evidence.activations[tensor.name], evidence.halves[tensor.name]
    if rectifier_bound(producer(tensor)) is not None:
        yield plain.shifted(np.zeros(len(plain.peak)), UNSIGNED)
        return
    if _is_gated(tensor, _LONGEST_ACTIVATION):
        floor = _BELOW_THE_LOWEST * min(float((first + second).lowest.min()), 0.0)
        yield plain.shifted(np.full(len(plain.peak), floor), UNSIGNED)
    yield plain.shifted(plain.mean, INT8)
    # The middle of what both halves reach, so that no single outlier moves a channel.
    low, high = np.maximum(first.lowest, second.lowest), np.minimum(first.highest, second.highest)
    yield plain.shifted((low.astype(np.float64) + high) / 2, INT8)


def _is_gated(tensor: gs.Tensor, depth: int) -> bool:
    """Whether it may have a floor on any data, and not only on the samples."""
    node = producer(tensor)
    if op_of(node) in _ARITHMETIC and depth:
        return any(_is_gated(each, depth - 1) for each in node.inputs)
    return op_of(node) in (*_GATES, *_WHOLE_GATES)


def _halfway_gains(largest: Array) -> Array:
    """Smoothing comes later. Where it acts, it most often goes half of the way to even channels."""
    room = largest.max() / np.maximum(largest, largest.max() / MAX_GAIN + 1e-60)
    return np.asarray(np.sqrt(np.maximum(room, 1)))


def _least_noise(activation: ActivationNoise) -> float:
    """At the best range, with or without gains. Both are fitted to one half, and scored on the
    other."""

    def least(gains_for: Callable[[Array], Array]) -> float:
        curves = [
            activation.curve(1 - half, gains_for(largest), float(largest.max()), np.inf)
            for half, largest in enumerate(activation.largest)
        ]
        return float(np.add(*curves).min())

    return min(least(np.ones_like), least(_halfway_gains))


def _noise_of_bias(evidence: Evidence, reader: gs.Node, shifted: ActivationNoise) -> float:
    """FP16 rounds the bias that undoes a shift, alike at every position."""
    amounts = shifted.offsets
    if shifted.format is UNSIGNED:
        amounts = amounts + shifted.peak.max() / 2 / _halfway_gains(shifted.peak)
    layer, probe = weighted(reader), evidence.probe
    weight = amounts if layer is None else layer.weight.values
    returned = amounts if layer is None else layer.response(weight, amounts)
    largest = float(np.abs(returned).max())
    if largest > SAFE_PEAK / 4 and evidence.peaks.get(reader.outputs[0].name, 0) <= SAFE_PEAK:
        return np.inf
    if reader.name not in probe.squares:
        return 0.0
    once = np.square(_FP16_ERROR * returned, dtype=np.float64)
    everywhere = once
    if layer is not None and shifted.format is UNSIGNED and not shifted.offsets.any():
        # Lowering takes the bias's error out to within a code. The weights are FP16 as well.
        terms = np.square(layer.kernels(weight) * amounts.reshape(layer.groups, 1, -1, 1))
        one_code = terms.max((2, 3)).ravel() / INT8.largest**2 / 12
        everywhere = np.minimum(once, one_code) + _FP16_ERROR**2 * terms.sum((2, 3)).ravel()
    noise = probe.coherent[reader.name] * everywhere
    if reader.op == "MatMul":  # whose sum is rounded before its bias is added
        noise = noise + probe.squares[reader.name] * once
    return float(noise.sum() / probe.runs)
