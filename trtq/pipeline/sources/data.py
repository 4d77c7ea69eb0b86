"""Scales from samples: calibrate, recover, guard. What the cache holds for them is not redone."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from trtq.accuracy.calibration.observe import observe
from trtq.accuracy.calibration.padding import find_padding
from trtq.accuracy.calibration.stats import CalibrationStats
from trtq.accuracy.evaluate.evaluator import Evaluator
from trtq.accuracy.evaluate.variant import Variant
from trtq.accuracy.guard import search
from trtq.accuracy.guard.costs import sparing_costs
from trtq.accuracy.guard.fused_attention import with_fused_attention
from trtq.accuracy.guard.guard import Guard
from trtq.accuracy.guard.hold import guard_for, meeting_the_goals
from trtq.accuracy.guard.measured import FAR_OFF_DB, NOISE_DB, Measured
from trtq.accuracy.guard.sparing import Sparing
from trtq.accuracy.recover.channels import channel_axes
from trtq.accuracy.recover.draft import draft_plan, residual_noise, warn_if_mixed_blindly
from trtq.accuracy.recover.recovery import recover
from trtq.errors import InputError
from trtq.graph.ir import Graph
from trtq.graph.signature import Shape
from trtq.ort.plugins import runnable_part
from trtq.ort.session import Session
from trtq.ort.survey import require_runnable, tensor_shapes, unseen_nodes, untaken_nodes
from trtq.pipeline.sources.cache import (
    check_stats,
    has_same_result,
    has_same_stats,
    warn_of_few_samples,
)
from trtq.pipeline.sources.planned import Planned, Source, provenance
from trtq.plan.attention import Block, Tokens, attention_blocks, fusable_blocks, surveyed
from trtq.plan.moves import with_ranges
from trtq.plan.overrides import checked_against, starting_decisions
from trtq.plan.placement import candidate_edges, edge_tensors
from trtq.plan.plan import Decision, Plan
from trtq.plan.precision import tensors_to_watch
from trtq.plan.protection import protected, without_unseen
from trtq.plan.settings import PlanSettings
from trtq.samples.split import Split, split_runs
from trtq.samples.store import Samples
from trtq.store.cache import Cached, Origin
from trtq.system.progress import log, warn
from trtq.targets.target import DEFAULT_TARGET, Target


class Use(enum.Enum):
    """What samples do for a plan that is there already."""

    MEASURE = enum.auto()  # the user's, as it is
    REFIT = enum.auto()  # the user's choices, which lack ranges
    EXTEND = enum.auto()  # the pairs that the model came with


class Start(NamedTuple):
    plan: Plan
    use: Use


def plan_from_data(
    graph: Graph,
    digest: str,
    origin: Origin,
    settings: PlanSettings,
    evaluator: Evaluator,
    *,
    cached: Cached | None = None,
    start: Start | None = None,
    target: Target = DEFAULT_TARGET,
) -> Planned:
    """From the evaluator's samples. The plan meets its goals on `target`, unless it is `fast`."""
    require_runnable(graph)
    calibration = _Calibration(graph, digest, settings, evaluator, start)
    stats = calibration.reusable_stats(cached, origin) if cached else None
    if stats and cached and has_same_result(cached, origin, settings):
        plan = checked_against(graph, cached.entry.plan, str(cached))
        evaluator.recall(cached.entry.figures)
        evaluator.suspects = stats.suspects
        for warning in cached.entry.warnings:
            warn(warning)
    elif settings.fast:
        plan, stats = calibration.unguarded(stats)
    else:
        plan, stats = calibration.guarded(stats, target)
    found = replace(provenance(Source.DATA, origin, plan.method), converged_on=stats.converged_on)
    return Planned(graph=graph, plan=plan, provenance=found, stats=stats)


