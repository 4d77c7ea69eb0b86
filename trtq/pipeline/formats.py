"""Before the long work: the formats that a result will hold, and what must be able to run them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from trtq.errors import InputError
from trtq.graph.quantizers import formats_in, is_dq
from trtq.options import QuantizeOptions
from trtq.passes.requantize.repair import repair
from trtq.pipeline.model import Model
from trtq.store.plan_file import read_plan
from trtq.system.files import is_device
from trtq.system.progress import warn
from trtq.targets.format_support import SUPPORT
from trtq.targets.formats import FP8, INT4, INT8
from trtq.targets.target import Target

OptionsT = TypeVar("OptionsT", bound=QuantizeOptions)


def following_plan(model: Model, options: OptionsT) -> OptionsT:
    """`options`, with the format of their --plan. Refuses a flag for another."""
    if options.plan is None or model.is_quantized or is_device(options.plan):
        return options
    plan = read_plan(options.plan, model.source)
    if options.format and plan.format.name not in asked_formats(options):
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
        return asked_formats(options) or (INT8.name,)
    require_own_format(model, options)
    own = formats_in(model.standard)
    if INT4.name in own:  # its weights may turn out to be float, or INT8
        repaired = model.standard.clone()
        repair(repaired, target, may_guess=False)
        own = formats_in(repaired)
    return own or (INT8.name,)


def require_target_runs(options: QuantizeOptions, target: Target) -> None:
    for name in asked_formats(options):
        releases = SUPPORT[name].releases
        if name not in target.formats:
            raise InputError(
                f"{target.title} cannot run {name.upper()}, which takes {releases}, or "
                f"TensorRT-RTX. Choose such a --target, or use {format_flags(target.formats)}."
            )
        if options.target is not None and not releases.covers(target.releases):
            warn(
                f"--target {target.name} also stands for releases that cannot run the result: "
                f"{name.upper()} takes {releases}."
            )


def asked_formats(options: QuantizeOptions) -> tuple[str, ...]:
    return tuple(options.format.split("+")) if options.format else ()


def require_own_format(model: Model, options: QuantizeOptions) -> None:
    """Of a quantized model. --int8 builds any, as it does in trtexec."""
    if not model.is_quantized:
        return
    name, own = model.source.name, formats_in(model.standard)
    is_any_held = bool(set(asked_formats(options)) & set(own))
    if (options.fp8 or options.int4) and not is_any_held:
        held = " and ".join(each.upper() for each in own or [INT8.name])
        raise InputError(
            f"--{asked_formats(options)[0]}: {name} is already quantized, to {held}, and its Q/DQ "
            "nodes decide. Drop the flag, or start from the float model."
        )
    blocks = {node.attrs.get("block_size") for node in filter(is_dq, model.standard.nodes)}
    if options.block_size is not None and options.block_size not in blocks:
        warn(f"--block-size is not used: {name} has blocks of its own.")


def format_flags(formats: Sequence[str]) -> str:
    ours = (each.name for each in (INT8, FP8, INT4))
    return " or ".join(f"--{name}" for name in ours if name in formats)
