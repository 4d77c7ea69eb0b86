"""Results as strict JSON that reads back."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

from trtq.graph.signature import ENDS, Declared
from trtq.results import REPORT_FORMAT, Calibration, Comparison, EngineInfo, Report
from trtq.store import codec

# Written with null values when absent, so that `report["engine"]["backend"]` always works.
_SECTIONS = {"calibration": Calibration, "engine": EngineInfo}
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)
_MOST_BYTES = 1 << 28
_LARGEST = 1e100  # far beyond the difference of any two FP32 numbers


@dataclasses.dataclass(frozen=True)
class EngineNotes:
    engine: EngineInfo
    output_bytes: int | None = None
    dimensions: Declared | None = None


def report_beside(engine: Path) -> Path:
    return Path(f"{engine}.json")


def to_json(result: object) -> str:
    """What is not a finite number becomes null."""
    if isinstance(result, (Report, Comparison)):
        result = dataclasses.replace(result, examples=())
    data = json.loads(json.dumps(codec.to_data(result)), parse_constant=lambda _: None)
    if isinstance(result, (Report, Comparison)):
        del data["examples"]
    if isinstance(result, Report):
        data["profile"] = _with_named_ends(data["profile"])
        data["profiles"] = list(map(_with_named_ends, data["profiles"]))
        for key, kind in _SECTIONS.items():
            data[key] = data[key] or dict.fromkeys(f.name for f in dataclasses.fields(kind))
    return json.dumps(data, indent=2)


def read_report(path: Path) -> Report | None:
    """None if the file is missing, damaged, or of a later format."""
    try:
        data = _read_json(path)
        codec.format_of(data, REPORT_FORMAT)
        first = data.get("profile", {})
        every = data.get("profiles", [first] if first else [])
        data["profile"] = _with_listed_ends(first)
        data["profiles"] = list(map(_with_listed_ends, every))
        for key in _SECTIONS:
            if all(value is None for value in (data.get(key) or {}).values()):
                data[key] = None
        report = codec.from_data(Report, data)
        _check_values(codec.to_data(report))
        return report if _is_consistent(report) else None
    except _DAMAGE:
        return None


def read_engine_notes(path: Path) -> EngineNotes | None:
    """What running an engine needs of its report, whatever became of the rest."""
    try:
        return codec.from_data(EngineNotes, _read_json(path), {})
    except _DAMAGE:
        return None


def _read_json(path: Path) -> Any:
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        raise ValueError("it is no report")
    return json.loads(path.read_bytes())


def _with_named_ends(profile: dict[str, Any]) -> dict[str, Any]:
    return {name: dict(zip(ENDS, ends, strict=True)) for name, ends in profile.items()}


def _with_listed_ends(profile: dict[str, Any]) -> dict[str, Any]:
    return {name: [ends[end] for end in ENDS] for name, ends in profile.items()}


def _check_values(data: Any) -> None:
    """Raises ValueError for a number of the right type that trtq never writes."""
    if isinstance(data, (dict, list, tuple)):
        for item in data.values() if isinstance(data, dict) else data:
            _check_values(item)
    elif isinstance(data, int) and not 0 <= data < 2**63:  # each is a count or a size
        raise ValueError("a count is out of range")
    elif isinstance(data, float) and not abs(data) < _LARGEST:
        raise ValueError("a number is not finite")


def _is_consistent(report: Report) -> bool:
    has_ranges = all(each.clip >= 0 and each.largest >= 0 for each in report.ranges)
    ranks = {name: len(shapes.opt) for name, shapes in report.profile.items()}
    return has_ranges and all(
        profile.keys() == ranks.keys()
        and all(len(shape) == ranks[name] for name in profile for shape in profile[name])
        for profile in (report.profile, *report.profiles)
    )


def is_a_page(report: Path) -> bool:
    return report.suffix.lower() in (".html", ".htm")