class _Calibration:
    def __init__(
        self,
        graph: Graph,
        digest: str,
        settings: PlanSettings,
        evaluator: Evaluator,
        start: Start | None,
    ) -> None:
        assert evaluator.samples is not None
        self._graph, self._digest, self._settings = graph, digest, settings
        self._evaluator, self._start, self._samples = evaluator, start, evaluator.samples
        self._device, self._split = evaluator.goals.criteria.device, split_runs(self._samples)
        self._is_given = start is not None and start.use is Use.MEASURE
        warn_of_few_samples(self._samples.distinct)

        runs = range(len(self._samples)) if settings.fast else self._split.fitted
        self._unseen = unseen_nodes(graph, self._samples, runs, self._device)
        self._decisions = start.plan.layers if start else starting_decisions(graph, settings)
        if not self._is_given:
            _warn_of_unseen_layers(self._decisions, self._unseen)
            self._decisions = without_unseen(self._decisions, self._unseen)

        self._blocks: dict[Block, Tokens] = {}
        format = settings.main_format
        if not (start or settings.fast or format.is_for_weights_alone) and attention_blocks(graph):
            self._blocks = fusable_blocks(graph, self._shapes, format)
        self._own_pairs = start.plan.model_pairs if start else ()
        products = {name for block in self._blocks for name in block.products}
        edges = candidate_edges(graph, self._decisions, self._own_pairs, products)
        self._edges = [edge for edge in edges if edge.node not in self._unseen]

    @cached_property
    def _shapes(self) -> Mapping[str, Shape]:
        if self._evaluator.goals.criteria.is_quantized:  # the evaluator's are not the twin's
            return tensor_shapes(self._graph, self._samples, self._device)
        return self._evaluator.shapes

    def reusable_stats(self, cached: Cached, origin: Origin) -> CalibrationStats | None:
        stats = cached.entry.stats
        has_same_tensors = list(stats.histograms) == edge_tensors(self._edges)
        if not (has_same_tensors and has_same_stats(cached, origin, self._settings)):
            return None
        try:
            check_stats(self._graph, stats, str(cached))
            checked_against(self._graph, cached.entry.plan, str(cached))
        except InputError as error:
            log.info("Not reusing the statistics: %s", error)
            return None
        log.info("Reusing the statistics in %s", cached.path)
        return stats

    def unguarded(self, stats: CalibrationStats | None) -> tuple[Plan, CalibrationStats]:
        graph, samples = self._graph, self._samples
        if stats is None:
            axes, runs = channel_axes(graph, self._edges, self._shapes), range(len(samples))
            session = functools.cache(
                lambda: Session(runnable_part(graph).clone(), self._device, once=True)
            )
            padding = find_padding(samples, lambda feed: session()(feed))
            stats = observe(
                graph, samples, runs, self._shapes, axes=axes, padding=padding, device=self._device
            )
        warn_if_mixed_blindly(self._settings)
        return self._draft(stats), stats

    def guarded(
        self, stats: CalibrationStats | None, target: Target
    ) -> tuple[Plan, CalibrationStats]:
        graph, evaluator, plain = self._graph, self._evaluator, None
        is_needed = stats is None and self._split.held_out
        watched = [*tensors_to_watch(graph), *edge_tensors(self._edges)] if is_needed else []
        evaluator.judge(watched)
        if evaluator.goals.max_drop is not None:
            log.info("The float model's metric is %.6g", evaluator.float_metric)
        if stats is None:
            plain, stats = self._recovered()
        evaluator.suspects = stats.suspects

        first = Variant(graph, self._draft(stats), target)
        guard = guard_for(first, evaluator)
        best, stats = self._spared(guard, first.plan, stats, plain)
        plan = meeting_the_goals(first.with_plan(best.plan), evaluator).plan

        floats = Measured(plan, evaluator.accuracy(first.with_plan(plan)))
        best = with_fused_attention(graph, floats, self._blocks, guard, residual_noise(stats, plan))
        if evaluator.agreement_to_reach(first.with_plan(best.plan), best.accuracy):
            best = floats  # or the guard would give up far more layers to win the agreement back
        inputs = {name: values.shape for name, values in self._samples[0].items()}
        attention = None if best is floats else surveyed(self._blocks.values(), inputs)
        _warn_of_unjudged_branches(graph, self._samples, self._split, best.plan, self._device)
        return best.plan, replace(stats, attention=attention)

    def _recovered(self) -> tuple[CalibrationStats | None, CalibrationStats]:
        """The statistics without recovery, if it changed them, and with it."""
        judge = self._evaluator.judge()
        return recover(
            self._graph,
            self._samples,
            self._split.fitted,
            settings=self._settings,
            decisions=self._decisions,
            readout=judge.readout,
            edges=self._edges,
            shapes=self._shapes,
            device=self._device,
            kept=self._own_pairs,
            known_peaks=judge.peaks,
        )

    def _spared(
        self, guard: Guard, plan: Plan, stats: CalibrationStats, plain: CalibrationStats | None
    ) -> tuple[Measured, CalibrationStats]:
        def sparing(plan: Plan, stats: CalibrationStats) -> Sparing:
            costs = sparing_costs(self._graph, plan, self._shapes)
            return Sparing(self._graph, guard.measure, residual_noise(stats, plan), costs)

        if not self._is_given and (best := sparing(plan, stats).by_prediction(plan)):
            return best, stats
        best = guard.measure(plan)
        if not self._is_given:
            best, stats = self._repaired(guard, best, stats, plain)
        return sparing(best.plan, stats).by_measurement(best), stats

    def _repaired(
        self, guard: Guard, best: Measured, stats: CalibrationStats, plain: CalibrationStats | None
    ) -> tuple[Measured, CalibrationStats]:
        """FP16, recovery or a narrow range may keep a plan far below its prediction."""
        if _is_far_below_its_prediction(best):
            best = guard.widen(best)
        if plain and _is_far_below_its_prediction(best):
            noise = {name: each.noise or 0.0 for name, each in best.plan.layers.items()}
            # The layers are still ranked by their predicted noise.
            plain = replace(plain, weight_noise=noise, suspects=stats.suspects)
            simpler = replace(self._draft(plain), fp32=best.plan.fp32)
            measured = guard.measure(simpler, "Trying without recovery", best.sqnr_db + NOISE_DB)
            if measured.sqnr_db > best.sqnr_db + NOISE_DB:
                best, stats = measured, plain
        if _is_far_below_its_prediction(best):
            best = guard.loosen(best)
        return best, stats

    def _draft(self, stats: CalibrationStats) -> Plan:
        graph, start = self._graph, self._start
        if start and start.use is Use.MEASURE:
            return start.plan
        if start and start.use is Use.REFIT:
            choices = replace(start.plan, layers=self._decisions)
            plan = _refitted(graph, choices, stats, self._settings)
        else:
            placed = protected(graph, self._decisions, stats.macs, stats.exact_layers)
            plan = draft_plan(graph, self._digest, stats, placed, self._settings)
        plan = plan.with_residuals(name for name in plan.residuals if name not in self._unseen)
        plan = replace(plan, fp32=plan.fp32 | self._unseen)
        return _with_own_pairs(plan, start.plan) if start and start.use is Use.EXTEND else plan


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
    plan = draft_plan(graph, choices.model, stats, choices.layers, settings, chooses_scalings=False)
    plan = plan.with_residuals(with_ranges(graph, plan, choices.residuals))
    return replace(plan, fp32=plan.fp32 | choices.fp32)


def _is_far_below_its_prediction(measured: Measured) -> bool:
    return measured.sqnr_db < search.GOOD_ENOUGH_DB and measured.excess_db > FAR_OFF_DB
