"""The options of `bench`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from trtq.graph.signature import Shape
from trtq.options import option_types as types
from trtq.options.declaring import Affects, Group, Validated, option
from trtq.options.option_types import BOOLEAN, PATHS, SHAPES, number, one_of
from trtq.options.shapes import Dims


@dataclass(frozen=True, kw_only=True)
class BenchOptions(Validated):
    """The keywords of `trtq.benchmark`."""

    shapes: Mapping[str, Shape] | None = option(
        None,
        SHAPES,
        Group.RUNTIME,
        "the shapes to time, as in x:1x3x224x224 (default: each engine's opt shapes)",
        "SPEC",
        aliases=("--optShapes",),
    )
    dims: tuple[Dims, ...] = option(
        (),
        types.DIMS,
        Group.RUNTIME,
        "the sizes to time, by dimension name, as in batch=4,seq=128; each repeat is timed",
        "NAME=SIZE",
    )
    use_profile: int | None = option(
        None,
        number(int, 0),
        Group.RUNTIME,
        "time this optimization profile (default: for build the first, for bench all)",
        "N",
        aliases=("--useProfile",),
    )
    warm_up: float = option(
        200.0,
        number(float, 0),
        Group.RUNTIME,
        "milliseconds to run before timing (default: 200)",
        "MS",
        aliases=("--warmUp",),
    )
    duration: float = option(
        3.0, number(float, 0), Group.RUNTIME, "time at least this many seconds (default: 3)", "S"
    )
    iterations: int = option(
        10, number(int, 1), Group.RUNTIME, "time at least this many runs (default: 10)", "N"
    )
    cuda_graph: bool = option(
        True,
        BOOLEAN,
        Group.RUNTIME,
        "launch the kernels as one CUDA graph",
        aliases=("--noCudaGraph",),
    )
    layers: bool = option(
        False,
        BOOLEAN,
        Group.RUNTIME,
        "also time each layer, with TensorRT's profiler",
        aliases=("--dumpProfile",),
    )
    backend: str = option(
        "auto",
        one_of("auto", "tensorrt", "rtx"),
        Group.RUNTIME,
        "auto: TensorRT if installed, else TensorRT-RTX",
    )
    plugins: tuple[Path, ...] = option(
        (), PATHS, Group.RUNTIME, "load plugin libraries", "LIB.so", aliases=("--staticPlugins",)
    )
    use_dla_core: int | None = option(
        None,
        number(int, 0),
        Group.RUNTIME,
        "run on this DLA core",
        "N",
        aliases=("--useDLACore",),
        affects=Affects.ENGINE,
    )
