"""Scoring a model against labels. No scale is fitted to a label, so every sample counts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trtq.accuracy.calibration.collect import ADVICE
from trtq.accuracy.evaluate.streaming import stream_through
from trtq.accuracy.tasks.label_score import Estimate
from trtq.accuracy.tasks.task import Labels, Task
from trtq.errors import InputError
from trtq.ort.session import Runner
from trtq.results import TaskScore
from trtq.samples.labels import CocoLabels
from trtq.samples.store import Samples
from trtq.system.progress import track, warn
from trtq.system.threads import in_order


class Labelled:
    """By the first of `tasks` that such labels fit. `reference` runs the float model."""

    def __init__(
        self,
        labels: Labels,
        class_names: Mapping[int, str],
        samples: Samples,
        tasks: Sequence[Task],
        reference: Runner,
        workers: int,
    ) -> None:
        scorers = (task.scorer(labels, samples, class_names) for task in tasks)
        scorer = next(filter(None, scorers), None)
        if scorer is None:
            has, kind = (
                ("boxes", "boxes") if isinstance(labels, CocoLabels) else ("classes", "top1")
            )
            raise InputError(
                f"--labels has {has}, and no output of the model is known to give those. If one "
                f"does, say so with --metric {kind}."
            )
        self._scorer, self._samples = scorer, samples
        self._in_float = self._estimate(reference, workers)
        self.reference = self._in_float.value
        if self.reference <= 1.5 * scorer.chance:
            warn(
                f"the float model's own {scorer.name} is only {self.reference:.3f}. Check that the "
                "labels number the classes as the model does, and check the preprocessing."
            )

    def score(self, runner: Runner, workers: int = 1) -> TaskScore:
        return self._scorer.compare(self._in_float, self._estimate(runner, workers))

    def _estimate(self, runner: Runner, workers: int) -> Estimate:
        samples, runs = self._samples, range(len(self._samples))
        if samples.stream:
            results = stream_through(runner, samples, runs)
        else:
            results = in_order(runner, samples.feeds(runs), workers)
        results = track(results, "Scoring against the labels", len(runs), ADVICE)
        return self._scorer.estimate(
            [
                answer
                for run, feed, outputs in zip(runs, samples, results, strict=True)
                for answer in self._scorer.answers(run, feed, outputs)
            ]
        )
