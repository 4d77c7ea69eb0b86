"""What every source of scales returns."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from trtq.accuracy.calibration.stats import CalibrationStats
from trtq.graph.ir import Graph
from trtq.plan.overrides import Changes
from trtq.plan.plan import Plan
from trtq.results import Calibration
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
    """`graph` is the float graph that `plan` is of. `provenance` is None for a float engine."""

    graph: Graph
    plan: Plan
    provenance: Calibration | None
    stats: CalibrationStats = field(default_factory=CalibrationStats)
    warnings: tuple[str, ...] = ()  # from calibrating and measuring, for a cache entry to carry
    changes: Changes = field(default_factory=Changes)  # that the user asks, and `plan` lacks


def provenance(source: Source, origin: Origin, method: str | None) -> Calibration:
    """Of scales that go back to the samples in `origin`."""
    return Calibration(
        source=source.value,
        data=origin.description,
        samples=origin.samples,
        method=method,
        preprocessing=origin.preprocessing,
        preprocessed=origin.preprocessed,
    )
