"""Scales from samples: calibrate, recover, guard. What the cache holds for them is not redone."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trtq.accuracy.calibration.observe import observe
from trtq.accuracy.calibration.stats import CalibrationStats
from trtq.accuracy.evaluate.judge import Judge
from trtq.accuracy.guard import search
from trtq.accuracy.guard.costs import sparing_costs
from trtq.accuracy.guard.focus import focused, unfocused
from trtq.accuracy.guard.fused_attention import with_fused_attention
from trtq.accuracy.guard.guard import NOISE_DB, Measured
from trtq.accuracy.recover.channels import channel_axes
from trtq.accuracy.recover.draft import draft_plan, residual_noise, warn_if_mixed_blindly
from trtq.accuracy.recover.recovery import recover
from trtq.errors import InputError
from trtq.graph.ir import Graph
from trtq.graph.signature import Shape
from trtq.ort.survey import require_runnable, tensor_shapes, unseen_nodes, untaken_nodes
from trtq.passes.lower.lowering import lower
from trtq.pipeline.sources.cache import check_stats, warn_of_few_samples
from trtq.pipeline.sources.guarding import Goals, simulating_guard
from trtq.pipeline.sources.planned import Planned, Source, provenance
from trtq.pipeline.sources.variants import measure_variants
from trtq.plan.attention import Block, Tokens, attention_blocks, fusable_blocks, surveyed
from trtq.plan.complete import complete
from trtq.plan.overrides import checked_against, starting_decisions
from trtq.plan.placement import candidate_edges, edge_tensors, quantized_edges
from trtq.plan.plan import Decision, Plan
from trtq.plan.precision import tensors_to_watch
from trtq.plan.protection import protected, without_unseen
from trtq.plan.settings import PlanSettings
from trtq.results import Accuracy
from trtq.samples.split import Split, split_runs
from trtq.samples.store import Samples
from trtq.store.cache import Cached, Origin
from trtq.system.progress import log, warn
from trtq.targets.target import DEFAULT_TARGET, Target
from trtq.version import __version__

_MOST_EXCESS_NOISE = 2.5  # measured over predicted: 4 dB


def plan_from_data(
    graph: Graph,
    digest: str,
    samples: Samples,
    origin: Origin,
    settings: PlanSettings,
    goals: Goals,
    *,
    cached: Cached | None = None,
    given: Plan | None = None,
    choices: Plan | None = None,
    own: Plan | None = None,
    target: Target = DEFAULT_TARGET,
) -> Planned:
    """`given` is a plan of the user's, which the samples then only measure. `choices` is one with
    no ranges, which they complete. `own` has the pairs that the model came with, for `target`."""
    require_runnable(graph)
    warn_of_few_samples(samples.distinct)
    device, split = origin.device, split_runs(samples)
    unseen = unseen_nodes(
        graph, samples, range(len(samples)) if settings.fast else split.fitted, device
    )
    start = given or choices or own
    decisions = start.layers if start else starting_decisions(graph, settings)
    if not given:
        _warn_of_unseen_layers(decisions, unseen)
        decisions = without_unseen(decisions, unseen)
    kept = start.model_pairs if start else ()
    survey = functools.cache(lambda: tensor_shapes(graph, samples, device))
    blocks: dict[Block, Tokens] = {}
    format = settings.main_format
    if not (start or settings.fast or format.is_for_weights_alone) and attention_blocks(graph):
        blocks = fusable_blocks(graph, survey(), format)
    products = {name for block in blocks for name in block.products}
    edges = [e for e in candidate_edges(graph, decisions, kept, products) if e.node not in unseen]
    stats = _reusable_stats(graph, cached, origin, settings, edge_tensors(edges))

    def draft(stats: CalibrationStats) -> Plan:
        if given:
            return given
        if choices:
            plan = _refitted(graph, replace(choices, layers=decisions), stats, settings)
        else:
            placed = protected(decisions, stats.macs, stats.exact_layers)
            plan = draft_plan(graph, digest, stats, placed, settings)
        residuals = tuple(name for name in plan.residuals if name not in unseen)
        plan = replace(plan, residuals=residuals, fp32=plan.fp32 | unseen)
        return _with_own_pairs(plan, own) if own else plan

    def planned(plan: Plan, stats: CalibrationStats, accuracy: Accuracy) -> Planned:
        source = provenance(Source.DATA, origin, plan.method)
        return Planned(plan=plan, provenance=source, stats=stats, accuracy=accuracy)

    if stats and cached and _was_measured_alike(cached, origin, settings):
        plan = checked_against(graph, cached.entry.plan, f"the cache entry {cached.path}")
        for warning in cached.entry.warnings:
            warn(warning)
        return planned(replace(plan, model=digest), stats, cached.entry.accuracy)

    shapes = survey()
    if settings.fast:
        if stats is None:
            axes = channel_axes(graph, edges, shapes)
            stats = observe(graph, samples, range(len(samples)), shapes, axes=axes, device=device)
        warn_if_mixed_blindly(settings)
        return planned(draft(stats), stats, Accuracy())

    is_needed = stats is None and split.held_out
    watched = [*tensors_to_watch(graph), *edge_tensors(edges)] if is_needed else []
    with Judge(
        graph,
        samples,
        split.judged,
        shapes,
        goals.criteria,
        held_out=split.held_out,
        watched=watched,
    ) as judge:
        guard, plain = simulating_guard(graph, judge, goals, target), None
        if stats is None:
            plain, stats = recover(
                graph,
                samples,
                split.fitted,
                settings=settings,
                decisions=decisions,
                output_weights=judge.weights,
                edges=edges,
                shapes=shapes,
                device=device,
                kept=kept,
                known_peaks=judge.peaks,
            )
        best = guard.measure(draft(stats))
        if _is_far_below_its_prediction(best) and not given:
            best = guard.widen(best)
        if plain and not given and _is_far_below_its_prediction(best):
            noise = {name: each.noise or 0.0 for name, each in best.plan.layers.items()}
            # The layers are still ranked by their predicted noise.
            plain = replace(plain, weight_noise=noise, suspects=stats.suspects)
            simpler = replace(draft(plain), fp32=best.plan.fp32)
            measured = guard.measure(simpler, "Trying without recovery")
            if measured.sqnr_db > best.sqnr_db + NOISE_DB:
                best, stats = measured, plain
        if not given and _is_far_below_its_prediction(best):
            best = guard.loosen(best)
        costs = sparing_costs(graph, best.plan, shapes)
        spared = guard.spare(best, residual_noise(stats, best.plan), costs)
        start_of_search = focused(
            graph,
            spared,
            goals.floor_db,
            samples,
            split.fitted,
            shapes=shapes,
            weights=judge.weights,
            device=device,
        )
        held = unfocused(guard.hold(start_of_search, costs), spared)
        best = with_fused_attention(graph, held, blocks, guard, residual_noise(stats, held.plan))
        inputs = {name: values.shape for name, values in samples[0].items()}
        stats = replace(
            stats,
            variants=() if given or choices else measure_variants(graph, best.plan, guard, held),
            attention=None if best is held else surveyed(blocks.values(), inputs),
        )
    suspects = [run for run in stats.suspects if run not in split.judged and run < len(samples)]
    accuracy = _with_suspects(best, graph, samples, sorted(suspects), shapes, goals, target)
    _warn_of_unjudged_branches(graph, samples, split, best.plan, device)
    return planned(best.plan, stats, accuracy)


def _warn_of_unseen_layers(decisions: Mapping[str, Decision], unseen: Mapping[str, str]) -> None:
    by_reason: dict[str, list[str]] = {}
    for name, decision in decisions.items():
        if name in unseen and not decision.from_model:
            by_reason.setdefault(unseen[name], []).append(name)
    for reason, (first, *others) in by_reason.items():
        more = f" So do {len(others)} more." if others else ""
        warn(f"layer {first!r} stays FP32: {reason}.{more}")


def _warn_of_unjudged_branches(
    graph: Graph, samples: Samples, split: Split, plan: Plan, device: str
) -> None:
    unjudged = untaken_nodes(graph, samples, split.judged, device)
    for name in [name for name in plan.quantized_layers if name in unjudged][:1]:
        warn(
            f"the accuracy figure leaves out layer {name!r} and its branch, which none of the "
            "judged samples takes. Give more samples that take it."
        )


def _with_own_pairs(plan: Plan, own: Plan) -> Plan:
    """A layer that ends up in float loses the one pair that it came with."""
    floats = {name for name, each in plan.layers.items() if not each.is_quantized}
    pairs = tuple(pair for pair in own.model_pairs if pair.node not in floats)
    return replace(plan, method=own.method, model_pairs=pairs, fp32=plan.fp32 | own.fp32)


def _refitted(graph: Graph, choices: Plan, stats: CalibrationStats, settings: PlanSettings) -> Plan:
    settings = replace(settings, method=choices.method, remainder=choices.remainder)
    settings = replace(settings, format=choices.format.name, block_size=choices.block_size)
    plan = draft_plan(graph, choices.model, stats, choices.layers, settings)
    ranges = plan.ranges
    adds = [e.node for e in quantized_edges(graph, (), choices.residuals) if e.tensor in ranges]
    return replace(plan, residuals=tuple(adds), fp32=plan.fp32 | choices.fp32)


def _with_suspects(
    measured: Measured,
    graph: Graph,
    samples: Samples,
    runs: Sequence[int],
    shapes: Mapping[str, Shape],
    goals: Goals,
    target: Target,
) -> Accuracy:
    """The worst sample is seldom among those held out, so the likeliest of the others are tried."""
    accuracy = measured.accuracy
    if not runs or accuracy.worst_sample_db is None:
        return accuracy
    candidate = lower(graph, complete(graph, measured.plan, target))
    criteria = replace(goals.criteria, task=None, is_required=False)
    with Judge(graph, samples, runs, shapes, criteria) as judge:
        found = judge.simulate(candidate, "Trying the most fragile samples")
    if found.worst_sample_db is None or found.worst_sample_db >= accuracy.worst_sample_db:
        return accuracy
    return replace(accuracy, worst_sample_db=found.worst_sample_db, worst_sample=found.worst_sample)


def _was_measured_alike(cached: Cached, origin: Origin, settings: PlanSettings) -> bool:
    """A metric may have data of its own, and the worst sample is named by its place."""
    entry = cached.entry
    return entry.settings == settings and not settings.metric and entry.origin.names == origin.names


def _reusable_stats(
    graph: Graph,
    cached: Cached | None,
    origin: Origin,
    settings: PlanSettings,
    tensors: Sequence[str],
) -> CalibrationStats | None:
    """The cache's, if this run would gather the same."""

    def gathered_by(origin: Origin, settings: PlanSettings) -> tuple[object, ...]:
        how = settings.fast, settings.disabled, settings.custom_ops
        return origin.digest, origin.device, how, settings.full_format

    if cached is None or cached.entry.trtq_version != __version__:
        return None
    entry = cached.entry
    same_way = gathered_by(entry.origin, entry.settings) == gathered_by(origin, settings)
    if not same_way or list(entry.stats.histograms) != tensors:
        return None
    try:
        check_stats(graph, entry.stats, f"the cache entry {cached.path}")
        checked_against(graph, entry.plan, f"the cache entry {cached.path}")
    except InputError as error:
        log.info("Not reusing the statistics: %s", error)
        return None
    log.info("Reusing the statistics in %s", cached.path)
    return entry.stats


def _is_far_below_its_prediction(measured: Measured) -> bool:
    """If so, FP16, recovery or a narrow range may have done harm."""
    plan = measured.plan
    predicted = sum(plan.layers[name].noise or 0.0 for name in plan.quantized_layers)
    noise = 10 ** (-measured.sqnr_db / 10)
    return measured.sqnr_db < search.GOOD_ENOUGH_DB and noise > _MOST_EXCESS_NOISE * predicted
