"""Correcting each layer's predicted noise, by which the guard ranks them, from a measurement.

Predictions are of all outputs together, and the floor is on each. A decoder's last layers reach
only a few of its sixty outputs, and those are the worst.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from trtq.accuracy.evaluate.gradient import map_gradients, probe_runs
from trtq.accuracy.evaluate.readout import Readout
from trtq.accuracy.guard.measured import Measured, predicted_noise
from trtq.graph.ir import Graph
from trtq.graph.signature import Array, Shape
from trtq.plan.placement import quantized_edges
from trtq.plan.plan import Plan
from trtq.samples.store import Samples

_RUNS = 8  # a sum over a whole tensor needs few
_SHARPNESS = 3  # a power: the worst outputs are the last to pass, so they decide
_DECIDING = 100.0  # of the worst output's weight
_PASSING = 0.001  # of the worst output's weight, for one that meets the floor


def focused(
    graph: Graph,
    start: Measured,
    floor_db: float,
    samples: Samples,
    runs: Sequence[int],
    *,
    shapes: Mapping[str, Shape],
    readout: Readout,
    deciding: Collection[str],
    device: str,
) -> Measured:
    """`start`, with each layer's noise weighed by what the readouts that it reaches must lose.

    No gradient shows what a changed decision costs, so the `deciding` tensors count the most.
    """
    plan, weights = start.plan, readout.weights
    if start.low_db >= floor_db or len(weights) < 2 or not plan.quantized_layers:
        return start
    edges = quantized_edges(graph, plan.quantized_layers, ())
    chosen = probe_runs(runs, shapes, edges, _RUNS)

    def squared_gradients(weights: Mapping[str, Array]) -> Counter[str]:
        totals: Counter[str] = Counter()
        for found in map_gradients(
            lambda _, gradients: gradients.edges,
            graph,
            samples,
            chosen,
            shapes=shapes,
            readout=readout.with_weights(weights),
            edges=edges,
            device=device,
        ):
            totals.update({edge.node: each for edge, each in found.items() if np.isfinite(each)})
        return totals

    excess = _excess_noise(start, floor_db, weights) | dict.fromkeys(deciding, _DECIDING)
    alike = squared_gradients(weights)
    weighed = squared_gradients(
        {n: each * np.float32(excess[n] ** 0.5) for n, each in weights.items()}
    )
    noises = {
        name: (plan.layers[name].noise or 0.0) * weighed[name] / alike[name]
        for name in plan.quantized_layers
        if alike[name] > 0
    }
    return Measured(_with_noises(plan, noises), start.accuracy)


def blaming(start: Measured, layers: Sequence[str]) -> Measured:
    """`start`, with the noise that nothing predicted shared among `layers`."""
    plan = start.plan
    excess = max(start.noise - predicted_noise(plan), 0.0)
    noises = {name: (plan.layers[name].noise or 0.0) + excess / len(layers) for name in layers}
    return Measured(_with_noises(plan, noises), start.accuracy)


def _excess_noise(
    start: Measured, floor_db: float, tensors: Mapping[str, Array]
) -> dict[str, float]:
    """How far each judged tensor is past the noise that the floor allows, with 1 for the worst."""
    needed_db = floor_db + start.sqnr_db - start.low_db
    excess = dict.fromkeys(tensors, 0.0)
    for output in start.accuracy.readouts:
        name = output.part_of or output.name
        if name in excess:
            excess[name] = max(excess[name], 10 ** ((needed_db - output.sqnr_db) / 10) - 1)
    worst = max(excess.values()) or 1.0
    return {name: max((each / worst) ** _SHARPNESS, _PASSING) for name, each in excess.items()}


def _with_noises(plan: Plan, noises: Mapping[str, float | None]) -> Plan:
    return plan.with_layers({n: replace(plan.layers[n], noise=each) for n, each in noises.items()})
