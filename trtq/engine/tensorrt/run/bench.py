"""Timing engines by trtexec's method.

After a warm-up, each engine runs for at least the duration and the iterations asked, between CUDA
events, once without transfers and once with them. Engines take turns in short slices and in a
rotating order, so that clocks and heat treat them alike.
"""

from __future__ import annotations

import contextlib
import itertools
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from trtq.engine.tensorrt.run.cuda_graph import CudaGraph, capture
from trtq.engine.tensorrt.run.cuda_memory import Gpu
from trtq.engine.tensorrt.run.engine_file import open_engine_file
from trtq.engine.tensorrt.run.execution import Execution
from trtq.engine.tensorrt.run.layer_times import with_layer_times
from trtq.engine.tensorrt.run.workloads import Workload, rounds_of
from trtq.errors import InputError
from trtq.options import BenchOptions
from trtq.results import Timing
from trtq.system.progress import Progress, track

_SLICE_S = 0.1
_IN_FLIGHT = 2  # the next run is queued while one is awaited, so that the GPU never idles
_MOST_VARIATION = 0.025
_PARTS = 10


@dataclass
class Series:
    """The latency of each run, and the wall time that all of them took."""

    latencies_ms: list[float] = field(default_factory=list)
    wall_s: float = 0.0

    def progress(self, options: BenchOptions) -> float:
        timed = self.wall_s / options.duration if options.duration else 1.0
        return min(timed, len(self.latencies_ms) / options.iterations, 1.0)

    def percentile(self, rank: int) -> float:
        """An observed value, never an interpolated one."""
        ordered = sorted(self.latencies_ms)
        return ordered[-1 - (100 - rank) * len(ordered) // 100]

    @property
    def throughput_qps(self) -> float:
        return len(self.latencies_ms) / self.wall_s

    @property
    def variation(self) -> float:
        mean = statistics.fmean(self.latencies_ms)
        return float(np.std(self.latencies_ms)) / mean if mean else 0.0

    @property
    def median_variation(self) -> float:
        """How far the median moves as time passes: the runs are cut, in order, into ten parts, and
        this is the interquartile range of their medians. Single runs scatter far more."""
        parts = np.array_split(self.latencies_ms, min(_PARTS, len(self.latencies_ms)))
        low, middle, high = np.percentile([np.median(part) for part in parts], [25, 50, 75])
        return float((high - low) / middle) if middle else 0.0


def time_engines(paths: Sequence[Path], options: BenchOptions) -> list[Timing]:
    """A timing of every engine for each --dims, or with no shapes given for each profile."""
    if not paths:
        raise InputError("there is nothing to time. Give at least one engine file.")
    plans = [open_engine_file(path) for path in paths]
    gpu = Gpu("timing an engine")
    with gpu.current(), contextlib.ExitStack() as stack:
        executions = []
        for plan in plans:
            execution = Execution(plan, gpu, options, for_timing=True)
            executions.append(stack.enter_context(contextlib.closing(execution)))
        timings, rounds = [], rounds_of(plans, executions, options)
        for workloads in rounds:
            with contextlib.ExitStack() as running:
                runners = [
                    running.enter_context(contextlib.closing(_Runner(workload, options)))
                    for workload in workloads
                ]
                _measure(runners, options)
                timings += [runner.timing() for runner in runners]
        if not options.layers:
            return timings
        nodes = {plan.path: plan.known_nodes() for plan in plans}
        timed = zip(timings, itertools.chain.from_iterable(rounds), strict=True)
        return [
            with_layer_times(timing, workload, nodes[workload.execution.path], options)
            for timing, workload in track(timed, "Timing layers", len(timings))
        ]


def _measure(runners: list[_Runner], options: BenchOptions) -> None:
    with Progress("Timing", 100) as progress:
        for runner in runners:
            runner.run(Series(), options.warm_up / 1000, transfers=False)
        turns = [(runner, runner.compute, False) for runner in runners]
        turns += [(runner, runner.whole, True) for runner in runners]
        shown = 0
        # Those that have enough keep running with the rest, so that all see the same minutes.
        while (done := min(series.progress(options) for _, series, _ in turns)) < 1:
            progress.advance(int(100 * done) - shown)
            shown = int(100 * done)
            for runner, series, transfers in turns:
                runner.run(series, min(_SLICE_S, options.duration), transfers)
            turns = turns[1:] + turns[:1]


class _Runner:
    def __init__(self, workload: Workload, options: BenchOptions) -> None:
        self.compute, self.whole = Series(), Series()
        self._execution = execution = workload.execution
        feed = workload.random_feed()
        self._shapes = {name: values.shape for name, values in feed.items()}
        execution.bind(feed, workload.profile)
        execution.upload()
        execution.enqueue()  # the first run with new shapes does work that must not be captured
        execution.stream.synchronize()
        self._graph: CudaGraph | None = None
        if options.cuda_graph and execution.can_be_captured:
            self._graph = capture(execution.enqueue, execution.stream.handle)
        api = execution.gpu.api
        self._events = [(api.event(), api.event()) for _ in range(_IN_FLIGHT)]

    def run(self, series: Series, seconds: float, transfers: bool) -> None:
        """Add at least one run, and about `seconds` of them, to `series`."""
        execution, stream = self._execution, self._execution.stream
        launch = execution.enqueue if self._graph is None else self._graph.launch
        began, queued, finished = time.perf_counter(), 0, 0
        while True:
            if not queued or time.perf_counter() - began < seconds:
                start, end = self._events[queued % _IN_FLIGHT]
                start.record(stream)
                if transfers:
                    execution.upload()
                launch()
                if transfers:
                    execution.download()
                end.record(stream)
                queued += 1
                if queued - finished < _IN_FLIGHT:
                    continue
            if finished == queued:
                break
            start, end = self._events[finished % _IN_FLIGHT]
            end.synchronize()
            series.latencies_ms.append(start.time_till(end))
            finished += 1
        series.wall_s += time.perf_counter() - began

    def timing(self) -> Timing:
        compute = self.compute
        return Timing(
            engine=str(self._execution.path),
            gpu=self._execution.gpu.name,
            median_ms=statistics.median(compute.latencies_ms),
            p90_ms=compute.percentile(90),
            p95_ms=compute.percentile(95),
            p99_ms=compute.percentile(99),
            throughput_qps=compute.throughput_qps,
            median_with_transfers_ms=statistics.median(self.whole.latencies_ms),
            throughput_with_transfers_qps=self.whole.throughput_qps,
            iterations=len(compute.latencies_ms),
            variation=compute.variation,
            median_variation=compute.median_variation,
            stable=compute.variation <= _MOST_VARIATION,
            cuda_graph=self._graph is not None,
            shapes=self._shapes,
            profile=self._execution.profile,
        )

    def close(self) -> None:
        try:
            self._execution.stream.synchronize()
        finally:
            self._events.clear()
            if self._graph is not None:
                self._graph.close()
