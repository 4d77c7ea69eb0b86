"""The streaming pass: each run is reduced to statistics and dropped."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from trtq.accuracy.calibration.histogram import Histogram
from trtq.accuracy.calibration.padding import Counted, Padding
from trtq.accuracy.calibration.peaks import PeakWatch, peak_of
from trtq.graph.ir import Graph
from trtq.graph.signature import Array, Feed, Shape
from trtq.ort.blame import FloatModelError, blaming_the_model
from trtq.ort.plugins import runnable_part
from trtq.ort.routes import Route, find_routes
from trtq.ort.session import BYTES_PER_ELEMENT, Session, worker_count
from trtq.ort.survey import element_count
from trtq.samples.store import Samples
from trtq.system.progress import track
from trtq.system.threads import ForEach, in_order, spare_cores

ADVICE = "Fewer --samples or --device cuda would shorten it."
# Is shown a run's position, a tensor's name and its values. Several threads may call it at once.
Tap: TypeAlias = Callable[[int, str, Array], None]


@dataclass(frozen=True)
class ChannelStats:
    """Per channel: the extremes, and the sum of `count` values."""

    lowest: Array
    highest: Array
    total: Array
    count: int

    @staticmethod
    def of(values: Array, axis: int | None) -> ChannelStats:
        rows = by_channel(values, axis)
        lowest, highest = rows.min((0, 2), initial=np.inf), rows.max((0, 2), initial=-np.inf)
        total = np.einsum("bca->c", rows).astype(np.float64)  # thrice as fast as sum
        return ChannelStats(lowest, highest, total, rows.shape[0] * rows.shape[2])

    def __add__(self, other: ChannelStats) -> ChannelStats:
        return ChannelStats(
            np.minimum(self.lowest, other.lowest),
            np.maximum(self.highest, other.highest),
            self.total + other.total,
            self.count + other.count,
        )

    def farthest_from(self, centres: Array | float) -> Array:
        """0 if there are no values."""
        return np.asarray(np.maximum(np.maximum(self.highest - centres, centres - self.lowest), 0))

    @property
    def largest(self) -> Array:
        return self.farthest_from(0.0)

    @property
    def mean(self) -> Array:
        return self.total / max(self.count, 1)


def by_channel(values: Array, axis: int | None) -> Array:
    """A view as [before, channel, after]. With no axis, everything is one channel."""
    if axis is None:
        return values.reshape(1, 1, -1)
    shape, axis = values.shape, axis % values.ndim
    return values.reshape(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))


@dataclass
class Observations:
    """`halves` holds the channels of alternate runs apart, to fit on one and check on the other."""

    histograms: dict[str, Histogram] = field(default_factory=dict)
    peaks: dict[str, float] = field(default_factory=dict)
    halves: tuple[dict[str, ChannelStats], dict[str, ChannelStats]] = field(
        default_factory=lambda: ({}, {})
    )
    skimmed: int = 0  # runs that gave only their extremes

    def absorb(self, other: Observations) -> None:
        self.skimmed += other.skimmed
        for name, histogram in other.histograms.items():
            before = self.histograms.get(name)
            self.histograms[name] = histogram if before is None else before + histogram
        for name, peak in other.peaks.items():
            self.peaks[name] = max(peak, self.peaks.get(name, 0.0))
        for mine, theirs in zip(self.halves, other.halves, strict=True):
            for name, channels in theirs.items():
                mine[name] = mine[name] + channels if name in mine else channels


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """Histograms of `tensors`, peaks of `watched`, and channel statistics along `axes`. `tap` sees
    the tensors in `axes`. Only the peaks are of `padding` too. Runs after the first `enough` give
    only their extremes."""

    tensors: Collection[str]
    watched: Collection[str] = ()
    axes: Mapping[str, int | None] = field(default_factory=dict)
    tap: Tap | None = None
    padding: Padding = field(default_factory=Padding)
    enough: int | None = None


class Observer:
    """Adds outputs to `graph`, and reduces each run's to what is `wanted`."""

    def __init__(self, graph: Graph, wanted: Wanted, samples: Samples) -> None:
        known = graph.all_tensors()
        self.tensors = [name for name in wanted.tensors if name in known]
        self._wanted, self._samples = wanted, samples.count  # that are read in full
        if wanted.enough is not None:
            self._samples = min(samples.count, wanted.enough * samples.rows_per_run)
        graph.outputs += [known[name] for name in self.tensors]
        self._watch = PeakWatch(graph, set(wanted.watched) - set(self.tensors))

    def reduce(
        self, position: int, results: Feed, counted: Counted, for_each: ForEach
    ) -> Observations:
        """The run's `position` among all runs decides its half. `results` lose the tensors."""
        found, wanted = Observations(peaks=self._watch.peaks(results)), self._wanted

        def summarize(name: str) -> None:
            whole = results.pop(name)
            values = counted.select(whole, wanted.axes.get(name, -1))
            found.histograms[name] = histogram = _histogram(name, values, self._samples)
            found.peaks[name] = math.inf if histogram.has_infinity else histogram.largest
            if values is not whole:
                found.peaks[name] = float(np.nanmax(np.abs(whole), initial=0))
            if name in wanted.axes:
                if histogram.has_infinity:
                    values = np.nan_to_num(values, posinf=0, neginf=0)
                found.halves[position % 2][name] = ChannelStats.of(values, wanted.axes[name])
                if wanted.tap:
                    wanted.tap(position, name, values)

        for_each(summarize, self.tensors)
        return found


