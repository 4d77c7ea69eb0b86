"""Predicting the noise that quantization adds to the outputs, as a fraction of their signal.

With g the gradient of the outputs along a random direction (see `evaluate.gradient`), independent
errors e in a tensor add

    noise = sum over its elements of  g² E[e²].

The probe keeps sum(g²) by channel and by magnitude. Since E[e²] depends only on the magnitude and
the scale, the noise of any range and any gains is a sum over that table.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from trtq.accuracy.calibration.collect import ChannelStats
from trtq.accuracy.calibration.histogram import Histogram
from trtq.accuracy.calibration.thresholds import CLIP_PENALTY, squared_errors
from trtq.accuracy.recover.probe import Probe
from trtq.accuracy.recover.tables import BINS, CENTRES, SIGNED_CENTRES
from trtq.graph.layers import Weighted
from trtq.graph.signature import Array
from trtq.plan.precision import FP16_TINY
from trtq.plan.scales import scales_for_peaks
from trtq.targets.formats import Format, QuantSpec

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
_OUTPUTS_COMPARED = 64


@functools.cache
def _errors(format: Format) -> Array:
    """[threshold, magnitude]: E[e²]."""
    return squared_errors(_MAGNITUDES, THRESHOLDS, format, CLIP_PENALTY)


@functools.cache
def _rounding_and_clipping_errors(format: Format) -> tuple[Array, Array]:
    rounding = squared_errors(_MAGNITUDES, THRESHOLDS, format, 0.0)
    return rounding, _errors(format) - rounding


class _Table(NamedTuple):
    """One half's, as [channel, bin]."""

    logs: Array  # of the magnitudes, in steps of the grid
    weights: Array  # sum(g²) in an average run

    def on_the_grid(self, gains: Array, unit: float) -> Array:
        shift = _PER_OCTAVE * np.log2(gains / unit) - _LOWEST + 0.5
        bins = np.clip(self.logs + shift[:, None], 0, len(_MAGNITUDES) - 1).astype(np.intp)
        weights = self.weights * ((unit / gains) ** 2)[:, None]
        return np.bincount(bins.ravel(), weights.ravel(), len(_MAGNITUDES))


def _log(magnitudes: Array) -> Array:
    """In steps of the grid."""
    return np.asarray(_PER_OCTAVE * np.log2(magnitudes + 1e-60))


def _folded(table: Array) -> Array:
    """From a signed table to one by magnitude."""
    result = table[:, BINS - 1 :].copy()
    result[:, 1:] += table[:, BINS - 2 :: -1]
    return result


