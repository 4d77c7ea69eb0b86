"""The streaming pass: each run is reduced to statistics and dropped."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from trtq.accuracy.calibration.batches import Batch, batches, lie_by_row
from trtq.accuracy.calibration.histogram import LEAST_THINNED, Histogram
from trtq.accuracy.calibration.padding import Counted, Padding
from trtq.accuracy.calibration.peaks import PeakWatch, peak_of
from trtq.graph.ir import Graph
from trtq.graph.signature import Array, Feed, Shape
from trtq.ort.blame import FloatModelError, blaming_the_model
from trtq.ort.on_device import Reduced, Values, on_host, reduced
from trtq.ort.plugins import runnable_part
from trtq.ort.routes import Route, find_routes
from trtq.ort.session import BYTES_PER_ELEMENT, Session, worker_count
from trtq.ort.survey import element_count
from trtq.samples.store import Samples
from trtq.system.progress import Progress, track
from trtq.system.threads import ForEach, in_order, spare_cores

ADVICE = "Fewer --samples or --device cuda would shorten it."
# Is shown a run's position, a tensor's name, its values, and the number of runs that they are of.
# Several threads may call it at once.
Tap: TypeAlias = Callable[[int, str, Values, int], None]


@dataclass(frozen=True)
class ChannelStats:
    """Per channel: the extremes, and the sum of `count` values."""

    lowest: Array
    highest: Array
    total: Array
    count: int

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


def by_channel(shape: Shape, axis: int | None) -> Shape:
    """As [before, channel, after]. With no axis, everything is one channel."""
    if axis is None:
        return 1, 1, math.prod(shape)
    axis %= len(shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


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
        self, position: int, results: Feed, counted: Counted, for_each: ForEach, runs: int = 1
    ) -> Observations:
        """`results` are of so many `runs`, and lose the tensors. The `position` of the first among
        all runs decides their half."""
        found, wanted = Observations(peaks=self._watch.peaks(results)), self._wanted

        def summarize(name: str) -> None:
            whole: Values = results.pop(name)
            axis, values = wanted.axes.get(name), whole
            if not counted.is_all:
                values = counted.select(whole := on_host(whole), wanted.axes.get(name, -1))
            view = _by_row(values.shape, axis)
            by_row = reduced(values, view)
            rows = self._samples * view[0] / max(counted.rows.sum(), 1)
            found.histograms[name] = histogram = _histogram(name, values, by_row, rows)
            found.peaks[name] = math.inf if histogram.has_infinity else histogram.largest
            if values is not whole:
                found.peaks[name] = float(np.nanmax(np.abs(on_host(whole)), initial=0))
            if name in wanted.axes:
                if histogram.has_infinity:
                    values = np.nan_to_num(on_host(values), posinf=0, neginf=0)
                    by_row = reduced(values, view)
                found.halves[position % 2][name] = _channels(by_row, view)
                if wanted.tap:
                    wanted.tap(position, name, values, runs)

        for_each(summarize, self.tensors)
        return found


def _by_row(shape: Shape, axis: int | None) -> Shape:
    """As [row, before, channel, after]. The rows are those of a batch of large samples."""
    if math.prod(shape[1:]) < LEAST_THINNED or (axis is not None and not axis % len(shape)):
        return 1, *by_channel(shape, axis)
    return shape[0], *by_channel((1, *shape[1:]), axis)


def _channels(by_row: Reduced, view: Shape) -> ChannelStats:
    rows, before, _, after = view
    return ChannelStats(
        by_row.lowest.min(0, initial=np.inf),
        by_row.highest.max(0, initial=-np.inf),
        by_row.total.sum(0, np.float64),
        rows * before * after,
    )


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
    """One for each run, or batch of short runs."""
    probe = route.graph.clone()
    own_outputs, probe.outputs = list(probe.outputs), []
    observer = Observer(probe, wanted, samples)
    probe.outputs = probe.outputs or own_outputs
    workers = worker_count(4 * element_count(shapes, observer.tensors), device)
    session = Session(
        probe.tidy(),
        device,
        fuse=True,
        workers=workers,
        runs=len(route.runs),
        kept=observer.tensors,
    )

    def reduce(batch: Batch) -> tuple[int, Observations]:
        with blaming_the_model(batch.feed):
            results = session(batch.feed)
        found = observer.reduce(batch.position, results, batch.counted, for_each, batch.runs)
        return batch.runs, found

    may_stack = not route.branches and lie_by_row(shapes.get(name, ()) for name in observer.tensors)
    runs = {run: positions[run] for run in route.runs}
    label = "Calibrating" if observer.tensors else "Finding the peaks"
    with spare_cores(workers) as for_each, Progress(label, len(runs), ADVICE) as progress:
        for count, found in in_order(
            reduce, batches(samples, runs, wanted.padding, may_stack=may_stack), workers
        ):
            yield found
            progress.advance(count)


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


def _histogram(name: str, values: Values, by_row: Reduced, rows: float) -> Histogram:
    extremes = np.concatenate([by_row.lowest.min(1, initial=0), by_row.highest.max(1, initial=0)])
    try:
        return Histogram.of_batch(values, extremes, rows)
    except ValueError:
        raise FloatModelError(
            f"the float model itself produces NaN on this data, in tensor {name!r}, before any "
            "quantization. Check the data's range and preprocessing, and the model's weights."
        ) from None
