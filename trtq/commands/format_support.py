"""Before the long work: the formats that a result will hold, and what must be able to run them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from trtq.checks.rules import check_quantization
from trtq.commands.model import Model
from trtq.errors import InputError, MachineError
from trtq.files import is_device
from trtq.formats import FP8, INT4, INT8
from trtq.graph.quantizers import formats_in, is_dq
from trtq.options import BuildOptions, QuantizeOptions
from trtq.progress import warn
from trtq.releases.formats import SUPPORT, formats_run_by
from trtq.requantize.repair import repair
from trtq.store.plan_file import read_plan
from trtq.targets import Target
from trtq.tensorrt import cuda, remedies
from trtq.tensorrt.compat import Backend

OptionsT = TypeVar("OptionsT", bound=QuantizeOptions)


def following_plan(model: Model, options: OptionsT) -> OptionsT:
    """`options`, with the format of their --plan. Refuses a flag for another."""
    if options.plan is None or model.is_quantized or is_device(options.plan):
        return options
    plan = read_plan(options.plan, model.source.digest)
    if options.format and plan.format.name not in _asked(options):
        raise InputError(
            f"the plan {options.plan} is for {plan.format}. Pass --{plan.format.name}, or make a "
            "plan for this format with --save-plan."
        )
    if options.block_size not in (None, plan.block_size or INT4.block_sizes[0]):
        raise InputError("--plan holds each layer's block size already. Drop --block-size.")
    return replace(
        options, fp8=plan.format is FP8, int4=plan.format is INT4, block_size=plan.block_size
    )


def result_formats(model: Model, options: QuantizeOptions, target: Target) -> tuple[str, ...]:
    """Of a quantized result. The first gives the output its name."""
    if not model.is_quantized:
        return _asked(options) or (INT8.name,)
    require_own_format(model, options)
    own = formats_in(model.standard)
    if INT4.name in own:  # its weights may turn out to be float, or INT8
        repaired = model.standard.clone()
        repair(repaired, target, may_guess=False)
        own = formats_in(repaired)
    return own or (INT8.name,)


def require_target_runs(options: QuantizeOptions, target: Target) -> None:
    for name in _asked(options):
        releases = SUPPORT[name].releases
        if name not in target.formats:
            raise InputError(
                f"{target.title} cannot run {name.upper()}, which takes {releases}, or "
                f"TensorRT-RTX. Choose such a --target, or use {_flags(target.formats)}."
            )
        if options.target is not None and not releases.covers(target.releases):
            warn(
                f"--target {target.name} also stands for releases that cannot run the result: "
                f"{name.upper()} takes {releases}."
            )


def require_backend_runs(model: Model, options: BuildOptions, backend: Backend) -> None:
    """A model's own INT4 weights can be made float for an older TensorRT, and its FP8 cannot."""
    target = backend.target
    lacking = [name for name in _asked(options) if name not in target.formats]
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


def _asked(options: QuantizeOptions) -> tuple[str, ...]:
    return tuple(options.format.split("+")) if options.format else ()


def require_own_format(model: Model, options: QuantizeOptions) -> None:
    """Of a quantized model. --int8 builds any, as it does in trtexec."""
    if not model.is_quantized:
        return
    name, own = model.source.name, formats_in(model.standard)
    is_any_held = bool(set(_asked(options)) & set(own))
    if (options.fp8 or options.int4) and not is_any_held:
        held = " and ".join(each.upper() for each in own or [INT8.name])
        raise InputError(
            f"--{_asked(options)[0]}: {name} is already quantized, to {held}, and its Q/DQ nodes "
            "decide. Drop the flag, or start from the float model."
        )
    blocks = {node.attrs.get("block_size") for node in filter(is_dq, model.standard.nodes)}
    if options.block_size is not None and options.block_size not in blocks:
        warn(f"--block-size is not used: {name} has blocks of its own.")


def _runs_its_own(model: Model, name: str, target: Target) -> bool:
    """The releases that have only a part of FP8 do run some models."""
    if name in target.formats:
        return True
    if name != FP8.name or FP8.dtype.name not in target.types:
        return False
    return all(each.rule != "fp8-release" for each in check_quantization(model.standard, target))


def _instead(model: Model, formats: Sequence[str]) -> str:
    return f"Use {_flags(formats)}" + (" on the float model" if model.is_quantized else "")


def _flags(formats: Sequence[str]) -> str:
    ours = (each.name for each in (INT8, FP8, INT4))
    return " or ".join(f"--{name}" for name in ours if name in formats)
