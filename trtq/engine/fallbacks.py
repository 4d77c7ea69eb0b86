"""What `build` tries when TensorRT refuses the quantized model and takes the float one.

The rungs are failures that users have reported of mainline TensorRT, with their ways out: weights
as floats behind Q and DQ; FP32 scales as well; and the layer that the error names, in float.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from trtq.errors import BuildError
from trtq.graph.ir import Graph, producers
from trtq.graph.quantizers import is_dq, is_q
from trtq.passes.normalize.widen_floats import widen_floats
from trtq.passes.requantize.other_formats import strip_other_formats
from trtq.pipeline.prepare import Prepared, lowered
from trtq.plan.attention import Block, attention_blocks
from trtq.plan.placement import residual_adds
from trtq.plan.plan import AS_WRITTEN, Plan
from trtq.results import Fallback
from trtq.system.progress import log

Built = TypeVar("Built")


def with_fallback(usual: Prepared, fallback: Fallback) -> Prepared:
    """`usual`, lowered again. Its accuracy is still that of `usual`."""
    if fallback == Fallback():
        return usual
    target = usual.plan.target.in_form(
        qdq_weights=fallback.qdq_weights, fp32_scales=fallback.fp32_scales
    )
    source, plan = _in_float(usual, fallback.float_nodes)
    again = lowered(source, replace(usual.planned, plan=plan), usual.profiles, target)
    return replace(again, planned=usual.planned, accuracy=usual.accuracy)


def in_fp32(usual: Prepared) -> Prepared:
    """The model with no quantization and no FP16, but rewritten for its parser as `usual` is."""
    source, plan = _in_float(usual, _quantized_nodes(usual))
    plan = replace(plan, remainder="fp32", recovery=())
    target = usual.plan.target.in_form(qdq_weights=False, fp32_scales=True)
    return lowered(source, replace(usual.planned, plan=plan), usual.profiles, target)


def climb(
    usual: Prepared, failed: Fallback, error: BuildError, build: Callable[[Prepared], Built]
) -> tuple[Fallback, Prepared, Built]:
    """The first fallback that builds, after the one that `failed` with `error`."""
    tried = {failed: (with_fallback(usual, failed), error)}
    floats = failed.float_nodes
    while True:
        named: Sequence[str] = ()
        for fallback in _forms(usual, floats):
            if fallback not in tried:
                log.info("TensorRT refused the model. Trying %s", str(fallback))
                prepared = with_fallback(usual, fallback)
                try:
                    return fallback, prepared, build(prepared)
                except BuildError as refusal:
                    log.debug("%s", refusal)
                    tried[fallback] = prepared, refusal
            named = named or _nodes_named(*tried[fallback])
            if named and floats:
                break  # the other forms did not help the first layer that was named
        if not named:
            raise _exhausted(error, [each for each in tried if each != failed])
        floats = (*floats, *named)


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


def _in_float(usual: Prepared, nodes: Sequence[str]) -> tuple[Graph, Plan]:
    """The graph changes too where a model came with Q/DQ that stayed in it as nodes."""
    plan = _without(usual, nodes)
    kept = {
        name: each.in_float(f"TensorRT refused it in {each.precision.upper()}", kept_format=None)
        for name, each in plan.layers.items()
        if each.kept_format and name in nodes
    }
    if not kept:
        return usual.source, plan
    kept = {
        name: replace(each, float_type=plan.layers[name].float_type) for name, each in kept.items()
    }
    source = usual.source.clone()
    strip_other_formats(source, kept)
    return source, plan.with_layers(kept)


def _without(usual: Prepared, nodes: Sequence[str]) -> Plan:
    """The plan with no pair on the inputs of `nodes`, nor on the residual Adds that follow them.

    An attention block fuses only whole, so both products go with either, or with its projection.
    """
    plan = usual.plan.choices
    reasons = dict.fromkeys(nodes, f"TensorRT refused it in {plan.format}")
    for block in _blocks(usual):
        refused = [name for name in (*block.products, block.projection) if name in nodes]
        for name in block.products if refused else ():
            reasons.setdefault(name, f"its attention block cannot fuse with {refused[0]} in float")
    layers = [name for name in plan.quantized_layers if name in reasons]
    gone = {*reasons, *residual_adds(usual.source, layers)}
    return replace(
        plan.with_layers({name: plan.layers[name].in_float(reasons[name]) for name in layers}),
        residuals=tuple(name for name in plan.residuals if name not in gone),
        model_pairs=tuple(pair for pair in plan.model_pairs if pair.node not in gone),
    )


def _blocks(usual: Prepared) -> list[Block]:
    """A projection is known by its FP32 weight, and a quantized model may have come in FP16."""
    graph = usual.source
    if usual.plan.choices.remainder == AS_WRITTEN:
        graph = graph.clone()
        widen_floats(graph)
    return attention_blocks(graph)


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