def collect(
    graph: Graph,
    samples: Samples,
    runs: Sequence[int],
    shapes: Mapping[str, Shape],
    wanted: Wanted,
    device: str = "cpu",
    *,
    first_position: int = 0,
) -> Observations:
    """`first_position` is the number of runs that were observed before these."""
    observed = Observations(histograms=dict.fromkeys(wanted.tensors, Histogram.of(np.zeros(0))))
    part = runnable_part(graph)
    positions = {run: position for position, run in enumerate(runs, first_position)}
    count = len(runs) if wanted.enough is None else max(wanted.enough - first_position, 0)
    read, skimmed = (runs[:count], runs[count:]) if part.outputs else ((), ())
    for route in find_routes(part, samples, read, device) if read else ():
        for found in _observations(route, samples, positions, shapes, wanted, device):
            observed.absorb(found)
    if skimmed:
        observed.absorb(_skimmed(part, samples, skimmed, shapes, wanted, device))
    return observed


def _observations(
    route: Route,
    samples: Samples,
    positions: Mapping[int, int],
    shapes: Mapping[str, Shape],
    wanted: Wanted,
    device: str,
) -> Iterator[Observations]:
    """One for each run."""
    probe = route.graph.clone()
    own_outputs, probe.outputs = list(probe.outputs), []
    observer = Observer(probe, wanted, samples)
    probe.outputs = probe.outputs or own_outputs
    workers = worker_count(4 * element_count(shapes, observer.tensors), device)
    session = Session(probe.tidy(), device, fuse=True, workers=workers, runs=len(route.runs))

    def reduce(job: tuple[int, Feed]) -> Observations:
        run, feed = job
        feed = wanted.padding.shortened(feed, positions[run])
        with blaming_the_model(feed):
            results = session(feed)
        counted = wanted.padding.counted(samples, run, feed)
        return observer.reduce(positions[run], results, counted, for_each)

    jobs = zip(route.runs, samples.feeds(route.runs), strict=True)
    label = "Calibrating" if observer.tensors else "Finding the peaks"
    with spare_cores(workers) as for_each:
        yield from track(in_order(reduce, jobs, workers), label, len(route.runs), ADVICE)


def _skimmed(
    graph: Graph,
    samples: Samples,
    runs: Sequence[int],
    shapes: Mapping[str, Shape],
    wanted: Wanted,
    device: str,
) -> Observations:
    """The peaks, each channel's extremes, and histograms of one value: the largest."""
    probe, observed = graph.clone(), Observations(skimmed=len(runs))
    others = {
        name: [each for each in range(len(shapes[name])) if each != axis]
        for name, axis in wanted.axes.items()
        if axis is not None
    }
    probe.outputs = []
    watch = PeakWatch(probe, [*wanted.watched, *wanted.tensors], others)
    largest = max(map(math.prod, shapes.values()))
    workers = worker_count(BYTES_PER_ELEMENT * largest, device)
    session = Session(probe.tidy(), device, fuse=True, workers=workers, runs=len(runs))

    def run(feed: Feed) -> Feed:
        with blaming_the_model(feed):
            return session(feed)

    ends: tuple[dict[str, tuple[Array, Array]], ...] = ({}, {})  # of each half
    results = in_order(run, samples.feeds(runs), workers)
    for position, result in enumerate(track(results, "Finding the extremes", len(runs), ADVICE)):
        half = ends[position % 2]
        for name, (lowest, highest) in watch.ranges(result).items():
            low, high = half.get(name, (lowest, highest))
            half[name] = np.fmin(low, lowest), np.fmax(high, highest)
    for half, channels in zip(ends, observed.halves, strict=True):
        for name, both in half.items():
            observed.peaks[name] = max(peak_of(*both), observed.peaks.get(name, 0.0))
            if name in wanted.axes:
                lowest, highest = np.nan_to_num(both, posinf=0, neginf=0)
                channels[name] = ChannelStats(lowest, highest, np.zeros(len(lowest)), 0)
    for name in observed.peaks.keys() & wanted.tensors:
        observed.histograms[name] = Histogram.of(np.array([observed.peaks[name]]))
    return observed


def _histogram(name: str, values: Array, samples: int) -> Histogram:
    try:
        return Histogram.of_batch(values, samples)
    except ValueError:
        raise FloatModelError(
            f"the float model itself produces NaN on this data, in tensor {name!r}, before any "
            "quantization. Check the data's range and preprocessing, and the model's weights."
        ) from None
