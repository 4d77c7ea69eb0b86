"""Round a small layer's weights so that their errors cancel on the inputs that it really sees.

Weights are rounded one input at a time, and each error is made up for, as far as the inputs'
covariance allows, by the weights not yet rounded (Frantar et al., "GPTQ", 2022). Neighbouring
pixels and related channels make that worth several dB. It is fitted to one half of the samples, and
kept only if it lowers the error on the other.

Only small layers take part: a covariance grows with the square of a layer's width, and the changes
go into a cache entry that people commit. They are the early and the depthwise ones, where rounding
hurts most.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trtq.formats import Format, IntegerFormat, QuantSpec
from trtq.graph.constants import size_of
from trtq.graph.layers import Weighted
from trtq.plan.layer_formats import weight_spec
from trtq.plan.plan import Adjustment, Edit, EditKind
from trtq.plan.scales import weight_scales
from trtq.recover.technique import Evidence, Needs, Recovered, Technique
from trtq.signature import Array

_MOST_INPUTS = 700  # to one output
_MOST_WEIGHTS = 1_500_000
_MOST_COVARIANCES = 6_000_000
_MOST_LAYERS = 128
_DAMPING = 0.05  # of each input's variance, added to it
_LEAST_DAMPED = 0.1  # of the mean variance: an input that never varied is damped too
_MOST_CHANGE = 4  # codes
_WORTHWHILE = 0.8  # of the noise with the nearest codes


class WeightRounding(Technique):
    name = "rounding"
    summary = "weights re-rounded"

    def needs(self, layers: Sequence[Weighted], format: Format) -> Needs:
        """The smallest layers, within the budgets."""
        if not isinstance(format, IntegerFormat):  # the changes are whole steps
            return Needs()
        chosen: list[Weighted] = []
        weights = covariances = 0
        for layer in sorted(layers, key=lambda each: size_of(each.weight)):
            width = layer.inputs_per_output
            if layer.node.op == "ConvTranspose" or layer.scale_axis is None or width > _MOST_INPUTS:
                continue
            weights += size_of(layer.weight)
            covariances += layer.groups * width**2
            if weights > _MOST_WEIGHTS or covariances > _MOST_COVARIANCES:
                break
            chosen.append(layer)
        return Needs(covariances=chosen[:_MOST_LAYERS])

    def fit(self, evidence: Evidence, recovered: Recovered) -> None:
        covariances = evidence.probe.covariances
        for layer, tensor in recovered.scaled_layers(evidence):
            name = layer.node.name
            if (name, 0) not in covariances or (name, 1) not in covariances:
                continue
            halves = [covariances[name, half] for half in (0, 1)]
            spec = weight_spec(layer, evidence.format)
            fitted = _fit_layer(layer, spec, halves, recovered.gains[tensor])
            if fitted is not None:
                change, noise_left = fitted
                edit = Edit(EditKind.CHANGE_CODES, name, change)
                recovered.adjustments.append(Adjustment(self.name, (edit,), layer=name))
                recovered.weight_noise[name] *= noise_left


def _fit_layer(
    layer: Weighted, spec: QuantSpec, halves: Sequence[Array], gains: Array
) -> tuple[Array, float] | None:
    """What to add to the nearest codes of a layer whose input is smoothed by `gains`, and the
    fraction of the rounding noise that is left on unseen samples."""
    weight = layer.weight.values
    if 2 * np.count_nonzero(weight) <= weight.size:  # pruned: sparse kernels need its zeros
        return None

    def as_rows(values: Array) -> Array:
        """[group, output, input and tap]"""
        kernels = layer.kernels(np.broadcast_to(values, weight.shape))
        return kernels.reshape(*kernels.shape[:2], -1)

    steps = as_rows(spec.broadcast(weight_scales(weight, spec), weight.ndim))
    exact = (as_rows(weight) / steps).astype(np.float64)
    nearest = spec.format.nearest_codes(exact)
    stretch = np.repeat(gains.reshape(layer.groups, -1), layer.kernels(weight).shape[3], axis=1)
    first, second = (half * stretch[:, :, None] * stretch[:, None] for half in halves)

    def noise_on_the_second_half(codes: Array) -> float:
        error = (codes - exact) * steps
        return float((error @ second * error).sum())

    before = noise_on_the_second_half(nearest)
    if not before > 0:
        return None
    noise_left = noise_on_the_second_half(_compensated(exact, first, spec.format)) / before
    if not noise_left < _WORTHWHILE:
        return None
    change = (_compensated(exact, first + second, spec.format) - nearest).astype(np.int8)
    return (change[0].T if layer.axis else change).reshape(weight.shape), noise_left


def _compensated(exact: Array, covariances: Array, format: Format) -> Array:
    """Codes for `exact`, as [group, output, input]. The liveliest inputs are rounded first."""
    width = exact.shape[2]
    variances = np.einsum("gii->gi", covariances)
    order = np.argsort(-variances.sum(0), kind="stable")
    ridge = _DAMPING * (variances + _LEAST_DAMPED * variances.mean(1, keepdims=True)) + 1e-30
    damped = (covariances + ridge[:, None] * np.eye(width))[:, order[::-1]][:, :, order[::-1]]
    factor = np.linalg.cholesky(damped)[:, ::-1, ::-1]  # damped = factor @ factor.T, in `order`
    feedback = np.ascontiguousarray((factor / np.einsum("gii->gi", factor)[:, None]).swapaxes(1, 2))
    values = np.ascontiguousarray(exact[:, :, order].swapaxes(1, 2))
    errors, codes = np.zeros_like(values), np.empty_like(exact)
    for step in range(width):
        owed = np.einsum("gk,gko->go", feedback[:, step, :step], errors[:, :step])
        wanted = values[:, step] + np.clip(owed, -_MOST_CHANGE, _MOST_CHANGE)
        chosen = np.clip(np.rint(wanted), -format.largest, format.largest)
        codes[:, :, order[step]] = chosen
        errors[:, step] = values[:, step] - chosen
    return codes