class ActivationNoise:
    """One tensor's tables. A `half` is 0 or 1. `runs` were calibrated on, and some were probed.
    With no `format` the tensor stays float.

    `peak`, `largest` and the noise are of the tensor less its `offsets`, and the moments of the
    tensor itself.
    """

    def __init__(
        self,
        name: str,
        halves: Sequence[ChannelStats],
        probe: Probe,
        runs: int,
        format: Format | None,
    ) -> None:
        self._halves, self._whole = halves, halves[0] + halves[1]
        self._probed, self._probed_share = max(probe.runs, 1), probe.runs / runs
        self._tabulated_share = probe.tabulated.get(name, probe.runs) / runs
        empty = np.zeros((len(self._whole.total), len(SIGNED_CENTRES)), np.float32)
        self._signed_counts = np.add(*(probe.counts.get((name, half), empty) for half in (0, 1)))
        self._signed_squares = [probe.weights.get((name, half), empty) for half in (0, 1)]
        self.format = format
        self._tabulate(np.zeros(len(empty)))
        self._unshifted = self._tables

        # variance = E[x²] - E[x]², by channel
        self.mean = self._whole.mean
        in_peaks = self.counts @ CENTRES**2 / np.maximum(self.counts.sum(1), 1)
        self.power = in_peaks * self.peak**2
        self.variance = np.maximum(self.power - self.mean**2, _LEAST_VARIANCE * self.power)
        # drift = E[(the mean in one run - the mean in all)²]: what all positions of a run share
        self.drift = probe.drift.get(name, empty[:, 0]) / self._probed

    def weighted_moments(self) -> tuple[Array, Array]:
        """For each channel, sum(g²), and its variance where that lies."""
        squares = np.add(*self._signed_squares).astype(np.float64)
        distances = self._whole.largest[:, None] * SIGNED_CENTRES - self.mean[:, None]
        totals = squares.sum(1)
        variances = (squares * distances**2).sum(1) / np.maximum(totals, 1e-60)
        return totals, np.where(totals > 0, variances, self.variance)

    def shifted(self, offsets: Array, format: Format) -> ActivationNoise:
        """With one of `offsets` taken from each channel before it is quantized."""
        result = copy.copy(self)
        result.format = format
        if offsets.any():
            result._tabulate(offsets)
        return result

    def _tabulate(self, offsets: Array) -> None:
        self.offsets = offsets
        self.largest = [half.farthest_from(offsets) for half in self._halves]
        self.peak = np.maximum(*self.largest)
        by_magnitude = self._rebinning() if offsets.any() else _folded
        self.counts = by_magnitude(self._signed_counts)
        squares = [by_magnitude(each) for each in self._signed_squares]  # sum(g²)

        # Bin 0 holds zeros, which are exact. Its place goes to one for the channel's largest value.
        unprobed = self._weight_of_an_unprobed_peak(squares[0] + squares[1])
        logs = _log(self.peak)[:, None] + _log(CENTRES[1:])
        self._tables = [
            _Table(
                np.column_stack([logs, _log(largest)]),
                np.column_stack([each[:, 1:], unprobed]) / self._probed,
            )
            for largest, each in zip(self.largest, squares, strict=True)
        ]

    def _rebinning(self) -> Callable[[Array], Array]:
        """From a signed table to one by distance from the offsets. A bin moves with its centre."""
        whole, channels = self._whole, np.arange(len(self.peak))[:, None]
        values = whole.largest[:, None] * SIGNED_CENTRES
        values = np.minimum(np.maximum(values, whole.lowest[:, None]), whole.highest[:, None])
        distances = np.abs(values - self.offsets[:, None]) / np.maximum(self.peak, 1e-60)[:, None]
        bins = np.clip(np.ceil((BINS - 1) * np.sqrt(distances)), 1, BINS - 1).astype(np.intp)
        places, size = (channels * BINS + bins).ravel(), len(channels) * BINS
        return lambda table: np.bincount(places, table.ravel(), size).reshape(-1, BINS)

    def _weight_of_an_unprobed_peak(self, squares: Array) -> Array:
        """The runs that were not probed still tell each channel's largest value, but not its g².

        That is taken to be the mean g² in the channel's tail, with one value of the channel's mean
        g² added, in case the tail is empty. With t the share of all values that were tabulated,
        the peak is missing with probability 1 - t. With p the share of runs probed, it occurs p
        times in as many runs as the tables hold:

            weight = g² p (1 - t)
        """
        typical = squares.sum(1) / np.maximum(self.counts.sum(1), 1)
        in_tail = (squares[:, _TAIL].sum(1) + typical) / (self.counts[:, _TAIL].sum(1) + 1)
        return np.asarray(in_tail * self._probed_share * (1 - self._tabulated_share))

    def curve(self, half: int, gains: Array, unit: float, bound: float) -> Array:
        """This half's noise at each of `THRESHOLDS * unit`, with the channels times `gains`.

        A gain k moves a magnitude m to k m, and the weights that undo it divide the error by k:

            noise(t) = sum over channels and bins of  sum(g²) (unit / k)² E[e²](k m / unit, t)

        A Clip cuts at `bound` whatever the threshold, so above that only the step grows.
        """
        if unit <= 0 or self.format is None:
            return np.zeros(len(THRESHOLDS))
        totals = self._tables[half].on_the_grid(gains, unit)
        if self._tables is self._unshifted:
            noise = np.einsum("tm,m", _errors(self.format), totals)
        else:  # a shift is a whole number of steps: it changes what is clipped, and no rounding
            rounding, clipping = _rounding_and_clipping_errors(self.format)
            noise = np.einsum("tm,m", rounding, self._unshifted[half].on_the_grid(gains, unit))
            noise += np.einsum("tm,m", clipping, totals)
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

    def of_some_outputs(self) -> WeightNoise:
        """An estimate for comparing gains: the outputs that matter most, and a few of the others
        that stand for the rest."""
        outputs = self.magnitudes.shape[1]
        stride = outputs // _OUTPUTS_COMPARED
        if stride < 3:
            return self
        sizes = self.squares * np.square(self.magnitudes.max(2))
        order = np.argsort(-sizes.sum(0), kind="stable")
        first, others = order[:_OUTPUTS_COMPARED], order[_OUTPUTS_COMPARED:]
        chosen = np.concatenate([first, others[stride // 2 :: stride]])
        times = np.where(np.arange(len(chosen)) < len(first), 1, stride)
        return replace(
            self,
            magnitudes=self.magnitudes[:, chosen],
            squares=self.squares[:, chosen] * times,
            coherent=self.coherent[:, chosen] * times,
        )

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
        peaks = spec.peaks(rows) if spec.block_size else rows.max(1)
        errors = format.rms_error(rows, spec.broadcast(scales_for_peaks(peaks, format), 2))
        squared = np.square(errors, out=errors).reshape(groups, outputs, inputs)

        def summed_over_inputs(power: Array) -> Array:
            scaled = (gains**2 * power.reshape(groups, inputs)).astype(np.float32)
            return np.asarray(squared @ scaled[:, :, None])[:, :, 0]

        if power is not None:
            return float((self.squares * summed_over_inputs(power)).sum())
        averaging = self.squares * summed_over_inputs(self.source.variance)
        shared = self.source.drift + (0 if self.has_bias else self.source.mean**2)
        adding_up = self.coherent * summed_over_inputs(shared)
        return float(self.taps * (averaging + adding_up).sum())
