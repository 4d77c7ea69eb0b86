"""What calibration learned about a model. Any plan for it can be drawn from this without data."""

from __future__ import annotations

from dataclasses import dataclass, field

from trtq.calibration.histogram import Histogram
from trtq.plan import Smoothing
from trtq.signature import Array


@dataclass(frozen=True)
class Sensitivity:
    """The output noise of clipping a tensor at each of `recover.noise.THRESHOLDS * unit`."""

    unit: float
    curve: Array


@dataclass(frozen=True, kw_only=True)
class Study:
    """Histograms are those after smoothing. The fields from `smoothings` on come from recovery."""

    histograms: dict[str, Histogram]
    macs: dict[str, int]
    fp32: dict[str, str]
    smoothings: tuple[Smoothing, ...] = ()
    bias: dict[str, Array] = field(default_factory=dict)
    sensitivity: dict[str, Sensitivity] = field(default_factory=dict)
    shares: dict[str, dict[str, float]] = field(default_factory=dict)  # layer: its tensors' noise
    weight_noise: dict[str, float] = field(default_factory=dict)
