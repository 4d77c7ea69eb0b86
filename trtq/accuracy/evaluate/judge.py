"""Measuring candidates against the user's model, which is run only once."""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from trtq.accuracy.calibration.collect import ADVICE
from trtq.accuracy.calibration.padding import Padding, find_padding
from trtq.accuracy.calibration.peaks import KnownPeaks
from trtq.accuracy.evaluate.checkpoints import Checkpoints, Resumption
from trtq.accuracy.evaluate.judged import find_judged_tensors, force
from trtq.accuracy.evaluate.labelled import Labelled
from trtq.accuracy.evaluate.measurement import Agreements, Measurement
from trtq.accuracy.evaluate.readout import Readout
from trtq.accuracy.evaluate.reference import Expected, Reference
from trtq.accuracy.evaluate.simulation import simulation
from trtq.accuracy.evaluate.streaming import stream_through
from trtq.accuracy.tasks.find_task import find_tasks
from trtq.accuracy.tasks.task import Case, Clues, Labels, Namer, Task
from trtq.errors import InputError
from trtq.graph.convert import nested
from trtq.graph.ir import Graph
from trtq.graph.signature import Feed, Shape
from trtq.options import RAW
from trtq.ort.blame import FloatModelError
from trtq.ort.plugins import ending_at, runnable_part
from trtq.ort.session import BYTES_PER_ELEMENT, Runner, worker_count
from trtq.plan.narrowing import is_fp32
from trtq.results import Accuracy, Agreement, Example, TaskScore
from trtq.samples.store import Samples
from trtq.system.progress import track, warn
from trtq.system.threads import in_order

_EXAMPLES = 4
_AFRESH = Resumption(restored={}, kept={})


@dataclass(frozen=True, kw_only=True)
class Criteria:
    """What a candidate is judged against, and by."""

    original: Graph | None = None  # the user's file, so that a fault in normalizing shows as error
    is_quantized: bool = False  # the original is, so it is simulated too
    task: Task | str | None = None  # the kind asked for, or the user's own agreement
    is_required: bool = False  # the user set a floor or a metric, so no figure is an error
    labels: Labels | None = None
    class_names: Mapping[int, str] = field(default_factory=dict)
    device: str = "cpu"


class Lost(Exception):
    """A trial's first samples already have more error than it may have on all."""


