"""What a caller may ask for. Each field is named as its flag is, and validated on construction."""

from __future__ import annotations

import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from trtq.errors import InputError
from trtq.shapes import parse_shapes
from trtq.signature import Shape

DEFAULT_MIN_SQNR_DB = 15.0
CHOICES = {
    "resize": ("stretch", "crop", "letterbox"),
    "device": ("cpu", "cuda"),
    "method": ("auto", "max", "percentile", "entropy", "mse"),
    "remainder": ("fp16", "fp32"),
    "target": ("trt8", "trt10"),
    "backend": ("auto", "tensorrt", "rtx"),
    "hardware_compatibility_level": ("none", "ampere+", "sameComputeCapability"),
}


class _Validated:
    """Brings each field to its annotated type. Paths, shapes and lists may be given as text."""

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            flag = "--" + name.replace("_", "-")
            if value is None:
                continue
            if name in CHOICES and value not in CHOICES[name]:
                raise InputError(f"{flag} {value!r} is not one of {', '.join(CHOICES[name])}.")
            if name in _READERS:
                object.__setattr__(self, name, _READERS[name](value, flag))


@dataclass(frozen=True, kw_only=True)
class DataOptions(_Validated):
    """How samples become feeds."""

    samples: int | None = None
    pixel_scale: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    bgr: bool = False
    size: tuple[int, int] | None = None
    resize: str = "stretch"
    pad_value: float = 114.0
    shapes: Mapping[str, Shape] | None = None
    min_shapes: Mapping[str, Shape] | None = None
    opt_shapes: Mapping[str, Shape] | None = None
    max_shapes: Mapping[str, Shape] | None = None
    device: str = "cpu"

    @property
    def wanted_shapes(self) -> dict[str, Shape]:
        """The opt shape of each input that a flag gives one for."""
        return {**(self.shapes or {}), **(self.opt_shapes or {})}


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions(DataOptions):
    """The keywords of `trtq.quantize` and `trtq.calibrate`. None leaves a choice to the cache."""

    calib: Any = None
    method: str | None = None
    fast: bool = False
    min_sqnr: float | None = None
    metric: Path | Callable[..., float] | None = None
    max_drop: float | None = None
    exclude: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    plan: Path | None = None
    save_plan: Path | None = None
    remainder: str | None = None
    target: str | None = None
    cache_dir: Path | None = None
    report: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.metric is None) != (self.max_drop is None):
            raise InputError("--metric FILE.py and --max-drop X go together. Give both.")
        if self.fast and (self.metric is not None or self.min_sqnr is not None):
            raise InputError("--fast skips the guard that --min-sqnr and --metric set. Drop one.")
        for path in self.report:
            if path.suffix.lower() not in (".json", ".html", ".htm"):
                raise InputError(f"--report {path}: the name must end in .json or .html.")


@dataclass(frozen=True, kw_only=True)
class BenchOptions(_Validated):
    """How engines are timed. `warm_up` is in milliseconds and `duration` in seconds."""

    shapes: Mapping[str, Shape] | None = None
    warm_up: float = 200.0
    duration: float = 3.0
    iterations: int = 10
    cuda_graph: bool = True
    backend: str = "auto"
    plugins: tuple[Path, ...] = ()
    use_dla_core: int | None = None


@dataclass(frozen=True, kw_only=True)
class BuildOptions(QuantizeOptions, BenchOptions):
    """The keywords of `trtq.build`. `workspace` is in MiB."""

    int8: bool = False
    fp16: bool = False
    implicit: bool = False
    baseline: bool = False
    if_stale: bool = False
    skip_inference: bool = False
    save_onnx: Path | None = None
    triton_repo: Path | None = None
    workspace: float | None = None
    timing_cache: Path | None = None
    builder_optimization_level: int | None = None
    version_compatible: bool = False
    hardware_compatibility_level: str = "none"
    allow_gpu_fallback: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.int8:
            for name in ("implicit", "baseline", *STEERING):
                if is_given(getattr(self, name)):
                    raise InputError(f"--{name.replace('_', '-')} needs --int8. Add it.")
        if self.implicit:
            for name in STEERING:
                if is_given(getattr(self, name)):
                    raise InputError(
                        f"--{name.replace('_', '-')} steers trtq's own quantization, which "
                        "--implicit leaves to TensorRT. Drop one of them."
                    )
        elif self.use_dla_core is not None and self.int8:
            raise InputError("DLA does not run Q/DQ models: --useDLACore needs --implicit. Add it.")
        if self.allow_gpu_fallback and self.use_dla_core is None:
            raise InputError("--allowGPUFallback needs --useDLACore.")


