"""Before the long work: refuse a format that the installed TensorRT or the GPU cannot run."""

from __future__ import annotations

from collections.abc import Sequence

from trtq.engine.tensorrt import cuda, remedies
from trtq.engine.tensorrt.compat import Backend
from trtq.errors import InputError, MachineError
from trtq.graph.quantizers import formats_in
from trtq.options import BuildOptions
from trtq.passes.checks.rules import check_quantization
from trtq.pipeline.formats import asked_formats, format_flags
from trtq.pipeline.model import Model
from trtq.targets.format_support import SUPPORT, formats_run_by
from trtq.targets.formats import FP8, INT4
from trtq.targets.target import Target


def require_backend_runs(model: Model, options: BuildOptions, backend: Backend) -> None:
    """A model's own INT4 weights can be made float for an older TensorRT, and its FP8 cannot."""
    target = backend.target
    lacking = [name for name in asked_formats(options) if name not in target.formats]
    if model.is_quantized:
        own = [name for name in formats_in(model.standard) if name != INT4.name]
        lacking = [name for name in lacking if name not in own]
        lacking += [name for name in own if not _runs_its_own(model, name, target)]
    for name in lacking:
        releases = SUPPORT[name].releases
        raise MachineError(
            f"{backend} cannot run {name.upper()}, which takes {releases}, or TensorRT-RTX. "
            f"{_instead(model, target.formats)}, or upgrade: "
            f"{remedies.upgrade(cuda.ask_driver(), releases.first)}"
        )


def require_gpu_runs(
    model: Model, formats: Sequence[str], options: BuildOptions, backend: Backend
) -> None:
    """This machine's GPU, if it has one, and the others that the engine is to serve."""
    driver = cuda.ask_driver()
    for name in formats:
        support = SUPPORT[name]
        if support.lowest_capability is None:
            continue
        if options.use_dla_core is not None:
            raise InputError(f"DLA does not run {name.upper()}. Drop --useDLACore.")
        if options.hardware_compatibility_level == "ampere+" and not support.runs_on((8, 0)):
            raise InputError(
                f"--hardwareCompatibilityLevel=ampere+ includes GPUs with no {name.upper()}, "
                f"which takes {support.cards}. Use sameComputeCapability, or drop the flag."
            )
        if driver.capability is None or support.runs_on(driver.capability):
            continue
        here = [
            each for each in formats_run_by(driver.capability) if each in backend.target.formats
        ]
        elsewhere = "run `trtq quantize` and build its output on such a GPU"
        if backend.name == "rtx":
            elsewhere = 'set CUDA_VISIBLE_DEVICES="" to build for such a GPU'
        raise MachineError(
            f"{driver.gpu} cannot run {name.upper()}, which takes {support.cards}. "
            f"{_instead(model, here)}, or {elsewhere}."
        )


def _runs_its_own(model: Model, name: str, target: Target) -> bool:
    """The releases that have only a part of FP8 do run some models."""
    if name in target.formats:
        return True
    if name != FP8.name or FP8.dtype.name not in target.types:
        return False
    return all(each.rule != "fp8-release" for each in check_quantization(model.standard, target))


def _instead(model: Model, formats: Sequence[str]) -> str:
    return f"Use {format_flags(formats)}" + (" on the float model" if model.is_quantized else "")
