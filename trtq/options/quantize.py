"""The options of `quantize` and `calibrate`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtq.errors import InputError
from trtq.options import option_types as types
from trtq.options.data import DATA_HELP, DataOptions
from trtq.options.declaring import Affects, Group, given_flags, option
from trtq.options.option_types import BOOLEAN, PATH, PATHS, PATTERNS, number, one_of
from trtq.targets.target import DEFAULT_TARGET, Target, find_target

DEFAULT_MIN_SQNR_DB = 15.0
RAW = "raw"  # as a --metric: no task is looked for
MIXED = "fp8+int8"  # as a format: each layer takes the better of the two


@dataclass(frozen=True, kw_only=True)
class CompareOptions(DataOptions):
    """The keywords of `trtq.compare`: the samples, and the goals."""

    min_sqnr: float | None = option(
        None,
        number(float),
        Group.ACCURACY,
        "the floor on what fresh data should reach in all that the task reads, in dB (default: "
        "15, and for a detector 5)",
        "DB",
        affects=Affects.PLAN,
        steering=True,
    )
    metric: str | Path | Callable[..., float] | None = option(
        None,
        types.METRIC,
        Group.ACCURACY,
        "the task, if the outputs do not show it: top1, boxes, mask, cosine, image, or raw for "
        "the outputs as they are; or a file with your own evaluate(run) or agreement(want, got)",
        "KIND|FILE.py",
        affects=Affects.PLAN,
        steering=True,
    )
    max_drop: float | None = option(
        None, number(float, 0), Group.ACCURACY, "the absolute drop that the metric may take", "X"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_drop is not None and self.metric is None and self.labels is None:
            raise InputError("--max-drop needs a --metric or --labels to hold. Give one.")


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions(CompareOptions):
    """The keywords of `trtq.quantize` and `trtq.calibrate`. None leaves a choice to the cache."""

    int8: bool = option(
        False,
        BOOLEAN,
        Group.FORMAT,
        "quantize to INT8, as quantize and calibrate do by default",
        aliases=("--best",),
    )
    fp8: bool = option(
        False,
        BOOLEAN,
        Group.FORMAT,
        "quantize to FP8; with --int8, to the better of the two for each layer",
        steering=True,
    )
    int4: bool = option(
        False,
        BOOLEAN,
        Group.FORMAT,
        "store the weights of MatMul and Gemm in four bits, to save memory",
        steering=True,
    )
    block_size: int | None = option(
        None,
        number(int, 64, 128),
        Group.FORMAT,
        "the INT4 weights that share a scale (default: 64)",
        "64|128",
        affects=Affects.PLAN,
        steering=True,
    )
    calib: Any = option(
        None,
        types.ANYTHING,
        Group.SCALES,
        f"{DATA_HELP}; or a TensorRT text cache; or the word synthetic (default: the model's "
        "entry in calib_cache/)",
        "DATA",
    )
    method: str | None = option(
        None,
        one_of("auto", "max", "percentile", "entropy", "mse"),
        Group.SCALES,
        "how ranges are chosen (default: auto)",
        affects=Affects.PLAN,
        steering=True,
    )
    fast: bool = option(
        False,
        BOOLEAN,
        Group.SCALES,
        "one pass: no accuracy recovery and no guard",
        affects=Affects.PLAN,
    )
    exclude: tuple[str, ...] = option(
        (),
        PATTERNS,
        Group.ACCURACY,
        "keep nodes or operators in float",
        "GLOB",
        affects=Affects.PLAN,
        steering=True,
    )
    include: tuple[str, ...] = option(
        (),
        PATTERNS,
        Group.ACCURACY,
        "quantize these nodes or operators",
        "GLOB",
        affects=Affects.PLAN,
        steering=True,
    )
    plan: Path | None = option(
        None, PATH, Group.ACCURACY, "follow this plan", "FILE", affects=Affects.PLAN, steering=True
    )
    save_plan: Path | None = option(
        None, PATH, Group.ACCURACY, "write the plan as JSON, to edit", "FILE", steering=True
    )
    remainder: str | None = option(
        None,
        one_of("fp16", "fp32"),
        Group.ACCURACY,
        "the type of what is not quantized (default: fp16)",
        affects=Affects.PLAN,
    )
    static_scales: bool = option(
        False,
        BOOLEAN,
        Group.ACCURACY,
        "compute no scale at run time, and rotate no tensor",
        affects=Affects.PLAN,
        steering=True,
    )
    raw_images: bool = option(
        False,
        BOOLEAN,
        Group.INTERFACE,
        "take UINT8 NHWC pixels, and apply --pixel-scale, --mean and --std inside",
        affects=Affects.ENGINE,
    )
    io: str = option(
        "fp32",
        one_of("fp32", "fp16"),
        Group.INTERFACE,
        "the type of the model's FP32 inputs and outputs (default: fp32)",
        affects=Affects.ENGINE,
    )
    io_tensors: tuple[str, ...] = option(
        (),
        PATTERNS,
        Group.INTERFACE,
        "the inputs and outputs that --io is for (default: all)",
        "GLOB",
        affects=Affects.ENGINE,
    )
    target: str | None = option(
        None,
        types.TARGET,
        Group.TARGET,
        "a version such as 10.3; rtx; blackwell; trt8 for 8.5 and 8.6; or trt10 for all later "
        "ones (default: trt10; for build, the one installed)",
        "VERSION",
    )
    as_table: bool = option(
        False,
        BOOLEAN,
        Group.TARGET,
        "write a float model with the recovery folded in, and its calibration table as NAME.cache",
        affects=Affects.ENGINE,
    )
    dla: bool = option(
        False,
        BOOLEAN,
        Group.TARGET,
        "place, measure and check for a Jetson's DLA, which takes a table",
        affects=Affects.ENGINE,
    )
    qdq_weights: bool = option(
        False,
        BOOLEAN,
        Group.TARGET,
        "write weights as floats behind Q and DQ, for a TensorRT that refuses constant codes",
        affects=Affects.ENGINE,
        steering=True,
    )
    fp32_scales: bool = option(
        False,
        BOOLEAN,
        Group.TARGET,
        "keep Q and DQ in FP32, for a TensorRT that refuses FP16 scales",
        affects=Affects.ENGINE,
        steering=True,
    )
    sparsity: str = option(
        "disable",
        one_of("disable", "enable", "force"),
        Group.TARGET,
        "enable: let TensorRT use sparse kernels for weights that are pruned 2:4; force is only "
        "for the trtexec command that quantize prints (default: disable)",
        affects=Affects.ENGINE,
    )
    plugins: tuple[Path, ...] = option(
        (),
        PATHS,
        Group.TARGET,
        "plugin libraries for TensorRT to load",
        "LIB.so",
        aliases=("--staticPlugins",),
    )
    cache_dir: Path | None = option(
        None, PATH, Group.SCALES, "where calibrations are kept (default: calib_cache)", "DIR"
    )
    cache: bool = option(True, BOOLEAN, Group.SCALES, "write to the cache")
    report: tuple[Path, ...] = option(
        (), PATHS, Group.PRINTING, "write a .json or .html report", "FILE"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag in given_flags(self, "int8", "fp8") if self.int4 else ():
            raise InputError(
                f"--int4 and {flag} do not go together: TensorRT multiplies INT4 weights by float "
                "activations only. Drop one."
            )
        if self.as_table or self.dla or self.wants_table:
            of_qdq = "fp8", "int4", "qdq_weights", "fp32_scales"
            for flag in given_flags(self, *of_qdq, "raw_images", "io"):
                raise InputError(
                    "a calibration table holds INT8 scales for the model's own inputs and outputs, "
                    f"so it does not go with {flag}. Drop that."
                )
        if self.block_size is not None and not self.int4:
            raise InputError("--block-size needs --int4. Add it.")
        if self.block_size not in (None, 64, 128):
            raise InputError(f"--block-size {self.block_size}: TensorRT takes 64 or 128.")
        for flag in given_flags(self, "min_sqnr", "metric", "labels") if self.fast else ():
            raise InputError(
                f"--fast skips the guard and all measuring, which {flag} needs. Drop one."
            )
        if self.io_tensors and self.io != "fp16":
            raise InputError("--io-tensors needs --io fp16. Add it.")
        for path in self.report:
            if path.suffix.lower() not in (".json", ".html", ".htm"):
                raise InputError(f"--report {path}: the name must end in .json or .html.")

    @property
    def format(self) -> str | None:
        """A format's name or MIXED, if any was asked for."""
        return "+".join(name for name in ("fp8", "int8", "int4") if getattr(self, name)) or None

    @property
    def on_dla(self) -> bool:
        return self.dla

    @property
    def wants_table(self) -> bool:
        return self.as_table or self.dla

    def chosen_target(self, default: Target = DEFAULT_TARGET) -> Target:
        target = default if self.target is None else find_target(self.target)
        target = target.for_dla() if self.on_dla else target
        target = target.for_table() if self.wants_table else target
        return target.in_form(qdq_weights=self.qdq_weights, fp32_scales=self.fp32_scales)
