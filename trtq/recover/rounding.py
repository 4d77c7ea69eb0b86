"""Round a small layer's weights so that their errors cancel on the inputs that it really sees.

Weights are rounded one input at a time, and each error is made up for, as far as the inputs'
covariance allows, by the weights not yet rounded (Frantar et al., "GPTQ", 2022). Neighbouring
pixels and related channels make that worth several dB. It is fitted to one half of the samples, and
kept only if it lowers the error on the other.

The changes must be stored, so only small layers take part. They are the early and the depthwise
ones, where rounding hurts most.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from trtq.calibration.thresholds import LEVELS
from trtq.graph.constants import size_of
from trtq.graph.layers import Weighted
from trtq.lower.scales import channel_peaks, scales_for
from trtq.signature import Array

_MOST_INPUTS = 700  # to one output
_MOST_WEIGHTS = 1_500_000
_MOST_COVARIANCES = 6_000_000
_MOST_LAYERS = 128
_MOST_PATCHES = 256  # from each run
_DAMPING = 0.05
_WORTHWHILE = 0.8


def _inputs_per_output(layer: Weighted) -> int:
    return size_of(layer.weight) // layer.output_channels


def small_layers(layers: Iterable[Weighted]) -> list[Weighted]:
    """The smallest of the plain `layers`, within a budget that keeps a cache entry small."""
    chosen: list[Weighted] = []
    weights = covariances = 0
    for layer in sorted(layers, key=lambda each: size_of(each.weight)):
        width = _inputs_per_output(layer)
        if layer.node.op == "ConvTranspose" or layer.scale_axis is None or width > _MOST_INPUTS:
            continue
        weights, covariances = (
            weights + size_of(layer.weight),
            covariances + layer.groups * width**2,
        )
        if weights > _MOST_WEIGHTS or covariances > _MOST_COVARIANCES:
            break
        chosen.append(layer)
    return chosen[:_MOST_LAYERS]


def covariance(layer: Weighted, x: Array, mean: Array, seed: int) -> Array:
    """[group, input, input] of some of the patches that the layer multiplies by its weight."""
    generator, width = np.random.default_rng(seed), _inputs_per_output(layer)
    count = min(_MOST_PATCHES, max(4 * width, _MOST_PATCHES // (4 if layer.groups > 1 else 1)))
    if layer.is_convolution:
        patches = _patches(layer, x, count, generator)
    else:
        rows = x.reshape(-1, x.shape[-1])
        patches = rows[generator.permutation(len(rows))[:count]].T[:, None]
    patches -= mean.astype(np.float32)[:, None, None]
    grouped = patches.reshape(layer.groups, width, patches.shape[2])
    return np.asarray(grouped @ grouped.swapaxes(1, 2) / max(patches.shape[2], 1))


def _patches(layer: Weighted, x: Array, count: int, generator: np.random.Generator) -> Array:
    """[channel, tap, patch], around random positions."""
    kernel, attrs = tuple(layer.weight.shape[2:]), layer.node.attrs
    taps = np.indices(kernel).reshape(len(kernel), -1, 1)
    count = min(-(-count // max(len(x), 1)), math.prod(x.shape[2:]))
    index, inside = np.zeros((1, 1), np.intp), np.ones((1, 1), bool)
    for axis, size in enumerate(x.shape[2:]):
        dilation = attrs.get("dilations", [1] * len(kernel))[axis]
        span, is_same = (kernel[axis] - 1) * dilation, "SAME" in attrs.get("auto_pad", "")
        padding = attrs["pads"][axis] if "pads" in attrs else span // 2 * is_same
        first = generator.integers(max(size + 2 * padding - span, 1), size=count) - padding
        read = first + taps[axis] * dilation
        index, inside = (
            index * size + np.clip(read, 0, size - 1),
            inside & (read >= 0) & (read < size),
        )
    images = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    patches = images.take(index, axis=2)
    patches *= inside.astype(np.float32)
    return (
        patches[0] if len(x) == 1 else np.moveaxis(patches, 0, 2).reshape(*patches.shape[1:3], -1)
    )


def fit_rounding(layer: Weighted, halves: list[Array], gains: Array) -> tuple[Array, float] | None:
    """What to add to the nearest codes of a layer whose input is smoothed by `gains`, and the
    fraction of the rounding noise that is left on unseen samples."""
    weight = layer.weight.values
    steps = scales_for(channel_peaks(weight, layer.axis)).reshape(layer.groups, -1, 1)
    kernels = layer.kernels(weight)
    exact = (kernels.reshape(*kernels.shape[:2], -1) / steps).astype(np.float64)
    stretch = np.repeat(gains.reshape(layer.groups, -1), kernels.shape[3], axis=1)
    first, second = (half * stretch[:, :, None] * stretch[:, None] for half in halves)
    nearest = np.rint(exact)

    def noise(codes: Array) -> float:
        error = (codes - exact) * steps
        return float((error @ second * error).sum())

    before = noise(nearest)
    if not (before > 0 and (left := noise(_compensated(exact, first)) / before) < _WORTHWHILE):
        return None
    change = (_compensated(exact, first + second) - nearest).astype(np.int8)
    return (change[0].T if layer.axis else change).reshape(weight.shape), left


def _compensated(exact: Array, covariances: Array) -> Array:
    """Codes for `exact`, as [group, output, input]. The liveliest inputs are rounded first."""
    width = exact.shape[2]
    variances = np.einsum("gii->gi", covariances)
    order = np.argsort(-variances.sum(0), kind="stable")
    ridge = _DAMPING * (variances + 0.1 * variances.mean(1, keepdims=True)) + 1e-30
    damped = (covariances + ridge[:, None] * np.eye(width))[:, order[::-1]][:, :, order[::-1]]
    factor = np.linalg.cholesky(damped)[:, ::-1, ::-1]  # damped = factor @ factor.T, in `order`
    feedback = np.ascontiguousarray((factor / np.einsum("gii->gi", factor)[:, None]).swapaxes(1, 2))
    values = np.ascontiguousarray(exact[:, :, order].swapaxes(1, 2))
    errors, codes = np.zeros_like(values), np.empty_like(exact)
    for step in range(width):
        wanted = values[:, step] + np.einsum(
            "gk,gko->go", feedback[:, step, :step], errors[:, :step]
        )
        wanted = np.clip(wanted, values[:, step] - 4, values[:, step] + 4)
        codes[:, :, order[step]] = chosen = np.clip(np.rint(wanted), -LEVELS, LEVELS)
        errors[:, step] = values[:, step] - chosen
    return codes
