"""Reports on disk: strict JSON that reads back, or an HTML page."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import os
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trtq.files import write_whole
from trtq.results import REPORT_FORMAT, Calibration, Comparison, EngineInfo, Report

# Written with null values when absent, so that `report["engine"]["backend"]` always works.
_SECTIONS = {"calibration": Calibration, "engine": EngineInfo}


def to_json(result: object) -> str:
    data = _to_data(result)
    if isinstance(result, Report):
        for key, kind in _SECTIONS.items():
            data[key] = data[key] or dict.fromkeys(f.name for f in dataclasses.fields(kind))
    return json.dumps(data, indent=2, allow_nan=False)


def write_report(result: Report | Comparison, path: Path) -> None:
    """HTML if the name ends in .html or .htm, and JSON otherwise."""
    if path.suffix.lower() in (".html", ".htm"):
        from trtq.report.page import render_page

        write_whole(path, render_page(result))
    else:
        write_whole(path, to_json(result) + "\n")


def read_report(path: Path) -> Report | None:
    """None if the file is missing, damaged, or of a later format."""
    try:
        data = json.loads(path.read_bytes()) if path.is_file() else None
        if not isinstance(data, dict) or data.get("format") not in range(1, REPORT_FORMAT + 1):
            return None
        for key in _SECTIONS:
            if isinstance(data.get(key), dict) and set(map(type, data[key].values())) <= {
                type(None)
            }:
                data[key] = None
        return typing.cast(Report, _from_data(Report, data))
    except (OSError, ValueError, TypeError, OverflowError, RecursionError):
        return None


def _to_data(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {f.name: _to_data(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if hasattr(value, "_asdict"):
        return _to_data(value._asdict())
    if isinstance(value, Mapping):
        return {key: _to_data(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_to_data(item) for item in value]
    if hasattr(value, "tolist"):  # NumPy's
        return _to_data(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _from_data(kind: Any, value: Any) -> Any:
    """`value` as the annotated type `kind`. Raises TypeError where it is something else."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _from_data(parts[0], value)
    if origin is tuple and isinstance(value, list):
        return tuple(_from_data(parts[0], item) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: _from_data(parts[1], item) for key, item in value.items()}
    if (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")) and isinstance(value, dict):
        hints = _hints(kind)
        return kind(**{key: _from_data(hints[key], value[key]) for key in hints.keys() & value})
    if kind is float and (value is None or type(value) in (int, float)):
        return math.nan if value is None else float(value)
    if type(value) is kind:
        return value
    raise TypeError(f"{value!r} is not a {kind}")
