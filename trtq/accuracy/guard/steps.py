"""What the guard may do to lower a plan's noise, in the order that it does so: scale an input by
token, rotate it, and only then give layers up to float."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trtq.accuracy.guard import search
from trtq.accuracy.guard.costs import SparingCosts
from trtq.graph.ir import Graph
from trtq.plan.moves import fused_projections, to_float
from trtq.plan.plan import Plan
from trtq.plan.token_scales import best_input, with_input
from trtq.targets.formats import INT8, QuantSpec

_WORTHWHILE = 0.9  # of the layers' noise as it is


class Remedy(NamedTuple):
    """`layers` get inputs scaled as `spec`, or with none go to float. That removes `noise`."""

    layers: tuple[str, ...]
    spec: QuantSpec | None
    noise: float


def steps_for(graph: Graph, plan: Plan, costs: SparingCosts) -> list[Remedy]:
    climbs = sorted(_climbs(graph, plan), key=lambda step: -step.noise / _cost(step, costs))
    climbed = taking(graph, plan, climbs, "")
    floats = search.ranked(climbed, costs)
    return [*climbs, *(Remedy((n,), None, climbed.layers[n].noise or 0.0) for n in floats)]


def taking(graph: Graph, plan: Plan, steps: Iterable[Remedy], reason: str) -> Plan:
    """`reason` is for the layers that go to float."""
    specs = {name: step.spec for step in steps for name in step.layers}
    plan = plan.with_layers({n: with_input(plan.layers[n], x) for n, x in specs.items() if x})
    floats = [name for name, spec in specs.items() if spec is None]
    return to_float(graph, plan, dict.fromkeys(floats, reason), spared=True)


def label_for(steps: Sequence[Remedy], order: Sequence[Remedy]) -> str:
    floats, all_floats = (sum(step.spec is None for step in each) for each in (steps, order))
    if not floats:
        return f"Trying {len(steps)} more inputs scaled by token"
    return f"Trying {floats} of {all_floats} more layers in float"


def _climbs(graph: Graph, plan: Plan) -> Iterable[Remedy]:
    """Layers that read one tensor climb together, since they share what that adds."""
    nodes, fused = graph.by_name(), fused_projections(graph, plan)
    readers: dict[str, list[str]] = {}
    for name, decision in plan.layers.items():
        if decision.format is INT8 and decision.noise_by_input and name not in fused:
            readers.setdefault(nodes[name].inputs[0].name, []).append(name)
    for names in readers.values():
        decisions = [plan.layers[name] for name in names]
        spec = best_input(max(decisions, key=lambda each: each.noise or 0.0))
        now = sum(each.noise or 0.0 for each in decisions)
        # The guard may have weighed `noise` anew, so the predictions count as ratios.
        then = sum((each.noise or 0.0) * each.noise_ratio(spec) for each in decisions)
        if spec.per_token and then < _WORTHWHILE * now:
            yield Remedy(tuple(names), spec, now - then)


def _cost(step: Remedy, costs: SparingCosts) -> float:
    """A new kernel reads and writes the input once more."""
    return next(iter(costs.tensors.get(step.layers[0], {}).values()), 0.0) + 1e-9
