"""Widen the nodes that FP16 harms, and move layers to float until the targets hold.

The guard only edits plans. Its caller says how one is measured.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from trtq.accuracy.evaluate.goals import (
    ALLOW_IT,
    chance_in_the_metric,
    exceeds,
    missed_agreement,
    missed_floor,
    missed_metric,
)
from trtq.accuracy.guard import search
from trtq.accuracy.guard.costs import SparingCosts
from trtq.accuracy.guard.measured import FAR_OFF_DB, NOISE_DB, Measured
from trtq.accuracy.guard.steps import Remedy, label_for, steps_for, taking
from trtq.errors import CheckError
from trtq.graph.ir import Graph
from trtq.plan.plan import Plan
from trtq.results import Accuracy
from trtq.system.progress import log

HARDLY_ANY = 0.25  # of the MACs, as all that is quantized
MARGIN_DB = 0.25  # above the floor, since an engine differs a little from its simulation
_HARMLESS_DB = 40.0  # FP16 that leaves this much is not worth widening further
_MOST_WIDENED = 0.25  # of the MACs, unless a target needs more
_TRIALS_TO_TAKE_BACK = 12
_LOOSER = 1.5  # which costs the activations 3.5 dB, so it wins only where clipping costs more
# A metric's shortfall, as the dB that steer the search. They decide no verdict.
_METRIC_MET_DB = -3.0
_MOST_METRIC_DB = 10.0
_NO_DROP_ALLOWED_DB = 6.0


@dataclass(frozen=True)
class MetricTarget:
    """`score` may fall at most `max_drop` below the float model's `reference`."""

    score: Callable[[Measured], float]
    reference: float
    max_drop: float
    is_default: bool = False  # the user did not ask for it, and `reference` is the FP16 model's


