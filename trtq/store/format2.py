"""Format 2 of cache entries, whose figures had no keys.

It had the figure of its plan, and among its statistics one for each placement of that plan.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trtq.accuracy.calibration.stats import CalibrationStats
from trtq.accuracy.evaluate.evaluator import Figure
from trtq.accuracy.evaluate.variant import Variant
from trtq.plan.checksum import Leaf, leaves
from trtq.plan.moves import to_float
from trtq.results import Accuracy
from trtq.store import codec

Data = dict[str, Any]
# An engine's settings are hashed into the name of a stored tuning. These count whatever their
# values, and any other only when it is given, so that a new option changes no name.
ALWAYS_HASHED = (
    *("implicit", "baseline", "workspace", "builder_optimization_level", "version_compatible"),
    *("hardware_compatibility_level", "use_dla_core", "allow_gpu_fallback"),
)


@dataclass(frozen=True)
class Placement:
    """The figure of an entry's plan with the layers in `floats` moved to float."""

    floats: tuple[str, ...]
    accuracy: Accuracy


@dataclass(frozen=True)
class _Format2Entry:
    accuracy: Data
    stats: Data
    others: tuple[Data, ...] = ()


def migrate_entry(data: Data) -> Data:
    old = codec.from_data(_Format2Entry, data, {})
    variants = old.stats.get("variants", [])
    if not isinstance(variants, list):
        raise codec.Malformed("its `variants` are not a list")
    placements = [{"floats": [], "accuracy": old.accuracy}, *variants]
    return data | {"placements": placements, "others": list(map(migrate_entry, old.others))}


def checked_leaves(
    placements: Sequence[Placement], plan: object, stats: CalibrationStats
) -> Iterator[Leaf]:
    """What its checksum covered, in that order."""
    yield from leaves([placements[0].accuracy, plan, replace(stats, attention=None)])
    yield from leaves(placements[1:], "$[2].variants")
    if stats.attention:
        yield from leaves(stats.attention, "$[2].attention")


def figures_by_key(placements: Sequence[Placement], own: Variant) -> dict[str, Figure]:
    """`own` has the entry's plan, on the target that it was measured for."""
    figures = {}
    for each in (each for each in placements if each.accuracy.sqnr_db is not None):
        plan = to_float(own.source, own.plan, dict.fromkeys(each.floats, ""))
        accuracy = replace(each.accuracy, reference=placements[0].accuracy.reference)
        figures[own.with_plan(plan).key] = Figure(accuracy)
    return figures
