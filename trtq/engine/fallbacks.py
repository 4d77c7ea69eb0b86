"""What `build` tries when TensorRT refuses the quantized model and takes the float one.

The steps are failures that users have reported of mainline TensorRT, with their ways out: weights
as floats behind Q and DQ; FP32 scales as well; and the layer that the error names, in float. If the
error is that FP8 and INT8 are mixed, the layers of one of them go to float at once.

A layer that TensorRT accepts and runs in float takes the same steps, since its pairs then cost time
and accuracy for nothing.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from trtq.accuracy.evaluate.variant import Variant
from trtq.accuracy.guard.hold import hold
from trtq.engine.tensorrt.build.builder import Compiled
from trtq.errors import BuildError, CheckError
from trtq.graph.ir import producers
from trtq.graph.quantizers import is_dq, is_q
from trtq.pipeline.job import Job
from trtq.pipeline.prepare import Prepared, lowered, measured
from trtq.pipeline.variants import with_floats
from trtq.plan.unmixed import in_the_other_format
from trtq.results import FLOAT_PRECISIONS, Fallback
from trtq.system.progress import log

Built = TypeVar("Built")
_MIXED = "INT8 and FP8 mixed precision"


def with_fallback(job: Job, usual: Prepared, fallback: Fallback) -> Prepared:
    """`usual` in that form, held to the goals anew."""
    if fallback == Fallback():
        return usual
    target = usual.variant.target.in_form(
        qdq_weights=fallback.qdq_weights, fp32_scales=fallback.fp32_scales
    )
    variant = replace(
        _in_float(usual.variant, fallback.float_nodes, fallback.overruled), target=target
    )
    subject = f"the model with {fallback}"
    variant = hold(variant, job.evaluator, f"Measuring {subject}")
    prepared = replace(lowered(job, usual.planned, variant), findings=usual.findings)
    return measured(job, prepared, subject)


def in_fp32(job: Job, usual: Prepared) -> Prepared:
    """The model with no quantization and no FP16, but rewritten for its parser as `usual` is."""
    variant = _in_float(usual.variant, _quantized_nodes(usual))
    plan = replace(variant.plan, remainder="fp32", recovery=())
    target = variant.target.in_form(qdq_weights=False, fp32_scales=True)
    return lowered(job, usual.planned, replace(variant, plan=plan, target=target))


def climb(
    job: Job,
    usual: Prepared,
    failed: Fallback,
    error: BuildError,
    build: Callable[[Prepared], Built],
) -> tuple[Fallback, Prepared, Built]:
    """The first fallback that builds, after the one that `failed` with `error`."""
    tried = {failed: (with_fallback(job, usual, failed), error)}
    floats = failed.float_nodes
    while True:
        named: Sequence[str] = ()
        for fallback in _forms(usual, floats):
            if fallback not in tried:
                log.info("TensorRT refused the model. Trying %s", str(fallback))
                prepared = with_fallback(job, usual, fallback)
                try:
                    return fallback, prepared, build(prepared)
                except BuildError as refusal:
                    log.debug("%s", refusal)
                    tried[fallback] = prepared, refusal
            if mixed := _mixed_in(*tried[fallback]):
                named = mixed
                break  # no other form helps
            named = named or _nodes_named(*tried[fallback])
            if named and floats:
                break  # the other forms did not help the first layer that was named
        if not named:
            raise _exhausted(error, [each for each in tried if each != failed])
        floats = (*floats, *named)


def overruled(prepared: Prepared, compiled: Compiled) -> list[str]:
    """The layers of trtq's own choice that run in float. Four-bit weights still save their room."""
    if prepared.table is not None:
        return []
    return [
        name
        for name, decision in prepared.plan.choices.layers.items()
        if decision.activations and compiled.precisions.get(name) in FLOAT_PRECISIONS
        if not decision.pinned
    ]