STEERING = ("method", "min_sqnr", "metric", "exclude", "include", "plan", "save_plan")
OptionsT = TypeVar("OptionsT", DataOptions, QuantizeOptions, BenchOptions, BuildOptions)


def is_given(value: object) -> bool:
    return value is not None and value is not False and value != ()


def make_options(kind: type[OptionsT], keywords: Mapping[str, Any]) -> OptionsT:
    known = [field.name for field in fields(kind)]
    for name in keywords.keys() - set(known):
        close = difflib.get_close_matches(name, known, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise InputError(f"unknown option {name!r}.{hint}")
    return kind(**keywords)


def _number(
    kind: type, lowest: float = -math.inf, highest: float = math.inf
) -> Callable[[Any, str], Any]:
    def read(value: Any, flag: str) -> Any:
        family = numbers.Integral if kind is int else numbers.Real
        number = kind(value) if isinstance(value, family) else math.nan
        if not (math.isfinite(number) and lowest <= number <= highest):
            wanted = "a whole number" if kind is int else "a number"
            wanted += f" from {lowest:g}" * (lowest > -math.inf)
            wanted += f" to {highest:g}" * (highest < math.inf)
            raise InputError(f"{flag} must be {wanted}, not {value!r}.")
        return number

    return read


def _channels(value: Any, flag: str) -> tuple[float, ...]:
    parts = re.split(r"[,\s]+", value.strip("[]() ")) if isinstance(value, str) else value
    try:
        values = tuple(map(float, [parts] if isinstance(parts, numbers.Real) else parts))
    except (TypeError, ValueError):
        values = ()
    if not values or not all(map(math.isfinite, values)):
        raise InputError(f"{flag} {value!r}: give one number, or one per channel with commas.")
    if flag == "--std" and 0 in values:
        raise InputError("--std divides the pixels, so it cannot be 0.")
    return values


def _size(value: Any, flag: str) -> tuple[int, int]:
    text = "x".join(map(str, value)) if isinstance(value, (tuple, list)) else str(value)
    if not (match := re.fullmatch(r"([1-9]\d*)(?:[xX]([1-9]\d*))?", text)):
        raise InputError(f"{flag} {value!r} is not understood. Write HEIGHTxWIDTH, as in 480x640.")
    return int(match[1]), int(match[2] or match[1])


def as_path(value: Any, flag: str) -> Path:
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value):
        raise InputError(f"{flag} must be a path, not {value!r}.")
    return Path(value)


def _several(read: Callable[[Any, str], Any]) -> Callable[[Any, str], tuple[Any, ...]]:
    def read_all(value: Any, flag: str) -> tuple[Any, ...]:
        many = isinstance(value, (Sequence, set)) and not isinstance(value, str)
        return tuple(read(item, flag) for item in (value if many else [value]))

    return read_all


_READERS: dict[str, Callable[[Any, str], Any]] = {
    **dict.fromkeys(("shapes", "min_shapes", "opt_shapes", "max_shapes"), parse_shapes),
    **dict.fromkeys(
        ("plan", "save_plan", "cache_dir", "save_onnx", "triton_repo", "timing_cache"), as_path
    ),
    **dict.fromkeys(("report", "plugins"), _several(as_path)),
    **dict.fromkeys(("exclude", "include"), _several(lambda value, _: str(value))),
    **dict.fromkeys(("mean", "std"), _channels),
    **dict.fromkeys(("samples", "iterations"), _number(int, 1)),
    **dict.fromkeys(("max_drop", "warm_up", "duration", "workspace"), _number(float, 0)),
    **dict.fromkeys(("pixel_scale", "min_sqnr"), _number(float)),
    "metric": lambda value, flag: value if callable(value) else as_path(value, flag),
    "pad_value": _number(float, 0, 255),
    "size": _size,
    "use_dla_core": _number(int, 0),
    "builder_optimization_level": _number(int, 0, 5),
}
