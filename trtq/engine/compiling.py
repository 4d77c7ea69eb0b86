"""Hand a prepared graph to TensorRT, and say what became of it."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from pathlib import Path

from trtq.engine.serving.ultralytics import engine_header
from trtq.engine.tensorrt.build.builder import (
    BuildRequest,
    Compiled,
    ImplicitCalibration,
    build_engine,
)
from trtq.engine.tensorrt.compat import Backend
from trtq.graph.body_work import macs_in_bodies
from trtq.graph.branches import scopes_of
from trtq.graph.ir import CAPTURES, Graph
from trtq.graph.operators import LAYER_OPS
from trtq.graph.quantizers import formats_in
from trtq.graph.save import save_graph
from trtq.graph.signature import Profile
from trtq.graph.types import shapes_for_inputs, static_shapes
from trtq.graph.work import count_macs, does_work
from trtq.passes.lower.interface import preprocessing_nodes, with_interface
from trtq.passes.lower.pin_size_inputs import with_pinned_sizes
from trtq.pipeline.job import BuildJob
from trtq.pipeline.prepare import Prepared
from trtq.pipeline.request import any_samples, size_inputs
from trtq.results import FLOAT_PRECISIONS, Layer
from trtq.samples import profile
from trtq.system.progress import warn

_NAMES_SHOWN = 5


def compile_engine(
    job: BuildJob,
    prepared: Prepared,
    *,
    backend: Backend,
    precision: str,
    scratch: Path,
    engine: Path,
) -> Compiled:
    """Write `engine`. The ONNX file that TensorRT reads goes in the folder `scratch`."""
    model, request, options = job.model, job.request, job.options
    implicit, onnx = options.implicit and precision == "int8", scratch / "model.onnx"
    values, interface = shape_values(job), prepared.interface
    graph = with_pinned_sizes(prepared.graph, request.profiles, values)
    if precision == "fp32" and not prepared.plan.target.strongly_typed:
        interface = replace(interface, fp16=())  # only a trial gets here, and FP16 would fail it
    save_graph(with_interface(graph, interface), onnx)
    with contextlib.ExitStack() as stack:
        calibration = None
        if implicit and request.table:
            calibration = ImplicitCalibration(model.source, table=request.table)
        elif implicit:
            samples = stack.enter_context(any_samples(model.source, request))
            calibration = ImplicitCalibration(model.source, samples)
        build = BuildRequest(
            onnx=onnx,
            output=engine,
            backend=backend,
            profiles=interface.profiles(request.profiles),
            options=replace(options, implicit=implicit, as_table=False, calib=None),
            precision=precision,
            remainder=prepared.plan.choices.remainder,
            formats=formats_in(graph),
            fp32_nodes=(*preprocessing_nodes(graph, interface), *prepared.fp32_nodes),
            fp16_nodes=prepared.fp16_nodes if precision == "int8" else (),
            scales=prepared.table if precision == "int8" else None,
            calibration=calibration,
            timing_cache=options.timing_cache or _default_timing_cache(backend),
            shape_values=values,
            header=engine_header(model.source, options, request.profiles),
            other_macs=_other_macs(prepared.variant.source, request.profile),
            sampled_macs={
                name: layer.macs
                for name, layer in prepared.plan.choices.layers.items()
                if layer.macs is not None
            },
            idle_nodes=_idle_nodes(prepared),
        )
        compiled = build_engine(build)
    for warning in compiled.warnings:
        warn(warning)
    return compiled


def as_compiled(layers: tuple[Layer, ...], compiled: Compiled) -> tuple[Layer, ...]:
    return tuple(
        replace(x, compiled=compiled.precisions.get(x.name), macs=compiled.macs.get(x.name, x.macs))
        for x in layers
    )


def warn_of_overruled_layers(layers: tuple[Layer, ...], backend: Backend) -> None:
    differing = [x for x in layers if x.compiled not in (None, x.precision)]
    if not differing:
        return
    shown = [f"{x.name} ({x.compiled}, not {x.precision})" for x in differing[:_NAMES_SHOWN]]
    more = f" and {len(differing) - len(shown)} more" if len(differing) > len(shown) else ""
    cost = ""
    if any(x.precision in ("int4", "fp4") and x.compiled in FLOAT_PRECISIONS for x in differing):
        cost = " It expands their four-bit weights to float, which takes that memory as well."
    warn(f"{backend} runs some layers otherwise than planned: {', '.join(shown)}{more}.{cost}")


def _idle_nodes(prepared: Prepared) -> frozenset[str]:
    scopes, plan = scopes_of(prepared.variant.source)[0], prepared.plan.choices
    uncounted = (name for name, layer in plan.layers.items() if not layer.macs)
    return frozenset(name for name in uncounted if scopes.get(name) and name in plan.fp32)


def _other_macs(graph: Graph, ranges: Profile) -> dict[str, int | None]:
    """Of Einsums, recurrent layers and the layers in bodies, at the opt shape."""
    nodes = [node for node in graph.nodes if does_work(node) and node.op not in LAYER_OPS]
    if not nodes and not any(CAPTURES in node.attrs for node in graph.nodes):
        return {}
    inputs = {tensor.name for tensor in graph.inputs}
    fixed = {name: shape for name, shape in static_shapes(graph).items() if name in inputs}
    opt = {name: shapes.opt for name, shapes in ranges.items()}
    shapes = shapes_for_inputs(graph, fixed | opt)
    return {node.name: count_macs(node, shapes) for node in nodes} | macs_in_bodies(graph, shapes)


def shape_values(job: BuildJob) -> Profile:
    request, inputs = job.request, size_inputs(job.model)
    if request.origin:
        return request.origin.values
    if not inputs:
        return {}
    with any_samples(job.model.source, request) as samples:
        return profile.seen_values(inputs, samples)


def _default_timing_cache(backend: Backend) -> Path | None:
    """With the user's other caches: it belongs to the machine, not to a project."""
    if not backend.has_timing_cache:
        return None
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "trtq")
        folder.mkdir(parents=True, exist_ok=True)
        return folder / f"timing-{backend.version}.cache"
    return None
