"""Which layers stay float, and which nodes FP32: as few as will do, in as few trials."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from trtq.accuracy.guard.costs import SparingCosts
from trtq.accuracy.recover.technique import MOST_LAYERS
from trtq.plan.plan import Plan

GOOD_ENOUGH_DB = 35.0
WORTHWHILE_DB = 2.0
MOST_MACS = 0.03
MOST_CONVERSIONS = 0.15  # of the elements that quantized layers read and write
MOST_GROWTH = 0.15  # of the bytes of weights in blocks
UNKNOWN_COSTS = SparingCosts()
_FEW_LAYERS = 3  # whose average conversions even a shallow model can afford
_ONE_MORE_KERNEL = 0.001  # of the MACs
_NO_WORK = 1e-4  # of the MACs
_CANDIDATES = 16
_LEAST_SHARE = 0.02  # of the remaining noise, beyond its share of the MACs, to be worth sparing
_MOST_TRIALS = 10
_NOT_WORTH_A_TRIAL = 0.01  # of the layers, and of the MACs
T = TypeVar("T")


def ranked(plan: Plan, costs: SparingCosts = UNKNOWN_COSTS) -> list[str]:
    """The quantized layers that a search may move, by the noise they cause for what that costs."""
    free = {name: d for name, d in plan.layers.items() if d.is_quantized and not d.pinned}
    work = costs.work_in(plan)

    def cost(name: str) -> float:
        if name in costs.growth:
            return costs.growth[name]
        conversions = costs.conversions([name]) * MOST_MACS / MOST_CONVERSIONS
        return work.get(name, 0.0) + conversions + _ONE_MORE_KERNEL

    return sorted(free, key=lambda name: -(free[name].noise or 0) / cost(name))


def cheap_and_harmful(
    plan: Plan, other_noise: float, costs: SparingCosts, most_macs: float
) -> list[str]:
    """The handful of layers within the budgets whose noise is greatest, if that is worth having.

    `other_noise` is predicted noise that no layer answers for.
    """
    noise = {name: plan.layers[name].noise or 0.0 for name in plan.quantized_layers}
    work, total = costs.work_in(plan), sum(noise.values()) + other_noise
    most_conversions = max(MOST_CONVERSIONS, _FEW_LAYERS / max(len(noise), 1))

    def is_affordable(names: Sequence[str]) -> bool:
        has_little_work = sum(work[name] for name in names) <= most_macs
        return has_little_work and costs.conversions(names) <= most_conversions

    affordable = [name for name in ranked(plan, costs) if noise[name] and is_affordable([name])]
    candidates = sorted(affordable, key=lambda name: -noise[name])[:_CANDIDATES]
    choices = (
        choice
        for count in range(MOST_LAYERS + 1)
        for choice in itertools.combinations(candidates, count)
        if is_affordable(choice)
    )
    best = max(choices, key=lambda choice: sum(noise[name] for name in choice))
    left = total - sum(noise[name] for name in best)
    shares = {name: _LEAST_SHARE + work[name] for name in best}
    return [name for name in best if noise[name] > shares[name] * left]


def harmful_for_their_size(plan: Plan, costs: SparingCosts) -> list[str]:
    """The layers in blocks that cause more than their share of the noise, within the budget."""
    total = sum(plan.layers[name].noise or 0.0 for name in plan.quantized_layers)
    chosen, room, all_growth = [], MOST_GROWTH, sum(costs.growth.values())
    for name in ranked(plan, costs):
        growth = costs.growth.get(name, np.inf)
        if growth <= room and (plan.layers[name].noise or 0.0) > total * growth / all_growth:
            chosen.append(name)
            room -= growth
    return chosen


def without_work(plan: Plan, names: list[str], costs: SparingCosts) -> list[str]:
    """Those of `names` that cost nothing to spare, such as a classifier's last layer.

    Their inputs are so small that calibration sees little of their tails, and one clipped value
    can ruin a sample. So they are worth more than the held-out samples show.
    """
    work = costs.work_in(plan)
    return [name for name in names if work[name] < _NO_WORK]


def fewest_to_move(
    noises: list[float], works: list[float], shortfall: Callable[[int], float], start: float
) -> int | None:
    """How many of the ranked layers must move for `shortfall(count)` to reach 0 or less.

    `shortfall` is in dB of noise, and `start` is its value with none moved. Trials are guessed from
    the layers' predicted `noises`, so that a deep model needs no more of them than a shallow one.
    `works` are their shares of the MACs. Returns None if moving all is not enough.
    """
    remaining = np.append(np.cumsum(noises[::-1])[::-1], 0.0)
    levels = 10 * np.log10(remaining + max(remaining[0], 1e-30) * 1e-12)
    failing, passing, latest, gap = 0, len(noises) + 1, 0, start
    for trial in itertools.count():
        known = passing <= len(noises)
        to_gain = works[failing + 1 : passing]
        is_little = max(sum(to_gain), len(to_gain) / max(len(works), 1)) < _NOT_WORTH_A_TRIAL
        if passing - failing <= 1 or (known and (is_little or trial >= _MOST_TRIALS)):
            break
        guess = int(np.searchsorted(-levels, gap - levels[latest]))
        if trial >= 3 and trial % 2:  # the predictions are off
            guess = (failing + passing) // 2
        latest = min(max(guess, failing + 1), passing - 1)
        gap = shortfall(latest)
        failing, passing = (failing, latest) if gap <= 0 else (latest, passing)
        if -0.25 < gap <= 0:
            break
    return passing if passing <= len(noises) else None


def fewest_needed(
    nodes: Sequence[T], is_enough: Callable[[list[T]], bool], trials: int = 32
) -> list[T]:
    """A few of `nodes`, all of which together are enough.

    This is delta debugging: leave out a stretch of nodes, and halve it if the rest is not enough.
    """
    kept, stretches = list(nodes), deque(_halves(nodes))
    for _ in range(trials):
        if not stretches:
            break
        stretch = stretches.popleft()
        left_out = set(stretch)
        rest = [name for name in kept if name not in left_out]
        if rest and is_enough(rest):
            kept = rest
        else:
            stretches += _halves(stretch)
    return kept


def _halves(nodes: Sequence[T]) -> list[Sequence[T]]:
    middle = len(nodes) // 2
    return [nodes[:middle], nodes[middle:]] if middle else []