def as_the_compiler_runs_it(
    job: Job, usual: Prepared, first: Compiled, build: Callable[[Prepared], Compiled]
) -> tuple[Fallback, Prepared, Compiled]:
    """Q+DQ weights for as many of the `overruled` layers as that wins back, and float for the rest.
    The result is the last that was built."""
    last, lost = (Fallback(), usual, first), overruled(usual, first)

    def attempt(fallback: Fallback) -> tuple[Fallback, Prepared, Compiled]:
        log.info("TensorRT runs %r in float. Trying %s", lost[0], str(fallback))
        try:
            prepared = with_fallback(job, usual, fallback)
            return fallback, prepared, build(prepared)
        except (BuildError, CheckError) as error:
            log.debug("%s", error)
            return last

    base, layers = Fallback(overruled=True), usual.plan.choices.layers
    products = {name for name in lost if layers[name].weight and "Conv" not in layers[name].op}
    if products - usual.plan.float_weights:
        last = attempt(replace(base, qdq_weights=True))
        if len(still_lost := overruled(*last[1:])) < len(lost):
            base, lost = last[0], still_lost
    return attempt(replace(base, float_nodes=tuple(lost))) if lost else last


def _forms(usual: Prepared, floats: tuple[str, ...]) -> Iterator[Fallback]:
    """Each keeps what the one before it changed. One that would change nothing is left out."""
    plan, fallback = usual.plan, Fallback(float_nodes=floats)
    yield fallback
    if plan.target.takes_quantized_constants and plan.weight_pairs:
        fallback = replace(fallback, qdq_weights=True)
        yield fallback
    if any(node.inputs[1].dtype != "float32" for node in filter(is_dq, usual.graph.nodes)):
        yield replace(fallback, fp32_scales=True)


def _quantized_nodes(prepared: Prepared) -> list[str]:
    pairs = (*prepared.plan.activation_pairs, *prepared.plan.weight_pairs)
    kept = [name for name, each in prepared.plan.choices.layers.items() if each.kept_format]
    return list(dict.fromkeys([*(pair.node for pair in pairs), *kept]))


def _in_float(variant: Variant, nodes: Sequence[str], is_overruled: bool = False) -> Variant:
    plan, reasons = variant.plan, {}
    for name in nodes:
        precision = plan.layers[name].precision if name in plan.layers else plan.format.name
        reasons[name] = (
            f"TensorRT {'does not run' if is_overruled else 'refused'} it in {precision.upper()}"
        )
    return with_floats(variant, reasons)


def _mixed_in(prepared: Prepared, error: BuildError) -> list[str]:
    """The nodes of one format, if the error is about the mix. It names none."""
    if _MIXED not in error.problem:
        return []
    variant = prepared.variant
    target = replace(variant.target, mixes_fp8_with_int8=False)
    return list(in_the_other_format(variant.source, variant.plan, target))


def _nodes_named(prepared: Prepared, error: BuildError) -> list[str]:
    """The quantized nodes in TensorRT's message; or else those whose Q or DQ is in it.

    A fused layer is called after its parts, as in "weight + conv + PWN(relu)".
    """
    message, nodes = error.problem, prepared.graph.by_name()
    quantized = [name for name in _quantized_nodes(prepared) if name in nodes]
    if named := [name for name in quantized if _mentions(message, name)]:
        return named
    for name in quantized:
        dequantizers = list(filter(is_dq, producers(nodes[name])))
        quantizers = [q for dq in dequantizers for q in filter(is_q, producers(dq))]
        if any(_mentions(message, node.name) for node in (*dequantizers, *quantizers)):
            named.append(name)
    return named


def _mentions(message: str, name: str) -> bool:
    """As a whole name: "conv" is not in "conv_1", "block/conv" or "conv.weight"."""
    return bool(re.search(rf"(?<![\w/])(?<!\w\.){re.escape(name)}(?![\w/]|\.\w)", message))


def _exhausted(error: BuildError, tried: Sequence[Fallback]) -> BuildError:
    also = f" It also refuses: {'; '.join(map(str, tried))}." if tried else ""
    return BuildError(
        str(error),
        f"The float model builds.{also} Try --remainder fp32, --exclude for the layers "
        "that you suspect, --fp16 or another format, or another TensorRT version.",
    )
