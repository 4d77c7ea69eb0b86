"""Predicting the noise that quantization adds to the outputs, as a fraction of their signal.

With g the gradient of the outputs along a random direction (see `evaluate.gradient`), independent
errors e in a tensor add

    noise = sum over its elements of  g² E[e²].

The probe keeps sum(g²) by channel and by magnitude. Since E[e²] depends only on the magnitude and
the scale, the noise of any range and any gains is a sum over that table.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trtq.calibration.collect import ChannelStats
from trtq.calibration.histogram import Histogram
from trtq.calibration.thresholds import CLIP_PENALTY, squared_errors
from trtq.formats import Format, QuantSpec
from trtq.graph.layers import Weighted
from trtq.plan.precision import FP16_TINY
from trtq.plan.scales import weight_scales
from trtq.recover.probe import BINS, CENTRES, Probe
from trtq.signature import Array

_PER_OCTAVE = 16
# Thresholds to try, as fractions of the largest value seen. Unseen values may lie above it.
THRESHOLDS = 2.0 ** (np.arange(8, -10 * _PER_OCTAVE, -1) / _PER_OCTAVE)
# The grid that magnitudes are gathered on, in the same unit.
_LOWEST, _HIGHEST = -22 * _PER_OCTAVE, 8 * _PER_OCTAVE
_MAGNITUDES = 2.0 ** (np.arange(_LOWEST, _HIGHEST + 1) / _PER_OCTAVE)

# E[x²] comes from bin centres, which are up to 4% apart in magnitude. A smaller variance than this
# share of it cannot be told from that error.
_LEAST_VARIANCE = 0.05
_TAIL = slice(BINS * 2 // 3, None)  # the bins from about (2/3)² = 44% of a channel's peak
_POINTS_PER_BIN = 8


@functools.cache
def _errors(format: Format) -> Array:
    """[threshold, magnitude]: E[e²]."""
    return squared_errors(_MAGNITUDES, THRESHOLDS, format, CLIP_PENALTY)


class ActivationNoise:
    """One tensor's tables. A `half` is 0 or 1. `runs` were calibrated on, and some were probed.
    With no `format` the tensor stays float."""

    def __init__(
        self,
        name: str,
        halves: Sequence[ChannelStats],
        probe: Probe,
        runs: int,
        format: Format | None,
    ) -> None:
        whole, probed = halves[0] + halves[1], max(probe.runs, 1)
        empty = np.zeros((len(whole.largest), BINS))
        self.format = format
        self.largest = [half.largest.astype(np.float64) for half in halves]
        self.peak = whole.largest.astype(np.float64)
        self.counts = np.add(*(probe.counts.get((name, half), empty) for half in (0, 1)))
        squares = [probe.weights.get((name, half), empty) for half in (0, 1)]  # sum(g²)
        magnitudes = self.peak[:, None] * CENTRES

        # variance = E[x²] - E[x]², by channel
        self.mean = whole.mean
        self.power = (self.counts * magnitudes**2).sum(1) / np.maximum(self.counts.sum(1), 1)
        self.variance = np.maximum(self.power - self.mean**2, _LEAST_VARIANCE * self.power)
        # drift = E[(the mean in one run - the mean in all)²]: what all positions of a run share
        self.drift = probe.drift.get(name, empty[:, 0]) / probed

        # Bin 0 holds zeros, which are exact. Its place goes to one for the channel's largest value.
        unprobed = self._weight_of_an_unprobed_peak(squares[0] + squares[1], probe.runs / runs)
        self._weights = [np.column_stack([each[:, 1:], unprobed]) / probed for each in squares]
        self._logs = [
            _PER_OCTAVE * np.log2(np.column_stack([magnitudes[:, 1:], largest]) + 1e-60)
            for largest in self.largest
        ]

    def _weight_of_an_unprobed_peak(self, squares: Array, probed_share: float) -> Array:
        """The runs that were not probed still tell each channel's largest value, but not its g².

        That is taken to be the mean g² in the channel's tail, with one value of the channel's mean
        g² added, in case the tail is empty. With p the share of runs probed, the peak is unprobed
        with probability 1 - p, and it occurs p times in as many runs as the tables hold:

            weight = g² p (1 - p)
        """
        typical = squares.sum(1) / np.maximum(self.counts.sum(1), 1)
        in_tail = (squares[:, _TAIL].sum(1) + typical) / (self.counts[:, _TAIL].sum(1) + 1)
        return np.asarray(in_tail * probed_share * (1 - probed_share))

    def curve(self, half: int, gains: Array, unit: float, bound: float) -> Array:
        """This half's noise at each of `THRESHOLDS * unit`, with the channels times `gains`.

        A gain k moves a magnitude m to k m, and the weights that undo it divide the error by k:

            noise(t) = sum over channels and bins of  sum(g²) (unit / k)² E[e²](k m / unit, t)

        A Clip cuts at `bound` whatever the threshold, so above that only the step grows.
        """
        if unit <= 0 or self.format is None:
            return np.zeros(len(THRESHOLDS))
        shift = _PER_OCTAVE * np.log2(gains / unit) - _LOWEST + 0.5
        bins = np.clip(self._logs[half] + shift[:, None], 0, len(_MAGNITUDES) - 1).astype(np.intp)
        weights = self._weights[half] * ((unit / gains) ** 2)[:, None]
        totals = np.bincount(bins.ravel(), weights.ravel(), len(_MAGNITUDES))
        noise = np.einsum("tm,m", _errors(self.format), totals)
        above = int((THRESHOLDS * unit > 1.001 * bound).sum())
        if 0 < above < len(noise):
            noise[:above] = noise[above] * (THRESHOLDS[:above] / THRESHOLDS[above]) ** 2
        return np.asarray(noise)

    def histogram(self, gains: Array) -> Histogram:
        """Of the tensor times `gains`, taking each of the probe's bins as evenly filled."""
        within = np.arange(_POINTS_PER_BIN) / _POINTS_PER_BIN
        places = np.maximum(np.arange(BINS)[:, None] - within, 0) / (BINS - 1)
        values = (self.peak * gains)[:, None] * places.ravel() ** 2
        counts = np.repeat(self.counts, _POINTS_PER_BIN, axis=1)
        return Histogram.of(values, counts.ravel().astype(np.int64))