class Guard:
    """`measure(plan, label, needs_db)` simulates a plan; the label is for the progress display. It
    may give no figure for a plan that falls short of `needs_db`.
    `fp16_nodes(plan)` lists the nodes that it runs in FP16, in the graph's order. `rounds_io` says
    that inputs or outputs are FP16 too."""

    def __init__(
        self,
        graph: Graph,
        measure: Callable[[Plan, str, float], Accuracy],
        floor_db: float,
        metric: MetricTarget | None = None,
        fp16_nodes: Callable[[Plan], Sequence[str]] = lambda plan: (),
        *,
        rounds_io: bool = False,
    ) -> None:
        self._graph, self._measure, self._fp16_nodes = graph, measure, fp16_nodes
        self._floor, self._metric = floor_db, metric
        self._rounds_io = rounds_io

    def measure(
        self, plan: Plan, label: str = "Measuring accuracy", needs_db: float = -math.inf
    ) -> Measured:
        measured = Measured(plan, self._measure(plan, label, needs_db))
        if measured.accuracy.sqnr_db is None and needs_db > -math.inf:
            log.info("%s: ended early, as it cannot reach %.1f dB", label, needs_db)
            return measured
        figures = f"{measured.sqnr_db:.1f} dB, low end {measured.low_db:.1f}"
        if agreement := measured.accuracy.agreement:
            figures += f", {agreement.kind} agreement {agreement.value:.3f}"
        log.info("%s: %s", label, figures)
        return measured

    def widen(self, start: Measured) -> Measured:
        """Move to FP32 the few nodes where FP16 does harm, if it does."""
        if start.sqnr_db >= search.GOOD_ENOUGH_DB:
            return start
        wide = self._all_in_fp32(start, start.sqnr_db + search.WORTHWHILE_DB)
        return self._without_harm(start, wide)

    def _without_harm(self, start: Measured, wide: Measured) -> Measured:
        if wide.sqnr_db - start.sqnr_db < search.WORTHWHILE_DB:
            return start
        goal = min(wide.sqnr_db - NOISE_DB, _HARMLESS_DB)
        found = self._fewest_in_fp32(start, wide, goal)
        macs = start.plan.layer_macs
        added = found.plan.fp32.keys() - start.plan.fp32.keys()
        is_costly = sum(macs.get(name, 0) for name in added) > _MOST_WIDENED * sum(macs.values())
        return start if is_costly and start.low_db >= self._floor else found

    def loosen(self, start: Measured) -> Measured:
        """Give every range more room, if the judged samples are clipped so that this is better."""
        if not start.plan.groups:
            return start
        groups = tuple(each.widened(_LOOSER) for each in start.plan.groups)
        needs_db = start.sqnr_db + search.WORTHWHILE_DB
        measured = self.measure(replace(start.plan, groups=groups), "Trying wider ranges", needs_db)
        return measured if measured.sqnr_db >= needs_db else start

    def hold(self, start: Measured, costs: SparingCosts = search.UNKNOWN_COSTS) -> Measured:
        """The plan with the least moved that meets the targets. Raises CheckError if none does."""
        found = self._search(start, costs)
        if not self._meets(found):
            found = self._after_widening(start, found, costs)
        if not self._meets(found):
            raise self._failure(found)
        return found

    def passes(self, measured: Measured) -> bool:
        """Whether it meets the targets as it is."""
        return self._meets(self._scored(measured))

    def _search(self, start: Measured, costs: SparingCosts) -> Measured:
        """If no number of layers in float is enough, the plan with all of them moved."""
        start = self._scored(start) if start.low_db >= self._floor else start
        if self._meets(start):
            return start
        order, tried = steps_for(self._graph, start.plan, costs), {0: start}
        goal = self._floor + MARGIN_DB if start.low_db < self._floor else self._floor

        def shortfall_db(each: Measured) -> float:
            is_last = each is tried.get(len(order))
            if not is_last and self._is_lucky(each, start):
                return NOISE_DB
            return max(goal - each.low_db, self._metric_shortfall_db(each))

        def moving(steps: list[Remedy]) -> Measured:
            plan = taking(self._graph, start.plan, steps, "moved by the accuracy guard")
            trial = self.measure(plan, label_for(steps, order))
            return self._scored(trial) if trial.low_db >= self._floor else trial

        def try_moving(count: int) -> float:
            tried[count] = moving(order[:count])
            return shortfall_db(tried[count])

        noises, work = [step.noise for step in order], costs.work_in(start.plan)
        works = [sum(work.get(name, 0.0) for name in step.layers) for step in order]
        count = search.fewest_to_move(noises, works, try_moving, shortfall_db(start))
        if count is None:  # no plan has the margin, and one may still meet the targets themselves
            passing = [each for each in tried.values() if self._meets(each)]
            return max(passing, key=lambda each: each.low_db, default=tried[len(order)])

        # Predicted noise says little of a metric, or where it was far off. Then trials decide.
        if start.low_db >= self._floor or abs(start.excess_db) > FAR_OFF_DB:
            found = tried[count]

            def is_enough(steps: list[Remedy]) -> bool:
                trial = moving(steps)
                return shortfall_db(trial) <= 0 and not _is_a_poor_trade(found, trial)

            needed = search.fewest_needed(order[:count], is_enough, _TRIALS_TO_TAKE_BACK)
            tried[count] = moving(needed) if len(needed) < count else tried[count]
        return self._unless_for_nothing(tried[count], [tried[each] for each in sorted(tried)])

    def _unless_for_nothing(self, found: Measured, tried: Sequence[Measured]) -> Measured:
        """`found` may have given up nearly all layers for a metric that is better only by chance.
        That is no result."""
        least = HARDLY_ANY * tried[0].plan.quantized_share
        if self._metric is None or self._metric.is_default:  # which has allowed for chance
            return found
        for each in tried if found.plan.quantized_share < least else ():
            known = chance_in_the_metric(each.accuracy)
            if known is None or each.plan.quantized_share < least:
                continue
            chance, count = known
            if (found.accuracy.metric or 0.0) - (each.accuracy.metric or 0.0) <= chance:
                raise CheckError(
                    f"the accuracy target cannot be met: {self._missed(each)}, with "
                    f"{each.plan.quantized_share:.0%} of the work in {each.plan.format}. More "
                    f"layers in float gain nothing beyond the noise of {count} cases.",
                    "Nothing was written. Give more samples, or a wider --max-drop.",
                )
        return found

    def _after_widening(self, start: Measured, floated: Measured, costs: SparingCosts) -> Measured:
        """`floated` has no layer left to move, and still misses a target. FP16 may be the cause."""
        if floated.plan is start.plan and not start.plan.quantized_layers:
            return self._widened_to_the_targets(floated)
        if floated.sqnr_db >= search.GOOD_ENOUGH_DB:
            return floated
        wide = self._all_in_fp32(floated)
        widened = self._without_harm(floated, wide)
        if widened is floated:  # with no layer left, only FP32 itself can show whose fault it is
            return floated if floated.plan.quantized_layers or self._meets(wide) else wide
        if floated.plan is start.plan:
            return self._scored(widened)
        return self._search(self.measure(replace(start.plan, fp32=widened.plan.fp32)), costs)

    def _widened_to_the_targets(self, start: Measured) -> Measured:
        """For a float engine. One with nothing left in FP16 is not what was asked for."""
        wide = self._scored(self._all_in_fp32(start))
        if not self._meets(wide):
            return wide
        found = self._fewest_in_fp32(start, wide, self._floor, self.passes)
        is_harmed = start.sqnr_db < search.GOOD_ENOUGH_DB
        return start if found is wide and not is_harmed else self._scored(found)

    def _all_in_fp32(self, start: Measured, needs_db: float = -math.inf) -> Measured:
        if not (nodes := self._fp16_nodes(start.plan)):
            return start
        return self.measure(_widened(start.plan, nodes), "Trying without FP16", needs_db)

    def _fewest_in_fp32(
        self,
        start: Measured,
        wide: Measured,
        needs_db: float,
        also: Callable[[Measured], bool] = lambda each: True,
    ) -> Measured:
        best = wide

        def try_widening(nodes: Collection[str]) -> bool:
            nonlocal best
            label = f"Trying {len(nodes)} nodes in FP32"
            trial = self.measure(_widened(start.plan, nodes), label, needs_db)
            best = trial if trial.sqnr_db >= needs_db and also(trial) else best
            return best is trial

        search.fewest_needed(self._fp16_nodes(start.plan), try_widening)
        return best

    def _scored(self, measured: Measured) -> Measured:
        if self._metric is None or measured.accuracy.metric is not None:
            return measured
        score, reference = self._metric.score(measured), self._metric.reference
        log.info("The metric is %.6g, and the float model's %.6g", score, reference)
        accuracy = replace(measured.accuracy, metric=score, float_metric=reference)
        return Measured(measured.plan, accuracy)

    def _is_lucky(self, trial: Measured, start: Measured) -> bool:
        """Whether `trial` meets the metric that `start` missed by chance: its error is no smaller,
        and its score differs by less than scores scatter."""
        before, after = start.accuracy.metric, trial.accuracy.metric
        if self._metric is None or before is None or after is None:
            return False
        if self._metric_shortfall_db(trial) > 0 or trial.sqnr_db - start.sqnr_db >= NOISE_DB:
            return False
        agreement = start.accuracy.agreement
        is_agreement = agreement is not None and agreement.value == before
        scatter = (
            2 * agreement.standard_error if agreement and is_agreement else self._metric.max_drop
        )
        return after - before <= scatter

    def _metric_shortfall_db(self, measured: Measured) -> float:
        """Positive if the drop is too large. A drop is taken to grow with the noise's power."""
        if self._metric is None or measured.accuracy.metric is None:
            return -math.inf
        drop, allowed = self._metric.reference - measured.accuracy.metric, self._metric.max_drop
        if not exceeds(drop, allowed):
            return _METRIC_MET_DB
        if not allowed:
            return _NO_DROP_ALLOWED_DB
        return min(10 * math.log10(drop / allowed), _MOST_METRIC_DB)

    def _meets(self, measured: Measured) -> bool:
        if self._metric is not None and measured.accuracy.metric is None:
            return False
        return measured.low_db >= self._floor and self._metric_shortfall_db(measured) <= 0

    def _missed(self, measured: Measured) -> str:
        metric, accuracy = self._metric, measured.accuracy
        if metric is None or measured.low_db < self._floor:
            return missed_floor(accuracy, self._floor)
        if metric.is_default:
            return missed_agreement(accuracy.metric or 0.0, metric.reference)
        return missed_metric(accuracy, metric.max_drop)

    def _failure(self, last: Measured) -> CheckError:
        plan, missed, remedies = last.plan, self._missed(last), ["lower --min-sqnr"]
        if self._metric is not None and last.low_db >= self._floor:
            remedies = [ALLOW_IT if self._metric.is_default else "raise --max-drop"]
        pinned = plan.quantized_layers
        if plan.model_pairs:
            state = "with the Q/DQ nodes that the model came with"
        elif pinned:
            state = f"with the {len(pinned)} layers that --include or --plan keep in {plan.format}"
            remedies.append("let the guard move them")
        elif self._fp16_nodes(plan):
            state = f"even with no layer in {plan.format}"
            is_quantizing = plan.groups or plan.format.is_for_weights_alone
            remedies.append("try --remainder fp32" if is_quantizing else "build without --fp16")
        else:
            state = "even with everything in FP32"
            if last.sqnr_db < search.GOOD_ENOUGH_DB and not self._rounds_io:
                remedies = ["report this, since trtq's own rewriting of the model is the cause"]
        if self._rounds_io:
            state += ", and with FP16 inputs and outputs"
            remedies.append("drop --io fp16")
        advice = ", or ".join(remedies)
        return CheckError(
            f"the accuracy target cannot be met: {missed}, {state}.",
            f"Nothing was written. {advice[0].upper()}{advice[1:]}.",
        )


def _is_a_poor_trade(found: Measured, fewer: Measured) -> bool:
    """Whether `fewer` takes back layers that are worth sparing: little work for much error."""
    work = fewer.plan.quantized_share - found.plan.quantized_share
    is_harmful = found.sqnr_db - fewer.sqnr_db >= search.WORTHWHILE_DB
    return 0 < work <= search.MOST_MACS and is_harmful and not fewer.keeps_the_task


def _widened(plan: Plan, nodes: Collection[str]) -> Plan:
    return plan.widening(dict.fromkeys(nodes, "FP16 measurably harms the outputs"))
