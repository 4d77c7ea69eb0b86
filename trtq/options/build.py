"""The options of `build`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from trtq.errors import InputError
from trtq.options import option_types as types
from trtq.options.bench import BenchOptions
from trtq.options.declaring import Affects, Group, declared, given_flags, option
from trtq.options.option_types import BOOLEAN, PATH, number, one_of
from trtq.options.quantize import QuantizeOptions

_MOST_MEBIBYTES = 2**43 - 1  # as bytes, it fits in 64 bits


@dataclass(frozen=True, kw_only=True)
class BuildOptions(QuantizeOptions, BenchOptions):
    """The keywords of `trtq.build`."""

    fp16: bool = option(False, BOOLEAN, Group.FORMAT, "with no other format: build an FP16 engine")
    implicit: bool = option(
        False,
        BOOLEAN,
        Group.ENGINE,
        "let TensorRT 8.5 to 10.x calibrate by itself",
        affects=Affects.ENGINE,
    )
    baseline: bool = option(
        False, BOOLEAN, Group.ENGINE, "build FP16 too, and print the gain", affects=Affects.ENGINE
    )
    tune: bool = option(
        False,
        BOOLEAN,
        Group.ENGINE,
        "on a GPU: build a few plans and FP16, time them, and keep the fastest",
        affects=Affects.ENGINE,
        steering=True,
    )
    if_stale: bool = option(
        False, BOOLEAN, Group.ENGINE, "build only if something changed since last time"
    )
    skip_inference: bool = option(
        False,
        BOOLEAN,
        Group.ENGINE,
        "do not run or time the engine",
        aliases=("--skipInference", "--buildOnly"),
    )
    save_onnx: Path | None = option(
        None, PATH, Group.ENGINE, "keep the model that TensorRT was given", "FILE"
    )
    triton_repo: Path | None = option(
        None, PATH, Group.ENGINE, "write an entry in this Triton model repository", "DIR"
    )
    triton_name: str | None = option(
        None, types.TEXT, Group.ENGINE, "the entry's name (default: the model's)", "NAME"
    )
    triton_version: int | str = option(
        1,
        types.TRITON_VERSION,
        Group.ENGINE,
        "the entry's version; next is one above the highest there (default: 1)",
        "N|next",
    )
    ultralytics: bool = option(
        False,
        BOOLEAN,
        Group.ENGINE,
        "put the model's metadata before the plan, for Ultralytics' loader",
        affects=Affects.ENGINE,
    )
    workspace: float | None = option(
        None,
        number(float, 0, _MOST_MEBIBYTES, parse=types.parse_mebibytes),
        Group.ENGINE,
        "the builder's memory limit, in MiB",
        "MIB",
        affects=Affects.ENGINE,
    )
    timing_cache: Path | None = option(
        None, PATH, Group.ENGINE, "TensorRT's timing cache", "FILE", aliases=("--timingCacheFile",)
    )
    builder_optimization_level: int | None = option(
        None,
        number(int, 0, 5),
        Group.ENGINE,
        "higher builds longer, for a faster engine",
        "0..5",
        aliases=("--builderOptimizationLevel",),
        affects=Affects.ENGINE,
    )
    version_compatible: bool = option(
        False,
        BOOLEAN,
        Group.ENGINE,
        "let later TensorRT versions load the engine",
        aliases=("--versionCompatible", "--vc"),
        affects=Affects.ENGINE,
    )
    hardware_compatibility_level: str = option(
        "none",
        one_of("none", "ampere+", "sameComputeCapability"),
        Group.ENGINE,
        "let other GPUs load the engine",
        aliases=("--hardwareCompatibilityLevel",),
        affects=Affects.ENGINE,
    )
    allow_gpu_fallback: bool = option(
        False,
        BOOLEAN,
        Group.ENGINE,
        "run on the GPU what DLA cannot",
        aliases=("--allowGPUFallback",),
        affects=Affects.ENGINE,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag in given_flags(self, "fp8", "int4"):
            if self.use_dla_core is not None:
                raise InputError(
                    f"DLA runs only FP16 and INT8, and not {flag}. Drop --useDLACore, or use "
                    "--fp16 or --int8."
                )
            if self.implicit:
                raise InputError(
                    f"TensorRT's calibrator makes only INT8, and not {flag}. Drop --implicit."
                )
        steering = given_flags(self, *(n for n, each in declared(self).items() if each.steering))
        needing_int8 = [*given_flags(self, "implicit", "baseline"), *steering]
        if self.fp16:  # it is guarded too
            guarding = given_flags(self, "min_sqnr", "metric")
            needing_int8 = [flag for flag in needing_int8 if flag not in guarding]
        if needing_int8 and not self.format:
            others = "" if self.implicit else ", --fp8 or --int4"
            raise InputError(f"{needing_int8[0]} needs --int8{others}. Add it.")
        if steering and self.implicit:
            raise InputError(
                f"{steering[0]} steers trtq's own quantization, which --implicit leaves to "
                "TensorRT. Drop one of them."
            )
        if self.tune and self.skip_inference:
            raise InputError(
                "--tune times engines, and --skip-inference runs none. Drop one of them."
            )
        if self.dla and self.use_dla_core is None:
            raise InputError("to build for DLA, name its core: add --useDLACore=0.")
        if self.as_table and not self.wants_table:
            raise InputError("--as-table needs --int8, and no --implicit.")
        if self.sparsity == "force":
            raise InputError(
                "--sparsity=force is trtexec's own: it overwrites weights with zeros, so the "
                "engine no longer computes the model. Prune the model 2:4 and pass "
                "--sparsity=enable; or, for timing only, run the command that trtq quantize "
                "--sparsity=force prints."
            )
        if self.allow_gpu_fallback and self.use_dla_core is None:
            raise InputError("--allowGPUFallback needs --useDLACore.")
        for flag in () if self.triton_repo else given_flags(self, "triton_name", "triton_version"):
            raise InputError(f"{flag} needs --triton-repo DIR. Add it.")
        if (self.use_profile or 0) >= len(self.asked_profiles()):
            raise InputError(
                f"--useProfile={self.use_profile}: the engine's profiles would be numbered from 0 "
                f"to {len(self.asked_profiles()) - 1}."
            )

    @property
    def on_dla(self) -> bool:
        return self.use_dla_core is not None

    @property
    def wants_table(self) -> bool:
        return (self.as_table or self.on_dla) and self.format == "int8" and not self.implicit