@dataclass(frozen=True)
class WeightNoise:
    """The noise of rounding one layer's weight.

    An error e in the weight from input i to output o adds e x_i to that output at every position:

        noise = taps * sum over o, i of  E[e²] (sum(g_o²) variance_i + sum(g_o)² drift_i)

    The first term differs between positions and averages out. The second is what a whole sample
    shares, so it adds up. So does the input's mean, unless bias correction removes that error.
    """

    magnitudes: Array  # [group, output, input]: the largest tap
    taps: float  # that meet in one output position
    squares: Array  # [group, output]: sum(g²)
    coherent: Array  # likewise: sum(g)²
    source: ActivationNoise
    spec: QuantSpec
    has_bias: bool

    @staticmethod
    def of(
        layer: Weighted, spec: QuantSpec, source: ActivationNoise, probe: Probe, *, has_bias: bool
    ) -> WeightNoise:
        kernels = layer.kernels(layer.weight.values)
        taps = kernels.shape[3]
        magnitudes = np.abs(kernels[..., 0])
        for tap in range(1, taps):
            np.maximum(magnitudes, np.abs(kernels[..., tap]), out=magnitudes)
        if layer.node.op == "ConvTranspose":
            taps /= np.prod(layer.node.attrs.get("strides", 1))

        def per_run(table: dict[str, Array]) -> Array:
            total = table.get(layer.node.name, np.zeros(layer.output_channels))
            mean = total.reshape(layer.groups, -1) / max(probe.runs, 1)
            return np.asarray(mean * layer.node.attrs.get("alpha", 1.0) ** 2)

        squares, coherent = per_run(probe.squares), per_run(probe.coherent)
        return WeightNoise(magnitudes, taps, squares, coherent, source, spec, has_bias)

    def input_peaks(self) -> Array:
        """For each input channel, its largest weight as a fraction of that output's largest."""
        least_range = self.spec.format.largest * FP16_TINY
        rows = np.maximum(self.magnitudes.max(2, keepdims=True), least_range)
        return np.asarray((self.magnitudes / rows).max(1).ravel())

    def input_powers(self) -> Array:
        """For each input channel, the mean square of its weights."""
        return np.asarray(np.square(self.magnitudes, dtype=np.float64).mean(1).ravel())

    def total(self, gains: Array, power: Array | None = None) -> float:
        """With the inputs times `gains`, and so the weights divided by them. `power` stands in for
        all that is known of the inputs."""
        groups, outputs, inputs = self.magnitudes.shape
        gains, format = gains.reshape(groups, inputs), self.spec.format
        rows = (self.magnitudes * (1 / gains[:, None]).astype(np.float32)).reshape(-1, inputs)
        spec = QuantSpec(format, 1 if self.spec.block_size else 0, self.spec.block_size)
        errors = format.rms_error(rows, spec.broadcast(weight_scales(rows, spec), 2))
        squared = np.square(errors, out=errors).reshape(groups, outputs, inputs)

        def summed_over_inputs(power: Array) -> Array:
            scaled = (gains**2 * power.reshape(groups, inputs)).astype(np.float32)
            return np.asarray(np.einsum("goi,gi->go", squared, scaled))

        if power is not None:
            return float((self.squares * summed_over_inputs(power)).sum())
        averaging = self.squares * summed_over_inputs(self.source.variance)
        shared = self.source.drift + (0 if self.has_bias else self.source.mean**2)
        adding_up = self.coherent * summed_over_inputs(shared)
        return float(self.taps * (averaging + adding_up).sum())
