"""Measuring candidates against the user's model, which is run only once."""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from trtq.accuracy.calibration.collect import ADVICE
from trtq.accuracy.calibration.peaks import KnownPeaks
from trtq.accuracy.evaluate.checkpoints import Checkpoints, Resumption
from trtq.accuracy.evaluate.judged import find_judged_tensors, force
from trtq.accuracy.evaluate.reference import Expected, Reference
from trtq.accuracy.evaluate.scoring import Scores
from trtq.accuracy.evaluate.simulation import simulation
from trtq.accuracy.evaluate.streaming import stream_through
from trtq.accuracy.tasks.agreement import AgreementTally, Task
from trtq.accuracy.tasks.find_task import find_task
from trtq.errors import InputError
from trtq.graph.convert import nested
from trtq.graph.ir import Graph
from trtq.graph.signature import Feed, Shape
from trtq.ort.blame import FloatModelError
from trtq.ort.plugins import ending_at, runnable_part
from trtq.ort.session import Runner, worker_count
from trtq.plan.narrowing import is_fp32
from trtq.results import Accuracy, Agreement
from trtq.samples.store import Samples
from trtq.system.progress import track, warn
from trtq.system.threads import in_order

_AFRESH = Resumption(restored={}, kept={})
_BYTES_PER_ELEMENT = 16  # of the largest tensor: a run holds about four such tensors at once


@dataclass(frozen=True, kw_only=True)
class Criteria:
    """What a candidate is judged against, and by."""

    original: Graph | None = None  # the user's file, so that a fault in normalizing shows as error
    is_quantized: bool = False  # the original is, so it is simulated too
    task: Task | str | None = None  # the agreement asked for; None: whichever the outputs suggest
    is_required: bool = False  # the user set a floor or a metric, so no figure is an error
    device: str = "cpu"


