"""Bias correction: rounding a weight by E shifts the layer's output by E times the input's mean
(Nagel et al., 2019).

The shift is measured on each half of the samples. A layer is corrected only if removing one half's
shift leaves less of the other's.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtq.accuracy.calibration.collect import ChannelStats
from trtq.accuracy.recover.technique import Evidence, Recovered, Technique, shortened
from trtq.graph.layers import Weighted, weighted
from trtq.graph.signature import Array, Shape
from trtq.plan.edits import bias_input, code_change, code_edits, edits_of, narrowings
from trtq.plan.plan import Adjustment, Edit, EditKind
from trtq.plan.scales import rounded_weight, weight_scales
from trtq.system.threads import each_layer
from trtq.targets.formats import QuantSpec

_BITS = 8  # plenty for a correction


class BiasCorrection(Technique):
    name = "bias_correction"
    summary = "biases corrected"

    def fit(self, evidence: Evidence, recovered: Recovered) -> None:
        graph, nodes, specs = evidence.graph, evidence.graph.by_name(), evidence.formats.weights
        static = [
            each for each in recovered.adjustments if not (each.activations or each.after_a_fold)
        ]
        changes, narrowed = code_edits(static), narrowings(static)
        output_gains = _output_gains(recovered.adjustments, nodes)

        def correct(job: tuple[Weighted, str]) -> tuple[str, Array | None]:
            layer, tensor = job
            name = layer.node.name
            return name, _correction(
                layer,
                specs[name],
                narrowed.get(name),
                code_change(changes[name], layer.weight.shape) if name in changes else None,
                evidence.halves[tensor],
                recovered.gains[tensor],
                (evidence.shapes[tensor], evidence.shapes[layer.node.outputs[0].name]),
            )

        layers = recovered.scaled_layers(evidence)
        biased = [(x, tensor) for x, tensor in layers if bias_input(graph, nodes[x.node.name])]
        for name, shift in each_layer(correct, biased, evidence.workers):
            if shift is not None:
                values = shortened(shift / output_gains.get(name, 1), _BITS)
                recovered.add(self, specs[name], Edit(EditKind.SHIFT_OUTPUT, name, values))


def _correction(
    layer: Weighted,
    spec: QuantSpec,
    narrowing: Array | None,
    change: Array | None,
    halves: Sequence[ChannelStats],
    gains: Array,
    sizes: tuple[Shape, Shape],
) -> Array | None:
    """What to add to the output of a plain `layer`, whose input is smoothed by `gains`.

    `sizes` are the shapes of its input and output.
    """
    weight = layer.weight.values
    scales = weight_scales(weight, spec, narrowing)
    error = layer.kernels(rounded_weight(weight, spec, scales, change) - weight)
    summed = np.einsum("goit,t->goi", error, _coverage(layer, sizes).astype(np.float32))
    means = [(half.mean * gains).reshape(layer.groups, -1).astype(np.float32) for half in halves]
    first, second = (np.einsum("goi,gi->go", summed, mean).ravel() for mean in means)

    # In steps of each output's weights, so that large channels do not decide alone.
    step = np.resize(scales.max(spec.axis) if spec.block_size else scales, len(first))
    before = ((first / step) ** 2).sum() + ((second / step) ** 2).sum()
    after = 2 * (((first - second) / step) ** 2).sum()  # each half, less the other's shift
    if not after < before:
        return None
    return np.asarray(-(first + second) / 2 * layer.node.attrs.get("alpha", 1.0), np.float32)


def _output_gains(
    adjustments: Sequence[Adjustment], nodes: Mapping[str, gs.Node]
) -> dict[str, Array]:
    """The gains on each layer's bias. A plan holds corrections without them, since a smoothing
    is dropped when the layers that it serves stay float."""
    gains: dict[str, Array] = {}
    for edit in edits_of(adjustments, EditKind.SCALE_INPUT):
        if edit.slot == 2 and weighted(nodes[edit.node]):
            gains[edit.node] = gains.get(edit.node, 1) * edit.values.astype(np.float32)
    return gains


def _coverage(layer: Weighted, sizes: tuple[Shape, Shape]) -> Array:
    """For each tap, the fraction of output positions at which it reads data and not padding."""
    kernel, attrs = layer.weight.shape[2:] if layer.is_convolution else (), layer.node.attrs
    if layer.node.op != "Conv":
        return np.full(math.prod(kernel), 1 / math.prod(attrs.get("strides", [1])))
    coverage = np.ones(1)
    for axis, size in enumerate(kernel):
        stride, dilation = (
            attrs.get(name, [1] * len(kernel))[axis] for name in ("strides", "dilations")
        )
        inputs, outputs = (shape[2 + axis] for shape in sizes)
        same = max((outputs - 1) * stride + (size - 1) * dilation + 1 - inputs, 0) // 2
        read = np.arange(size)[:, None] * dilation + np.arange(max(outputs, 1)) * stride
        read -= attrs["pads"][axis] if "pads" in attrs else same
        coverage = np.outer(coverage, ((read >= 0) & (read < inputs)).mean(1)).ravel()
    return coverage
