"""From ranges to scales. Everything that needs a weight's scales asks `weight_scales`."""

from __future__ import annotations

import numpy as np

from trtq.graph.signature import Array
from trtq.plan.precision import FP16_MAX, FP16_TINY
from trtq.targets.formats import INT8, Format, QuantSpec

_FP32_FLOOR = 2.0**-100  # far above the denormals, which a GPU may take for 0
_WIDEST_SPREAD = 2.0**-24  # of a weight's scales: FP32 cannot add a smaller channel to a larger
_LIVE = 1e-2  # of the largest channel: smaller ones are as good as dead
NARROWING_STEPS = 32


def weight_scales(weight: Array, spec: QuantSpec, narrowing: Array | None = None) -> Array:
    """FP32 scales that reach the weight's largest values, less their `narrowing`.

    Unless that would cost precision they are also exact in FP16, so that a plan means the same in
    either float type.
    """
    return scales_for_peaks(spec.peaks(weight), spec.format, narrowing)


def scales_for_peaks(peaks: Array, format: Format, narrowing: Array | int | None = None) -> Array:
    scales = np.asarray(peaks, np.float64) / format.largest
    is_wide = needs_fp32(scales, format)
    if narrowing is not None:
        scales = scales * (1 - narrowing / NARROWING_STEPS)
    if is_wide:
        return _floored_for_fp32(scales)
    return np.asarray(np.maximum(scales, FP16_TINY).astype(np.float16), np.float32)


def activation_scale(amax: float, format: Format) -> Array:
    return _floored_for_fp32(np.asarray(amax, np.float64) / format.largest)


def needs_fp32(scales: Array, format: Format = INT8) -> bool:
    """Whether FP16 cannot hold a weight's scales, even with the smallest raised to its floor."""
    scales = np.atleast_1d(scales)
    live = scales[scales > _LIVE * scales.max()]
    lowest = FP16_TINY / format.slack
    return bool(live.size) and not (live.min() > lowest and live.max() < FP16_MAX)


def _floored_for_fp32(scales: Array) -> Array:
    floor = max(float(scales.max()) * _WIDEST_SPREAD, _FP32_FLOOR) if scales.any() else FP16_TINY
    return np.asarray(np.maximum(scales, floor), np.float32)


def rounded_weight(
    weight: Array, spec: QuantSpec, scales: Array, change: Array | None = None
) -> Array:
    """The values that the weight's nearest codes stand for, once moved by `change` places."""
    steps = spec.broadcast(scales, weight.ndim)
    codes = spec.format.nearest_codes(weight.astype(np.float32, copy=False) / steps)
    if change is not None:
        codes = spec.format.moved(codes, change)
    return np.asarray(codes * steps, np.float32)
