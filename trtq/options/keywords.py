"""What callers may pass for each option, for editors and type checkers.

`options` declares the options. A test holds these classes to the same names.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

PathLike: TypeAlias = str | os.PathLike[str]
Shapes: TypeAlias = str | Mapping[str, Sequence[int]]
Sizes: TypeAlias = str | Mapping[str, int | Sequence[int] | str]


class _SharedKeywords(TypedDict, total=False):
    config: PathLike | None
    shapes: Shapes | None
    dims: Sizes | Sequence[Sizes]


class _PluginKeyword(TypedDict, total=False):
    plugins: PathLike | Sequence[PathLike]


class DataKeywords(_SharedKeywords, total=False):
    samples: int | None
    preprocess: PathLike | None
    labels: PathLike | None
    pixel_scale: float | None
    mean: float | Sequence[float] | str | None
    std: float | Sequence[float] | str | None
    bgr: bool
    size: int | Sequence[int] | str | None
    resize: str | None
    pad_value: float | None
    min_shapes: Shapes | None
    opt_shapes: Shapes | None
    max_shapes: Shapes | None
    profile: Sequence[Mapping[str, Shapes | Sizes]]
    freeze: str | Sequence[str] | Mapping[str, Any] | None
    feedback: str | Sequence[str] | Mapping[str, str]
    custom_ops: PathLike | Sequence[PathLike] | Mapping[str, Callable[..., Any]]
    device: str


class CompareKeywords(DataKeywords, total=False):
    min_sqnr: float | None
    metric: PathLike | Callable[..., float] | None
    max_drop: float | None


class QuantizeKeywords(CompareKeywords, _PluginKeyword, total=False):
    int8: bool
    fp8: bool
    int4: bool
    block_size: int | None
    calib: Any
    method: str | None
    fast: bool
    exclude: str | Sequence[str]
    include: str | Sequence[str]
    plan: PathLike | None
    save_plan: PathLike | None
    remainder: str | None
    static_scales: bool
    raw_images: bool
    io: str
    io_tensors: str | Sequence[str]
    target: str | None
    as_table: bool
    dla: bool
    qdq_weights: bool
    fp32_scales: bool
    sparsity: str
    cache_dir: PathLike | None
    cache: bool
    report: PathLike | Sequence[PathLike]


class BenchKeywords(_SharedKeywords, _PluginKeyword, total=False):
    use_profile: int | None
    warm_up: float
    duration: float
    iterations: int
    cuda_graph: bool
    layers: bool
    backend: str
    use_dla_core: int | None


class BuildKeywords(QuantizeKeywords, BenchKeywords, total=False):
    fp16: bool
    implicit: bool
    baseline: bool
    tune: bool
    if_stale: bool
    skip_inference: bool
    save_onnx: PathLike | None
    triton_repo: PathLike | None
    triton_name: str | None
    triton_version: int | str
    ultralytics: bool
    workspace: float | None
    timing_cache: PathLike | None
    builder_optimization_level: int | None
    version_compatible: bool
    hardware_compatibility_level: str
    allow_gpu_fallback: bool
