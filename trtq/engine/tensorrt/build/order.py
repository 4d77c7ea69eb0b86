"""What the builder's process is told, in a form that survives JSON."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trtq.engine.tensorrt.compat import Backend
from trtq.graph.signature import Profile, ShapeRange


@dataclass(frozen=True, kw_only=True)
class BuildOrder:
    backend: Backend
    onnx: str
    plugins: tuple[str, ...]
    strongly_typed: bool
    version_compatible: bool
    hardware_compatibility_level: str
    verbose: bool
    output: str = ""
    header: str = ""  # JSON to put before the plan
    profiles: tuple[Profile, ...] = ()
    shape_values: Profile = field(default_factory=dict)
    int8_flag: bool = False
    fp16_flag: bool = False
    sparse_weights: bool = False
    fp32_nodes: tuple[str, ...] = ()
    fp16_nodes: tuple[str, ...] = ()
    scales: dict[str, float] = field(default_factory=dict)  # by tensor, where there are no Q/DQ
    workspace_bytes: int | None = None
    optimization_level: int | None = None
    capabilities: tuple[tuple[int, int], ...] = ()  # for TensorRT-RTX; none leaves it the choice
    dla_core: int | None = None
    gpu_fallback: bool = False
    timing_cache: str | None = None
    spool: str | None = None  # a folder of samples to calibrate on
    table: str | None = None  # or the text of a calibration cache

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> BuildOrder:
        restored: dict[str, Any] = {**fields, "backend": Backend(**fields["backend"])}
        restored["profiles"] = tuple(map(_profile_from_json, fields["profiles"]))
        restored["shape_values"] = _profile_from_json(fields["shape_values"])
        return cls(**restored)


def _profile_from_json(ranges: Mapping[str, Any]) -> Profile:
    return {name: ShapeRange(*map(tuple, bounds)) for name, bounds in ranges.items()}
