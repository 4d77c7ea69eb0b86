"""For each channel of each quantized tensor: how often each value occurs, and how much an
error there matters. Every later choice of recovery is made from these tables, with no more passes.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trtq.calibration.collect import ChannelStats, by_channel
from trtq.evaluate.gradient import USUAL_RUNS, Gradients, gradient_workers, map_gradients
from trtq.graph.ir import Graph
from trtq.plan.placement import Edge
from trtq.samples.store import Samples
from trtq.signature import Array, Shape
from trtq.threads import spare_cores

BINS = 48
# Bin b holds magnitudes up to (b / 47)**2 of the channel's largest: fine at both ends.
CENTRES = (np.maximum(np.arange(BINS) - 0.5, 0) / (BINS - 1)) ** 2
SIGNED_CENTRES = np.concatenate([-CENTRES[:0:-1], CENTRES])  # a table has the bins of either sign
MOST_RUNS = 128
_ENOUGH_EFFECTIVE_RUNS = 20
_ENOUGH_VALUES = 1000  # of a channel in one run
_STRIDES = (13, 11, 7, 5, 3)
_CHUNK = 1 << 15  # stays in the processor's cache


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
    # By the run's position: sum(g**2 * range**2), which its noise is proportional to; its signal.
    noises: dict[int, float] = field(default_factory=dict)
    signals: dict[int, float] = field(default_factory=dict)

    @property
    def effective_runs(self) -> float:
        """Kish's effective sample size. It is small where a few runs hold most of the gradient, as
        the images with something in them do for a detector."""
        noises = np.array(list(self.noises.values()))
        return float(noises.sum() ** 2 / np.square(noises).sum()) if noises.any() else 0.0

    def absorb(self, other: Probe) -> None:
        self.runs += other.runs
        for name in vars(self).keys() - {"runs"}:
            table = getattr(self, name)
            for key, value in getattr(other, name).items():
                if not np.isfinite(value).all():
                    value = np.nan_to_num(value, posinf=0, neginf=0)
                table[key] = table[key] + value if key in table else value


def run_probe(
    graph: Graph,
    samples: Samples,
    runs: Sequence[int],
    *,
    shapes: Mapping[str, Shape],
    weights: Mapping[str, Array],
    edges: Sequence[Edge],
    axes: Mapping[str, int | None],
    channels: Mapping[str, ChannelStats],
    device: str,
) -> Probe:
    """`channels` are of all calibration runs.

    It goes past the usual number of `runs` only while a few of them outweigh the rest.
    """
    ranges = {name: float(each.largest.max(initial=0)) for name, each in channels.items()}
    means = {name: each.mean for name, each in channels.items()}
    peaks = {name: each.largest for name, each in channels.items()}

    def reduce(position: int, found: Gradients) -> Probe:
        probe = Probe(1, edges=found.edges)

        def tabulate(name: str) -> None:
            x, g = (by_channel(each.pop(name), axes[name]) for each in (found.values, found.slopes))
            key, stride = (name, position % 2), _stride(x.shape[2])
            probe.tabulated[name], some = 1 / stride, np.s_[:, :, position % stride :: stride]
            with np.errstate(all="ignore"):
                tables = _tables(np.ascontiguousarray(x[some]), g[some], peaks[name])
                probe.counts[key], probe.weights[key] = (stride * table for table in tables)
                probe.drift[name] = (x.sum((0, 2)) / max(x[:, 0].size, 1) - means[name]) ** 2

        with np.errstate(all="ignore"):
            probe.squares = {name: rows.sum(0) for name, rows in found.squares.items()}
            probe.coherent = {name: (rows**2).sum(0) for name, rows in found.sums.items()}
        probe.noises[position] = sum(g2 * ranges[e.tensor] ** 2 for e, g2 in found.edges.items())
        probe.signals[position] = sum(each.item() for each in found.signals.values())
        for_each(tabulate, list(found.slopes))
        return probe

    total = Probe()
    probes = map_gradients(
        reduce, graph, samples, runs, shapes=shapes, weights=weights, edges=edges, device=device
    )
    with (
        spare_cores(gradient_workers(shapes, edges, device)) as for_each,
        contextlib.closing(probes),
    ):
        for probe in probes:
            total.absorb(probe)
            may_stop = total.runs >= USUAL_RUNS and total.runs % 2 == 0  # with equal halves
            if may_stop and total.effective_runs >= _ENOUGH_EFFECTIVE_RUNS:
                break
    return total


def _stride(positions: int) -> int:
    """Of a large image, every few positions are enough. A prime visits all rows and columns."""
    fitting = (each for each in _STRIDES if positions % each and positions >= each * _ENOUGH_VALUES)
    return next(fitting, 1)


def _tables(x: Array, g: Array, largest: Array) -> tuple[Array, Array]:
    """Counts are the real part of one table and sum(g**2) the imaginary, so one pass adds both."""
    width = len(SIGNED_CENTRES)
    table = np.zeros((x.shape[1], width), np.complex128)
    zeros = np.arange(x.shape[1], dtype=np.float32)[:, None] * width + (BINS - 1)
    terms = np.ones(min(x.size, _CHUNK), np.complex128)
    stretch = ((BINS - 1) ** 2 / np.maximum(largest, 1e-30)).astype(np.float32)[:, None]
    for chunk in _chunks(x.shape):
        channels = chunk[1]
        bins = np.abs(x[chunk])
        bins *= stretch[channels]
        np.ceil(np.sqrt(bins, out=bins), out=bins)
        np.fmin(bins, BINS - 1, out=bins)
        np.copysign(bins, x[chunk], out=bins)
        bins += zeros[: bins.shape[1]]
        terms.imag[: bins.size] = np.square(g[chunk]).ravel()
        np.add.at(table[channels].ravel(), bins.astype(np.intp).ravel(), terms[: bins.size])
    return table.real.astype(np.float32), table.imag.astype(np.float32)


def _chunks(shape: Shape) -> Iterator[tuple[slice, ...]]:
    """Consecutive parts of an array, each of at most `_CHUNK` elements."""
    slices = []
    for axis, size in enumerate(shape):
        step = max(1, _CHUNK // max(math.prod(shape[axis + 1 :]), 1))
        slices.append([slice(start, start + step) for start in range(0, size, step)])
    return itertools.product(*slices)
