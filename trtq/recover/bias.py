"""Bias correction: rounding a weight by E shifts the layer's output by E times the input's mean.

The shift is measured on each half of the samples. A layer is corrected only if removing one half's
shift leaves less of the other's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from trtq.calibration.collect import Channels
from trtq.graph.constants import along
from trtq.graph.layers import Weighted
from trtq.lower.scales import channel_peaks, rounded, scales_for
from trtq.signature import Array, Shape


def bias_correction(
    layer: Weighted,
    rounding: Array | None,
    halves: Sequence[Channels],
    gains: Array,
    sizes: tuple[Shape, Shape],
) -> Array | None:
    """What to add to the output of a plain `layer`, whose input is smoothed by `gains`.

    `sizes` are the shapes of its input and output.
    """
    weight = layer.weight.values
    axis = layer.scale_axis
    scale = scales_for(channel_peaks(weight, axis))
    scale = scale if axis is None else along(scale, axis, weight.ndim)
    error = layer.kernels(rounded(weight, scale, rounding) - weight)
    summed = np.einsum("goit,t->goi", error, _coverage(layer, sizes).astype(np.float32))
    means = [(half.mean * gains).reshape(layer.groups, -1).astype(np.float32) for half in halves]
    first, second = (np.einsum("goi,gi->go", summed, mean).ravel() for mean in means)
    step = np.resize(scale, len(first))
    before = ((first / step) ** 2).sum() + ((second / step) ** 2).sum()
    if not 2 * (((first - second) / step) ** 2).sum() < before:
        return None
    return np.asarray(-(first + second) / 2 * layer.node.attrs.get("alpha", 1.0), np.float32)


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
