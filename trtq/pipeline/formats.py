"""Before the long work: the formats that a result will hold, and what must be able to run them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from trtq.errors import InputError
from trtq.graph.ir import Graph
from trtq.graph.quantizers import Quantizer, axes_needed, formats_in, is_dq
from trtq.graph.source import ModelSource
from trtq.options import QuantizeOptions
from trtq.passes.requantize.repair import repair
from trtq.passes.requantize.strip import without_quantization
from trtq.pipeline.model import Model, load_model
from trtq.store.plan_file import read_plan
from trtq.system.files import is_device
from trtq.system.progress import warn
from trtq.targets.format_support import SUPPORT
from trtq.targets.formats import FP8, INT4, INT8
from trtq.targets.target import Target

OptionsT = TypeVar("OptionsT", bound=QuantizeOptions)


def model_as_asked(source: ModelSource, options: QuantizeOptions, target: Target) -> Model:
    """The model. If INT4 is asked for, and most of its own four-bit weights cannot stay so, it is
    taken for a float model with those weights."""
    model = load_model(source)
    if not _blocked_weights(model.standard):
        return model
    if options.plan is not None and not is_device(options.plan):
        is_refitted = read_plan(options.plan, source).format is INT4
    else:
        is_refitted = options.int4 and not _stays_int4(model, options, target)
    if not is_refitted:
        return model
    if formats_in(model.standard) != (INT4.name,):
        raise InputError(
            f"--int4: {target.title} cannot take the four-bit weights of {source.name}, and its "
            "other Q/DQ rule out fitting them anew. Drop the flag, or start from the float model."
        )
    warn(
        f"{target.title} takes INT4 only in whole blocks with no zero point, so the four-bit "
        f"weights of {source.name} are fitted anew, as a float model's are."
    )
    return replace(model, standard=without_quantization(model.standard), is_quantized=False)


def asked_in_int4(model: Model, options: QuantizeOptions) -> list[str] | None:
    """The layers of a quantized model whose weights are to stay INT4. None: those that can."""
    if options.int4:
        return [node.name for node in model.standard.nodes]
    return [] if leaves_int4(model, options) else None


def leaves_int4(model: Model, options: QuantizeOptions) -> bool:
    """Whether INT8 is asked of layers that came with INT4 weights."""
    layers = (axes_needed(dq.node, len(dq.weight_shape)) for dq in _blocked_weights(model.standard))
    return options.format == INT8.name and any(map(list, layers))


def _blocked_weights(graph: Graph) -> list[Quantizer]:
    """The DQ nodes of those in four bits."""
    blocked = (dq for dq in map(Quantizer, filter(is_dq, graph.nodes)) if dq.is_blocked)
    return [dq for dq in blocked if "int4" in dq.code_type.name and dq.constant is not None]


def _stays_int4(model: Model, options: QuantizeOptions, target: Target) -> bool:
    def size(graph: Graph) -> int:
        return sum(math.prod(dq.weight_shape) for dq in _blocked_weights(graph))

    return 2 * size(_repaired(model, options, target)) > size(model.standard)


def _repaired(model: Model, options: QuantizeOptions, target: Target) -> Graph:
    graph = model.standard.clone()
    repair(graph, target, may_guess=False, in_int4=asked_in_int4(model, options))
    return graph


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
        own = formats_in(_repaired(model, options, target))
        if options.format == INT8.name:  # a table may stay INT4
            own = (INT8.name, *(name for name in own if name != INT8.name))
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
    """Of a quantized model. --int8 builds any, as it does in trtexec, or makes INT4 layers INT8."""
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
