"""What calibration learned about a model. Any plan for it can be drawn from this without data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trtq.accuracy.calibration.histogram import Histogram
from trtq.graph.signature import Shape
from trtq.plan.attention import Surveyed
from trtq.plan.plan import Adjustment
from trtq.targets.formats import INT8, Format


@dataclass(frozen=True)
class Sensitivity:
    """The output noise of clipping a tensor at each of `recover.noise.THRESHOLDS * unit`."""

    unit: float
    curve: np.ndarray[Any, Any]
    format: Format = INT8


@dataclass(frozen=True, kw_only=True)
class CalibrationStats:
    """Histograms are those after smoothing. The fields from `recovery` on need gradients."""

    histograms: dict[str, Histogram] = field(default_factory=dict)
    macs: dict[str, int] = field(default_factory=dict)
    fp32: dict[str, str] = field(default_factory=dict)
    exact_layers: dict[str, str] = field(default_factory=dict)  # not to be quantized, and why
    counts: dict[str, int] = field(default_factory=dict)  # a histogram's values in each channel
    peaks: dict[str, float] = field(default_factory=dict)  # of every float tensor, in any run
    input_shapes: dict[str, Shape] = field(default_factory=dict)  # the largest behind those
    converged_on: int | None = None  # samples, if the others gave only their extremes
    recovery: tuple[Adjustment, ...] = ()
    sensitivity: dict[str, Sensitivity] = field(default_factory=dict)
    shares: dict[str, dict[str, float]] = field(default_factory=dict)  # layer: its tensors' noise
    weight_noise: dict[str, float] = field(default_factory=dict)
    token_noise: dict[str, dict[str, float]] = field(default_factory=dict)  # layer: by scaling
    scalings: dict[str, str] = field(default_factory=dict)  # of the layers per token by default
    better_in_int8: tuple[str, ...] = ()  # layers, where both that and FP8 were allowed
    suspects: tuple[int, ...] = ()  # fitted runs that are predicted to fare far worse than the rest
    attention: Surveyed | None = None  # if any block is quantized by default