class Judge:
    """`graph` is the normalized model, and `shapes` are of its tensors. `held_out` says whether
    the candidates' ranges were fitted to other samples than `runs`, if that is known.

    A model with a plugin is judged at what the plugin reads, and a stream on its own state.

    `weights` has, for each judged tensor, one factor per part that makes all parts count alike.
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
        self.tensors, self.device = find_judged_tensors(graph), criteria.device
        if samples.stream:  # its runs that are not judged have no decisions to give
            self.tensors = replace(self.tensors, forced=())
        self._samples, self._runs, self._held_out = samples, runs, held_out
        self._outputs = [tensor.name for tensor in graph.outputs]
        largest = max(map(math.prod, shapes.values()), default=0)
        self._workers = worker_count(_BYTES_PER_ELEMENT * largest, self.device)
        self._is_quantized, self._shapes = criteria.is_quantized, shapes
        self._model, self._reference = self._first_reference(graph, criteria.original, watched)
        self._references = [self._reference]
        self._checkpoints = Checkpoints(len(runs), shapes)
        self.peaks = KnownPeaks(runs, self._reference.peaks) if self._reference.peaks else None
        try:
            scores = Scores(self._judged(self.tensors.judged), self._reference.parts)
            for expected in self._reference:
                scores.add(expected, expected.values, samples.names_in(expected.run))
            self.weights = {name: scores.weights(name, len(runs)) for name in self.tensors.judged}
            if not scores.has_signal:
                _complain_of_no_signal(criteria)
            self.task = find_task(graph, self._expected_outputs, criteria.task)
        except BaseException:
            self._reference.close()
            raise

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
            self._checkpoints.close()
            self._checkpoints = Checkpoints(len(self._all_runs), self._shapes)

    @property
    def _all_runs(self) -> list[int]:
        return sorted(run for reference in self._references for run in reference.runs)

    def simulate(
        self, candidate: Graph, label: str = "Measuring accuracy", *, resume: bool = False
    ) -> Accuracy:
        """Run a Q/DQ graph with every node meaning just what it says. Candidates that `resume`
        skip what they have in common with earlier ones."""
        graph = nested(candidate).clone()
        force(graph, self.tensors)
        known = graph.all_tensors()
        judged = self._judged([name for name in self.tensors.judged if name in known])
        is_forced = bool(self.tensors.forced)
        wanted = [*judged, *(self.task.outputs if self.task and not is_forced else ())]
        wanted += self._samples.stream.pairs if self._samples.stream else ()
        graph.outputs = [known[name] for name in wanted]
        graph.tidy()
        runs = self._all_runs[-1] + 1 if self._samples.stream else len(self._all_runs)
        can_resume = resume and not self._samples.stream  # whose inputs depend on the candidate
        resumption = self._checkpoints.resume(graph) if can_resume else _AFRESH
        session = simulation(graph, self.device, self._workers, runs)
        task = None if is_forced else self.task
        accuracy = self._measure(session, judged, task, label, self._workers, resumption)
        if self.task and is_forced:  # in the task's terms, the model's own decisions count
            session = simulation(ending_at(candidate, self._outputs), self.device, self._workers)
            accuracy = self._with_own_decisions(accuracy, session, self.task)
        return replace(accuracy, measured_with="simulation", held_out=self._held_out)

    def run_engine(self, engine: Runner) -> Accuracy:
        """Only an engine's outputs can be seen, and it cannot be given decisions."""
        inputs = self._samples.shapes.keys()
        accuracy = self._measure(
            lambda feed: engine({name: feed[name] for name in inputs}),
            self._judged([name for name in self.tensors.judged if name in self._outputs]),
            self.task,
            "Running the engine",
            workers=1,
        )
        return replace(accuracy, measured_with="engine", held_out=self._held_out)

    def agreement_with_itself(self) -> Agreement | None:
        """What a perfect candidate would get. None if there is nothing to compare."""
        agreement = AgreementTally(self.task)
        for outputs in self._expected_outputs():
            agreement.add(outputs, outputs)
        return agreement.added_to(Accuracy()).agreement

    @property
    def judges_outputs(self) -> bool:
        """Whether outputs are enough to judge by, as they must be for an engine."""
        are_outputs = set(self.tensors.judged) <= set(self._outputs)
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

    def _results(
        self, runner: Runner, label: str, workers: int, resumption: Resumption = _AFRESH
    ) -> Iterator[tuple[Expected, Feed]]:
        def run(job: tuple[Feed, Expected]) -> tuple[Expected, Feed]:
            feed, expected = job
            decisions = {name: expected.values[name] for name in self.tensors.forced}
            results = runner(feed | decisions | self._checkpoints.restore(resumption, expected.run))
            self._checkpoints.keep(resumption, expected.run, results)
            return expected, results

        runs, wanted = self._all_runs, heapq.merge(*self._references, key=lambda each: each.run)
        if self._samples.stream:
            outputs = stream_through(runner, self._samples, runs)
            return track(zip(wanted, outputs, strict=True), label, len(runs), ADVICE)
        jobs = zip(self._samples.feeds(runs), wanted, strict=True)
        return track(in_order(run, jobs, workers), label, len(runs), ADVICE)

    def _measure(
        self,
        runner: Runner,
        judged: Sequence[str],
        task: Task | None,
        label: str,
        workers: int,
        resumption: Resumption = _AFRESH,
    ) -> Accuracy:
        scores, agreement = Scores(judged, self._reference.parts), AgreementTally(task)
        suspects = Scores(judged, self._reference.parts)
        for expected, got in self._results(runner, label, workers, resumption):
            names = self._samples.names_in(expected.run)
            if expected.run in self._runs:
                scores.add(expected, got, names)
                agreement.add(expected.values, got)
            else:
                suspects.add(expected, got, names)
        accuracy = scores.accuracy(held_out=self._held_out is not False)
        if len(self._references) > 1:
            found = accuracy, suspects.accuracy(held_out=False)
            worst = min(found, key=lambda each: each.worst_sample_db or 0.0)
            accuracy = replace(
                accuracy, worst_sample_db=worst.worst_sample_db, worst_sample=worst.worst_sample
            )
        return agreement.added_to(replace(accuracy, streamed=bool(self._samples.stream)))

    def _with_own_decisions(self, accuracy: Accuracy, runner: Runner, task: Task) -> Accuracy:
        agreement = AgreementTally(task)
        for expected, got in self._results(runner, "Measuring agreement", self._workers):
            if expected.run in self._runs:
                agreement.add(expected.values, got)
        return agreement.added_to(accuracy)


def _complain_of_no_signal(criteria: Criteria) -> None:
    problem = "the model's outputs are empty or all zero on every sample that is judged"
    if criteria.is_required:
        raise InputError(f"{problem}, so no floor or metric can be measured. Give other samples.")
    warn(f"{problem}, so the accuracy figure says nothing. Check the samples.")
