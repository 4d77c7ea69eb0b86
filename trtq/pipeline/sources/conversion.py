"""A model's own Q/DQ nodes as its float twin and a pinned plan, converted where TensorRT cannot
take them. Those are lowered, guarded and cached as any others are."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from trtq.accuracy.calibration.collect import Wanted, collect
from trtq.accuracy.calibration.observe import observe, stats_from_the_graph_alone
from trtq.accuracy.calibration.stats import CalibrationStats
from trtq.accuracy.calibration.thresholds import refitted_step
from trtq.accuracy.evaluate.evaluator import Evaluator
from trtq.accuracy.evaluate.judge import Judge
from trtq.errors import InputError
from trtq.graph.convert import rewrite_bodies
from trtq.graph.ir import Graph
from trtq.graph.layers import layer_macs
from trtq.graph.quantizers import is_dq, is_q, other_format
from trtq.graph.types import infer_types, shapes_for_inputs, static_shapes
from trtq.graph.work import does_work
from trtq.ort.runtime import RunError
from trtq.passes.checks.dialects import beyond_simulation, with_stand_ins
from trtq.passes.lower.qdq_to_dq import fold_everywhere
from trtq.passes.normalize.widen_floats import widen_floats
from trtq.passes.requantize.repair import Repairs, repair
from trtq.passes.requantize.strip import Grid
from trtq.passes.requantize.twin import decisions_in, lift_pairs
from trtq.pipeline.sources.planned import Planned, Source
from trtq.plan.plan import AS_WRITTEN, Plan
from trtq.results import Calibration
from trtq.samples.split import split_runs
from trtq.system.progress import warn
from trtq.targets.target import Target

_CLEARLY_DB = 3.0  # made-up samples are a rough guide, and the right reading gains 6 dB or more


def plan_from_model(
    model: Graph,
    digest: str,
    evaluator: Evaluator,
    *,
    remainder: str,
    target: Target,
    cached: CalibrationStats | None,
    keep_lone_weights: bool = False,
    in_int4: Collection[str] | None = None,
) -> Planned:
    """The evaluator's samples refit the ranges that have to change. If they are made up, `cached`
    statistics do."""
    samples, shapes, device = evaluator.samples, evaluator.shapes, evaluator.goals.criteria.device
    assert samples is not None
    _require_fp8(model, target)
    runs = split_runs(samples).fitted
    histograms = dict(cached.histograms) if cached else {}

    def refit(graph: Graph, grids: Mapping[str, Grid]) -> dict[str, float]:
        if shapes and not samples.is_synthetic:
            observed = collect(graph, samples, runs, shapes, Wanted(tensors=list(grids)), device)
            histograms.update(observed.histograms)
        return {
            name: refitted_step(histograms[name], grid.step, grid.reach)
            for name, grid in grids.items()
            if name in histograms and histograms[name].largest
        }

    def repaired(*, may_guess: bool) -> tuple[Graph, Repairs]:
        graph = model.clone()
        if remainder != AS_WRITTEN or not target.strongly_typed:
            widen_floats(graph)
        return graph, repair(
            graph,
            target,
            refit,
            may_guess=may_guess,
            keep_lone_weights=keep_lone_weights,
            in_int4=in_int4,
        )

    twin, repairs = repaired(may_guess=True)
    if repairs.guessed_seven_bits:
        other = repaired(may_guess=False)
        if shapes and _is_clearly_closer(other[0], twin, evaluator.judge()):
            twin, repairs = other
        else:
            warn(
                "the model looks like a 7-bit fbgemm export, so its activations keep their steps "
                "and are clipped at 127 of them. Samples in --calib would settle that."
            )
    notes = repairs.notes
    if rewrite_bodies(twin, lambda body: len(repair(body, target, may_guess=False).notes)):
        notes += ("Q/DQ repaired inside subgraphs",)
    infer_types(twin)
    known = {**static_shapes(twin), **shapes}
    if beyond_simulation(twin):
        inputs = {name: values.shape for name, values in samples[0].items()}
        known |= shapes_for_inputs(with_stand_ins(twin), inputs)
    layers = decisions_in(twin, layer_macs(twin, known))
    if remainder == "fp16":
        layers = {name: replace(each, float_type="fp16") for name, each in layers.items()}
    pairs = lift_pairs(twin)
    if target.takes_quantized_constants:
        fold_everywhere(twin)  # the pairs that stayed

    stats = CalibrationStats()
    if remainder == "fp16" or not target.strongly_typed:
        if cached and cached.peaks:
            stats = cached
        elif shapes:
            stats = observe(twin, samples, range(len(samples)), shapes, device=device)
        else:
            stats = stats_from_the_graph_alone(twin)
    plan = Plan(
        model=digest,
        method="model",
        remainder=remainder,
        layers=layers,
        model_pairs=pairs,
        fp32=_with_their_pairs(twin, stats.fp32),
    )
    provenance = Calibration(source=Source.MODEL.value, recovery=notes)
    stats = replace(stats, histograms=histograms)
    return Planned(graph=twin, plan=plan, provenance=provenance, stats=stats)


def _require_fp8(model: Graph, target: Target) -> None:
    """Integer codes can be rewritten for any target, and floating-point ones cannot."""
    if "float8_e4m3fn" in target.types:
        return
    for node in filter(does_work, model.nodes):
        for name in {other_format(tensor) for tensor in node.inputs[:2]} & {"fp8", "fp4"}:
            raise InputError(
                f"layer {node.name!r} is {str(name).upper()}, which {target.title} lacks. Use "
                "--target trt10, or start from the float model."
            )


def _is_clearly_closer(first: Graph, second: Graph, judge: Judge) -> bool:
    """Whether the `first` reading of the model simulates much closer to it than the `second`."""
    figures = []
    for reading, bits in (first, 8), (second, 7):
        infer_types(reading)
        try:
            figures.append(judge.simulate(reading, f"Trying {bits}-bit ranges").sqnr_db or 0.0)
        except RunError:
            return False
    return figures[0] > figures[1] + _CLEARLY_DB


def _with_their_pairs(twin: Graph, fp32: Mapping[str, str]) -> dict[str, str]:
    """A layer and the Q/DQ nodes that stayed beside it must have one type, so each FP32 one takes
    the others along."""
    found, nodes = dict(fp32), twin.by_name()
    stack = [nodes[name] for name in found if name in nodes]
    while stack:
        node = stack.pop()
        makers = [maker for tensor in node.inputs for maker in tensor.inputs]
        neighbours = [maker for maker in makers if is_q(maker) or is_dq(maker)]
        if is_q(node) or is_dq(node):
            neighbours += node.outputs[0].outputs
        for neighbour in neighbours:
            if neighbour.name not in found:
                found[neighbour.name] = f"it must have the type of {node.name!r}"
                stack.append(neighbour)
    return found
