"""One pass over the calibration runs, of which the first few go backward as well.

For each channel of each quantized tensor it finds how often each value occurs, and how much an
error there matters. Every later choice of recovery is made from these tables, with no more passes.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from trtq.accuracy.calibration.collect import (
    ChannelStats,
    Observations,
    Wanted,
    by_channel,
    collect,
)
from trtq.accuracy.calibration.padding import Counted
from trtq.accuracy.evaluate.gradient import (
    Gradients,
    Thinning,
    gradient_workers,
    map_gradients,
    probe_runs,
)
from trtq.accuracy.evaluate.readout import Readout
from trtq.accuracy.recover.tables import GrowingTable
from trtq.accuracy.recover.token_rows import TokenRows, draw_rows, joined
from trtq.graph.ir import Graph
from trtq.graph.signature import Array, Shape
from trtq.ort.on_device import on_host, picked
from trtq.ort.survey import element_count
from trtq.plan.placement import Edge
from trtq.samples.store import Samples
from trtq.system.memory import give_back_freed_memory
from trtq.system.threads import ForEach, core_count, each_layer, spare_cores

_MOST_RUNS = 128
_ENOUGH_EFFECTIVE_RUNS = 20
# Runs that weigh about alike have converged sooner: after so many, or after fewer large ones.
_ALIKE = 0.8  # effective runs, for each run
# They may differ more if the ranges have settled: a usual run reaches this share of their squares.
_ALIKE_IF_SETTLED, _SETTLED = 0.6, 0.85
_RUNS_IF_ALIKE, _ELEMENTS_IF_ALIKE, _FEWEST_SAMPLES = 16, 160e6, 4
_ENOUGH_VALUES = 2000  # of a channel, in all runs together
_STRIDES = (13, 11, 7, 5, 3)


@dataclass
class Probe:
    """Sums over `runs`. Tables are [channel, signed bin], kept apart for alternate runs."""

    runs: int = 0
    tabulated: dict[str, float] = field(default_factory=dict)  # the share of each run's values
    counts: dict[tuple[str, int], Array] = field(default_factory=dict)
    weights: dict[tuple[str, int], Array] = field(default_factory=dict)  # sum(g**2)
    drift: dict[str, Array] = field(default_factory=dict)  # a run's mean minus the mean, squared
    edges: dict[Edge, Any] = field(default_factory=dict)
    squares: dict[str, Array] = field(default_factory=dict)  # by layer and output: sum(g**2)
    coherent: dict[str, Array] = field(default_factory=dict)  # likewise: sum(g)**2
    # For each run: sum(g**2 * range**2), which its noise is proportional to; its signal.
    noises: list[float] = field(default_factory=list)
    signals: list[float] = field(default_factory=list)
    tokens: dict[str, TokenRows] = field(default_factory=dict)


def run_probe(
    graph: Graph,
    samples: Samples,
    runs: Sequence[int],
    wanted: Wanted,
    *,
    shapes: Mapping[str, Shape],
    readout: Readout,
    edges: Sequence[Edge],
    device: str,
    tokens: Collection[str] = (),
) -> tuple[Probe, Observations]:
    """The observations are of all `runs`, and each runs once. `wanted` has the axis of each tensor
    on an edge. Some rows are kept of those in `tokens`.

    It goes on probing while a few runs outweigh the rest.
    """
    fewest = _fewest_runs(element_count(shapes, wanted.axes), samples.rows_per_run)
    # Thinning loses the places of the padding, so it is then kept for very long sequences.
    sharing = 2 if wanted.padding.mask else max(min(fewest, len(runs)), 2)
    thinning = _thinning(wanted.axes, shapes, _ENOUGH_VALUES // sharing)
    sums = _Sums(wanted.axes, thinning, tokens)
    probed = map_gradients(
        sums.reduce,
        graph,
        samples,
        probe_runs(runs, shapes, edges, _MOST_RUNS),
        shapes=shapes,
        readout=readout,
        edges=edges,
        device=device,
        thinning=thinning,
        wanted=wanted,
        likely_enough=fewest,
    )
    # Tabulating keeps up with two workers in this thread alone.
    workers = min(gradient_workers(graph, shapes, edges, device), 2)
    with contextlib.closing(probed), spare_cores(workers) as for_each:
        for run in probed if edges else ():
            sums.add(run, for_each)
            del run  # or it would stay in memory beside the next
            if _has_converged(sums.noises(), fewest, sums.reach()):
                break
    done = sums.runs
    observed = collect(graph, samples, runs[done:], shapes, wanted, device, first_position=done)
    observed.absorb(sums.observed)
    probe = sums.finished(observed)
    give_back_freed_memory()
    return probe, observed


class _Run(NamedTuple):
    gradients: Gradients  # without its values and slopes
    pairs: dict[str, tuple[Array, Array]]  # those, thinned, as [before, channel, after]


class _Sums:
    """A probe in the making. Runs are added in order, so that the sums are the same every time."""

    def __init__(
        self,
        axes: Mapping[str, int | None],
        thinning: Mapping[str, Thinning],
        tokens: Collection[str],
    ) -> None:
        self._axes, self._strides = axes, {name: each.stride for name, each in thinning.items()}
        self.observed, self._probe = Observations(), Probe()
        self._tables: dict[tuple[str, int], GrowingTable] = {}
        self._edges: list[dict[Edge, float]] = []  # of each run
        self._peaks: dict[str, float] = {}  # the sum of each run's, squared
        self._means: dict[str, list[Array]] = {}  # of each run's channels
        self._tokens: dict[str, list[TokenRows]] = {name: [] for name in tokens}

    @property
    def runs(self) -> int:
        return self._probe.runs

    def reduce(self, position: int, found: Gradients) -> _Run:
        """Several threads may call this at once."""
        pairs = {}
        for name, slopes in found.slopes.items():
            stride, axis, counted = self._strides.get(name, 1), self._axes[name], found.counted
            values = found.values[name]
            if stride == 1:
                x, slopes = (counted.select(each, axis) for each in (on_host(values), slopes))
                x = x.reshape(by_channel(x.shape, axis))
            else:  # thinning has lost the tokens' places
                view = by_channel(values.shape, axis)
                x = picked(values, view, np.arange(position % stride, view[2], stride))
                x, slopes = map(Counted(counted.rows).select, (x, slopes.reshape(x.shape)))
            pairs[name] = np.ascontiguousarray(x), slopes.reshape(x.shape)
        found.values, found.slopes = {}, {}
        return _Run(found, pairs)

    def add(self, run: _Run, for_each: ForEach) -> None:
        probe, found, half = self._probe, run.gradients, self.runs % 2
        channels = found.observed.halves[half]

        def tabulate(name: str) -> None:
            x, g = run.pairs.pop(name)
            if (name, half) not in self._tables:
                self._tables[name, half] = GrowingTable(x.shape)
            with np.errstate(all="ignore"):
                self._tables[name, half].add(x, g, channels[name].largest)
            if name in self._tokens:
                self._tokens[name].append(draw_rows(x[..., 0], g[..., 0], self.runs))

        for name in run.pairs:
            self._means.setdefault(name, []).append(channels[name].mean.astype(np.float32))
        for_each(tabulate, list(run.pairs))
        with np.errstate(all="ignore"):
            _add_to(probe.squares, {name: rows.sum(0) for name, rows in found.squares.items()})
            _add_to(probe.coherent, {name: (rows**2).sum(0) for name, rows in found.sums.items()})
        self._edges.append({edge: _finite(each) for edge, each in found.edges.items()})
        _add_to(probe.edges, self._edges[-1])
        for name, histogram in found.observed.histograms.items():
            self._peaks[name] = self._peaks.get(name, 0.0) + histogram.largest**2
        probe.signals.append(_finite(sum(each.item() for each in found.signals.values())))
        probe.runs += 1
        self.observed.absorb(found.observed)

    def noises(self, observed: Observations | None = None) -> list[float]:
        """By the ranges in `observed`, or else by those so far."""
        ranges = {n: each.largest for n, each in (observed or self.observed).histograms.items()}
        return [sum(g2 * ranges[e.tensor] ** 2 for e, g2 in run.items()) for run in self._edges]

    def reach(self) -> float:
        """The noise with each run's own ranges, over that with all runs' ranges. It is low if rare
        runs set the ranges, and then more of those must be seen."""
        own = sum(g2 * self._peaks[edge.tensor] for edge, g2 in self._probe.edges.items())
        return float(own / self.runs / (sum(self.noises()) or 1))

    def finished(self, observed: Observations) -> Probe:
        """`observed` is of all calibration runs."""
        probe, channels = self._probe, {name: _whole(observed, name) for name in self._means}

        def finish(key: tuple[str, int]) -> tuple[Array, Array]:
            counts, weights = self._tables.pop(key).finished(channels[key[0]].largest)
            stride = self._strides.get(key[0], 1)
            return stride * counts, stride * weights

        keys = sorted(self._tables)
        for key, tables in zip(keys, each_layer(finish, keys, core_count()), strict=True):
            probe.counts[key], probe.weights[key] = tables
        for name, means in self._means.items():
            probe.tabulated[name] = len(means) / self._strides.get(name, 1)
            probe.drift[name] = np.square(np.array(means) - channels[name].mean).sum(0)
        drawn = {name: joined(runs) for name, runs in self._tokens.items() if runs}
        probe.tokens = {name: rows for name, rows in drawn.items() if len(rows.weights)}
        probe.noises = self.noises(observed)
        return probe


def _whole(observed: Observations, name: str) -> ChannelStats:
    first, *others = (half[name] for half in observed.halves if name in half)
    return sum(others, first)


def _finite(value: float) -> float:
    return value if math.isfinite(value) else 0.0


def _add_to(totals: dict[Any, Any], terms: Mapping[Any, Any]) -> None:
    for key, term in terms.items():
        if not np.isfinite(term).all():
            term = np.nan_to_num(term, posinf=0, neginf=0)
        totals[key] = totals.get(key, 0) + term


def _fewest_runs(elements: int, rows: int) -> int:
    """Of runs with so many elements and rows. The number is even, for equal halves."""
    runs = max(_ELEMENTS_IF_ALIKE / max(elements, 1), _FEWEST_SAMPLES / rows)
    return min(2 * math.ceil(runs / 2), _RUNS_IF_ALIKE)


def _has_converged(noises: Sequence[float], fewest: int, reach: float) -> bool:
    runs, effective = len(noises), _effective_runs(noises)
    alike = _ALIKE_IF_SETTLED if reach >= _SETTLED else _ALIKE
    is_enough = effective >= min(alike * runs, _ENOUGH_EFFECTIVE_RUNS)
    return is_enough and runs >= fewest and runs % 2 == 0


def _effective_runs(noises: Sequence[float]) -> float:
    """Kish's effective sample size. It is small where a few runs hold most of the gradient, as the
    images with something in them do for a detector."""
    return float(np.sum(noises) ** 2 / np.square(noises).sum()) if any(noises) else 0.0


def _thinning(
    axes: Mapping[str, int | None], shapes: Mapping[str, Shape], enough: int
) -> dict[str, Thinning]:
    """Every few positions of an image give `enough` values. A prime visits all rows and columns."""
    thinning = {}
    for name, axis in axes.items():
        shape = shapes.get(name, ())
        leading_axes = 0 if axis is None or not shape else axis % len(shape) + 1
        positions = math.prod(shape[leading_axes:])
        for stride in _STRIDES:
            if positions % stride and positions >= stride * enough:
                thinning[name] = Thinning(leading_axes, stride)
                break
    return thinning