class Judge:
    """`graph` is the normalized model, and `shapes` are of its tensors. `held_out` says whether
    the candidates' ranges were fitted to other samples than `runs`, if that is known.

    A model with a plugin is judged at what the plugin reads, and a stream on its own state.

    `peaks` are of the `watched` tensors, if the user's model has them all.
    """

    def __init__(
        self,
        graph: Graph,
        samples: Samples,
        runs: Sequence[int],
        shapes: Mapping[str, Shape],
        criteria: Criteria,
        *,
        held_out: bool | None = None,
        watched: Collection[str] = (),
    ) -> None:
        part = runnable_part(graph)
        self._is_cut, graph = part is not graph, nested(part)
        self.tensors, self.device = find_judged_tensors(graph, shapes), criteria.device
        if samples.stream:  # its runs that are not judged have no decisions to give
            self.tensors = replace(self.tensors, forced=())
        self._samples, self._runs, self._held_out = samples, runs, held_out
        self._outputs = [tensor.name for tensor in graph.outputs]
        largest = max(map(math.prod, shapes.values()), default=0)
        self._workers = worker_count(BYTES_PER_ELEMENT * largest, self.device)
        self._is_quantized, self._shapes = criteria.is_quantized, shapes
        self._model, self._reference = self._first_reference(graph, criteria.original, watched)
        self._references = [self._reference]
        self._checkpoints = Checkpoints(len(runs), shapes)
        self.peaks = KnownPeaks(runs, self._reference.peaks) if self._reference.peaks else None
        try:
            self._find_the_readout(graph, criteria)
        except BaseException:
            self._reference.close()
            raise

    def _find_the_readout(self, graph: Graph, criteria: Criteria) -> None:
        samples, model, asked = self._samples, self._reference.session, criteria.task
        assert model is not None
        first, feed = next(iter(self._reference)), samples[self._runs[0]]
        clues = Clues(
            graph=graph,
            judged=self.tensors.judged or tuple(self._outputs),
            feed=feed,
            values=first.values,
            runs=self._expected_outputs,
            run=model,
        )
        self.tasks = find_tasks(clues, asked if isinstance(asked, str) else None)
        unread = {name for task in self.tasks for name in task.unread}

        def read_results(feed: Feed) -> Feed:
            return {n: x for n, x in model(feed).items() if n in clues.judged and n not in unread}

        padding = Padding() if asked == RAW else find_padding(samples, read_results)
        self.readout = Readout(
            clues, self.tasks, padding, padding.counted(samples, first.run, feed)
        )
        self._leading = [asked, *self.tasks] if isinstance(asked, Task) else self.tasks

        self._next_steps: dict[int, Feed] = {}  # the float model's, by run
        itself = Measurement(samples, self.readout, clues.judged, self._reference.parts)
        for expected, feed in zip(self._reference, samples.feeds(self._runs), strict=True):
            itself.add(self._case(expected, feed, expected.values), expected)
            if unread and not samples.stream:
                later = self._next_step(model, feed, expected.values, expected.values)
                self._next_steps[expected.run] = {
                    n: later[n] for n in clues.judged if n not in unread
                }
        self._signals = itself.read
        raw = itself.raw or itself.read
        self.readout.weigh(itself.read.weights(len(self._runs)), raw.weights(len(self._runs)))
        if not itself.read.has_signal:
            _complain_of_no_signal(criteria)
        self.labelled: Labelled | None = None
        if labels := criteria.labels:
            names = criteria.class_names
            self.labelled = Labelled(labels, names, samples, self.tasks, model, self._workers)
        self._reference.session = None

    def __enter__(self) -> Judge:
        return self

    def __exit__(self, *_: object) -> None:
        for reference in self._references:
            reference.close()
        self._checkpoints.close()

    def also_try(self, suspects: Collection[int]) -> None:
        """The worst sample is seldom among those held out, so seek it among these runs as well."""
        runs = sorted(set(suspects).intersection(range(len(self._samples))) - set(self._all_runs))
        if runs:
            label = "Running the most fragile samples"
            self._references.append(self._run_reference(self._model, runs, label=label))
            self._references[-1].session = None
            self._checkpoints.close()
            self._checkpoints = Checkpoints(len(self._all_runs), self._shapes)

    @property
    def _all_runs(self) -> list[int]:
        return sorted(run for reference in self._references for run in reference.runs)

    def simulate(
        self,
        candidate: Graph,
        label: str = "Measuring accuracy",
        *,
        resume: bool = False,
        needs_db: float = -math.inf,
    ) -> Accuracy:
        """Run a Q/DQ graph with every node meaning just what it says. Candidates that `resume`
        skip what they have in common with earlier ones. Raises Lost as soon as the figure can no
        longer reach `needs_db`."""
        session, present, resumption = self._session(candidate, resume=resume)
        is_forced = bool(self.tensors.forced)
        agreements = Agreements([] if is_forced else self._leading)
        measurement = self._measure(
            session, present, agreements, label, self._workers, resumption, needs_db=needs_db
        )
        if is_forced and (agreements := Agreements(self._leading)).outputs:
            # In the task's terms, the model's own decisions count.
            session = simulation(ending_at(candidate, self._outputs), self.device, self._workers)
            for case, _ in self._results(session, "Measuring agreement", self._workers):
                if case.run in self._runs:
                    agreements.add(case)
        return self._accuracy(measurement, agreements, "simulation")

    def run_engine(self, engine: Runner) -> Accuracy:
        """Only an engine's outputs can be seen, and it cannot be given decisions."""
        inputs, agreements = self._samples.shapes.keys(), Agreements(self._leading)
        measurement = self._measure(
            lambda feed: engine({name: feed[name] for name in inputs}),
            self._judged([name for name in self.tensors.judged if name in self._outputs]),
            agreements,
            "Running the engine",
            workers=1,
            goes_on=False,  # its profile may have no room for the next step
        )
        return self._accuracy(measurement, agreements, "engine")

    def against_the_labels(self, candidate: Graph | Runner) -> TaskScore | None:
        """Of a Q/DQ graph or an engine."""
        if self.labelled is None:
            return None
        if not isinstance(candidate, Graph):
            return self.labelled.score(candidate)
        graph, runs = ending_at(candidate, self._outputs), len(self._samples)
        session = simulation(graph, self.device, self._workers, runs)
        return self.labelled.score(session, self._workers)

    def agreement_with_itself(self) -> Agreement | None:
        """What a perfect candidate would get. None if there is nothing to compare."""
        agreements = Agreements(self._leading)
        for expected, feed in zip(self._reference, self._samples.feeds(self._runs), strict=True):
            agreements.add(self._case(expected, feed, expected.values))
        return agreements.added_to(Accuracy()).agreement

    def examples(self, candidate: Graph, namer: Namer) -> tuple[Example, ...]:
        """The worst samples of `candidate`, as a person would look at them."""
        if not self.tasks:
            return ()
        label, found = "Drawing the worst samples", {}
        session, present, resumption = self._session(candidate, resume=True)
        measurement = self._measure(
            session, present, Agreements([]), label, self._workers, resumption
        )
        worst = measurement.by_sample()[:_EXAMPLES]
        session = simulation(ending_at(candidate, self._outputs), self.device)
        for case, _ in self._results(session, label, 1, only={each.run for each in worst}):
            for each in (each for each in worst if each.run == case.run):
                shown = self.tasks[0].show(case, each.row, namer)
                found[each] = replace(shown, name=each.name, sqnr_db=each.sqnr_db)
        return tuple(found[each] for each in worst if found[each].pictures or found[each].changes)

    @property
    def judges_outputs(self) -> bool:
        """Whether outputs are enough to judge by, as they must be for an engine."""
        are_outputs = set(self.tensors.judged) <= {*self._outputs, *self.tensors.deciding}
        return are_outputs and not self.tensors.forced and not self._is_cut

    def _first_reference(
        self, graph: Graph, original: Graph | None, watched: Collection[str]
    ) -> tuple[Graph, Reference]:
        needed = {*self.tensors.judged, *self.tensors.forced, *self._outputs}
        if original is None or not needed <= original.all_tensors().keys():
            return graph, self._run_reference(graph, self._runs, watched)
        try:
            original = ending_at(original, self._outputs)
            return original, self._run_reference(original, self._runs, watched)
        except FloatModelError as error:
            reference = self._run_reference(graph, self._runs, watched)
            warn(
                "accuracy is measured against trtq's normalized copy of the model, since ONNX "
                f"Runtime cannot run the file as it is: {error.cause}"
            )
            return graph, reference

    def _run_reference(
        self,
        model: Graph,
        runs: Sequence[int],
        watched: Collection[str] = (),
        label: str = "Running the float model",
    ) -> Reference:
        in_fp32 = {name for name, tensor in model.all_tensors().items() if is_fp32(tensor)}
        can_watch = in_fp32.issuperset(watched) and not self._is_quantized
        return Reference(
            model,
            self.tensors,
            self._samples,
            runs,
            is_quantized=self._is_quantized,
            device=self.device,
            workers=self._workers,
            watched=watched if can_watch else (),
            label=label,
        )

    def _judged(self, present: Sequence[str]) -> Sequence[str]:
        return present or self._outputs

    def _expected_outputs(self) -> Iterator[Feed]:
        return ({name: each.values[name] for name in self._outputs} for each in self._reference)

    def _session(
        self, candidate: Graph, *, resume: bool
    ) -> tuple[Runner, Sequence[str], Resumption]:
        """With the judged tensors that it gives."""
        graph, stream = nested(candidate).clone(), self._samples.stream
        force(graph, self.tensors)
        known = graph.all_tensors()
        present = self._judged([name for name in self.tensors.judged if name in known])
        wanted = [*present, *(stream.pairs if stream else ())]
        wanted += () if self.tensors.forced else Agreements(self._leading).outputs
        graph.outputs = [known[name] for name in dict.fromkeys(wanted)]
        graph.tidy()
        feeds_itself = stream or self._next_steps  # so its inputs depend on the candidate
        resumption = self._checkpoints.resume(graph) if resume and not feeds_itself else _AFRESH
        runs = self._all_runs[-1] + 1 if stream else len(self._all_runs)
        return simulation(graph, self.device, self._workers, runs), present, resumption

    def _case(self, expected: Expected, feed: Feed, got: Feed) -> Case:
        counted = self.readout.padding.counted(self._samples, expected.run, feed)
        return Case(run=expected.run, feed=feed, want=expected.values, got=got, counted=counted)

    def _next_step(self, runner: Runner, feed: Feed, own: Feed, want: Feed) -> Feed:
        feeds = (task.next_feed(feed, own, want) for task in self.tasks)
        return runner(next(filter(None, feeds)))

    def _results(
        self,
        runner: Runner,
        label: str,
        workers: int,
        resumption: Resumption = _AFRESH,
        only: Collection[int] | None = None,
    ) -> Iterator[tuple[Case, Expected]]:
        def run(job: tuple[Feed, Expected]) -> tuple[Case, Expected]:
            feed, expected = job
            decisions = {name: expected.values[name] for name in self.tensors.forced}
            results = runner(feed | decisions | self._checkpoints.restore(resumption, expected.run))
            self._checkpoints.keep(resumption, expected.run, results)
            return self._case(expected, feed, results), expected

        runs = self._all_runs if only is None else sorted(only)
        merged = heapq.merge(*self._references, key=lambda each: each.run)
        wanted = (each for each in merged if each.run in runs)
        jobs = zip(self._samples.feeds(runs), wanted, strict=True)
        if not self._samples.stream:
            return track(in_order(run, jobs, workers), label, len(runs), ADVICE)
        steps = zip(jobs, stream_through(runner, self._samples, runs), strict=True)
        cases = ((self._case(expected, feed, got), expected) for (feed, expected), got in steps)
        return track(cases, label, len(runs), ADVICE)

    def _measure(
        self,
        runner: Runner,
        present: Sequence[str],
        agreements: Agreements,
        label: str,
        workers: int,
        resumption: Resumption = _AFRESH,
        *,
        goes_on: bool = True,
        needs_db: float = -math.inf,
    ) -> Measurement:
        measurement = Measurement(self._samples, self.readout, present, self._reference.parts)
        for case, expected in self._results(runner, label, workers, resumption):
            if needs_db > -math.inf and measurement.read.ceiling_db(self._signals) < needs_db:
                raise Lost
            next_step = None
            if goes_on and case.run in self._next_steps:
                later = self._next_step(runner, case.feed, case.got, case.want)
                next_step = self._next_steps[case.run], later
            measurement.add(case, expected, next_step, is_suspect=case.run not in self._runs)
            if case.run in self._runs:
                agreements.add(case)
        return measurement

    def _accuracy(self, measurement: Measurement, agreements: Agreements, how: str) -> Accuracy:
        accuracy = agreements.added_to(measurement.accuracy(held_out=self._held_out is not False))
        streamed = bool(self._samples.stream)
        return replace(accuracy, measured_with=how, held_out=self._held_out, streamed=streamed)


def _complain_of_no_signal(criteria: Criteria) -> None:
    problem = "the model's outputs are empty or all zero on every sample that is judged"
    if criteria.is_required:
        raise InputError(f"{problem}, so no floor or metric can be measured. Give other samples.")
    warn(f"{problem}, so the accuracy figure says nothing. Check the samples.")
