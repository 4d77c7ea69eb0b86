"""What every source of scales returns."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from trtq.accuracy.calibration.stats import CalibrationStats
from trtq.plan.plan import Plan
from trtq.results import Accuracy, Calibration
from trtq.store.cache import Origin


class Source(enum.Enum):
    """The values are those of a report's `calibration.source`."""

    MODEL = "model"  # its own Q/DQ nodes
    DATA = "data"
    TABLE = "table"  # TensorRT's text cache
    CACHE = "cache"  # or --plan
    SYNTHETIC = "synthetic"


@dataclass(frozen=True, kw_only=True)
class Planned:
    """`provenance` is None for a float engine. `accuracy` is empty unless it is that of `plan`."""

    plan: Plan
    provenance: Calibration | None
    stats: CalibrationStats = field(default_factory=CalibrationStats)
    accuracy: Accuracy = field(default_factory=Accuracy)
    warnings: tuple[str, ...] = ()  # from calibrating and measuring, for a cache entry to carry


def provenance(source: Source, origin: Origin, method: str | None) -> Calibration:
    """Of scales that go back to the samples in `origin`."""
    return Calibration(
        source=source.value,
        data=origin.description,
        samples=origin.samples,
        method=method,
        preprocessing=origin.preprocessing,
    )
