"""Round a layer's weights so that their errors cancel on the inputs that it really sees.

Neighbouring pixels and related channels make that worth several dB. It is fitted to most of the
samples, and kept only if it lowers the error on the others.

The work grows with the square of a layer's width. So an INT8 layer takes part only if its share of
the noise pays for that. In FP8 and INT4 every weight hurts.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trtq.accuracy.recover.gptq import compensated
from trtq.accuracy.recover.layer_inputs import LayerInputs
from trtq.accuracy.recover.technique import MOST_LAYERS, Evidence, Needs, Recovered, Technique
from trtq.graph.constants import size_of
from trtq.graph.layers import Weighted, is_pruned
from trtq.graph.signature import Array
from trtq.plan.edits import code_edit, narrowings
from trtq.plan.plan import Edit
from trtq.plan.scales import weight_scales
from trtq.system.progress import track
from trtq.system.threads import each_layer
from trtq.targets.formats import INT8, Format, QuantSpec

_ROWS = 512, 8192  # the fewest and the most
_ROWS_OF_GROUPS = 128, 2048  # each has few inputs
_ROWS_PER_INPUT = 8  # in INT8, where a weight's noise is the lesser part
_WIDEST_PATCH = 1200  # of an INT8 convolution: gathering wider ones costs more than they gain
_ALL_NOISE_IS_WORTH = 2e12  # multiply-accumulates, which is about twenty seconds
_WORK_OF_A_STEP = 2e6  # in the same unit: Python's time for one input
_WORK_OF_A_WEIGHT = 4e3
_WORTHWHILE = 0.95  # of the noise with the nearest codes
_WEIGHTS_AT_ONCE = 1 << 22  # which bounds the memory


class WeightRounding(Technique):
    name = "rounding"
    summary = "weights re-rounded"

    def needs(self, layers: Sequence[Weighted], specs: Mapping[str, QuantSpec]) -> Needs:
        able = [x for x in layers if x.node.op != "ConvTranspose" and x.scale_axis is not None]
        counts = [(layer, _rows_for(layer, specs[layer.node.name].format)) for layer in able]
        return Needs(rows=[(layer, count) for layer, count in counts if count])

    def fit(self, evidence: Evidence, recovered: Recovered) -> None:
        """Each layer for the scaling that it has by default."""
        layers, specs = recovered.scaled_layers(evidence), evidence.formats.weights
        noise = sum(sorted(recovered.noises(evidence))[:-MOST_LAYERS])  # about what sparing leaves
        nodes, narrowed = evidence.graph.by_name(), narrowings(recovered.adjustments)
        folds = recovered.folds

        def pays(layer: Weighted) -> bool:
            name, own = layer.node.name, recovered.weight_noise[layer.node.name]
            if name in recovered.inputs:
                own = recovered.token_noise[name, recovered.inputs[name]].weight
            return own * _ALL_NOISE_IS_WORTH >= noise * _work(layer, evidence.rows.count(layer))

        able = [x for x, _ in self.needs([layer for layer, _ in layers], specs).rows]
        names = {x.node.name for x in able if specs[x.node.name].format is not INT8 or pays(x)}
        alike: dict[_Reading, list[Weighted]] = {}
        for layer, tensor in layers:
            if (name := layer.node.name) in names:
                has_bias = evidence.has_bias(Weighted(nodes[name], layer.slot))
                per_token = recovered.inputs.get(name)
                key = _Reading(tensor, has_bias, evidence.rows.reading(name), per_token)
                alike.setdefault(key, []).append(layer)

        def rounded(key: _Reading) -> list[tuple[Edit, float]]:
            readers, gains, balance = alike[key], recovered.gains[key.tensor], None
            mean = evidence.activations[key.tensor].mean
            if key.per_token is not None:
                balance = recovered.balances[readers[0].node.name, key.per_token]
                gains = gains * balance.gains
            elif not key.has_bias:  # with one, bias correction removes the mean's error
                mean = np.zeros_like(mean)
            rotate = balance.rotate if balance and balance.is_rotated else None
            inputs = evidence.layer_inputs(readers[0], key.tensor, mean, gains, rotate)
            fits = []
            for layer in readers if inputs else ():
                name, weight = layer.node.name, layer.weight.values
                if is_pruned(weight):
                    continue
                if name in folds:
                    weight = folds[name].folded(weight, layer.axis or 0)
                if balance is not None:
                    weight = balance.of_the_weight(weight, int(not layer.axis))
                assert inputs is not None
                fits.append(_fit_layer(layer, weight, specs[name], narrowed.get(name), inputs))
            return [fit for fit in fits if fit]

        for fits in track(
            each_layer(rounded, alike, evidence.workers), "Rounding weights", len(alike)
        ):
            for edit, noise_left in fits:
                recovered.add_as_scaled(self, specs[edit.node], edit, noise_left)


class _Reading(NamedTuple):
    """Layers that are alike in this share a covariance."""

    tensor: str
    has_bias: bool
    rows: Hashable
    per_token: QuantSpec | None


def _rows_for(layer: Weighted, format: Format) -> int:
    (fewest, most), width = _ROWS_OF_GROUPS if layer.groups > 1 else _ROWS, layer.inputs_per_output
    if format is not INT8:
        return most
    if math.prod(layer.weight.shape[2:]) > 1 and width > _WIDEST_PATCH:
        return 0
    return min(max(_ROWS_PER_INPUT * width, fewest), most)


def _work(layer: Weighted, rows: int) -> float:
    """Of the covariance, its factors and the rounding itself."""
    width, weights = layer.inputs_per_output, size_of(layer.weight)
    products = layer.groups * width**2 * (rows / 2 + width) + weights * (width + rows / 4)
    return products + width * _WORK_OF_A_STEP + weights * _WORK_OF_A_WEIGHT


def _fit_layer(
    layer: Weighted, weight: Array, spec: QuantSpec, narrowing: Array | None, inputs: LayerInputs
) -> tuple[Edit, float] | None:
    """The edit that moves its codes from the nearest ones, and the fraction of the rounding noise
    that is then left."""
    format = spec.format

    def as_columns(values: Array) -> Array:
        """[group, input and tap, output]"""
        kernels = layer.kernels(np.broadcast_to(values, weight.shape))
        return kernels.reshape(*kernels.shape[:2], -1).swapaxes(1, 2)

    all_values = as_columns(weight)
    all_steps = as_columns(spec.broadcast(weight_scales(weight, spec, narrowing), weight.ndim))
    change, before, after = np.empty(all_values.shape, np.int8), 0.0, 0.0
    count = max(_WEIGHTS_AT_ONCE // layer.inputs_per_output, 1)
    for start in range(0, all_values.shape[2], count):
        outputs = np.s_[:, :, start : start + count]
        values, steps = (np.ascontiguousarray(each[outputs]) for each in (all_values, all_steps))
        nearest, codes = format.nearest_codes(values / steps), np.empty_like(values)
        for part, feedback in inputs.segments:
            codes[:, part] = compensated(values[:, part], steps[:, part], feedback, format)
        change[outputs] = np.clip(format.places(codes) - format.places(nearest), -127, 127)
        before += inputs.noise(nearest * steps - values)
        after += inputs.noise(codes * steps - values)
    if not after < _WORTHWHILE * before:
        return None
    in_place = change[0] if layer.axis else change.swapaxes(1, 2)
    edit = code_edit(layer.node.name, np.ascontiguousarray(in_place).reshape(weight.shape))
    return edit, after / before
