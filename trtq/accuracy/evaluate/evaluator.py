"""The one owner of every figure: a variant's is known, simulated, or not there at all."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from trtq.accuracy.evaluate.adapters import rounding_to_fp16
from trtq.accuracy.evaluate.goals import MOST_DISAGREEMENT, Goals, sampling_error
from trtq.accuracy.evaluate.judge import Judge, Lost
from trtq.accuracy.evaluate.variant import Variant
from trtq.accuracy.tasks.task import Namer
from trtq.errors import InputError
from trtq.graph.ir import Graph
from trtq.graph.signature import Shape
from trtq.options import DEFAULT_MIN_SQNR_DB
from trtq.ort.blame import FloatModelError
from trtq.ort.runtime import RunError
from trtq.ort.session import Runner
from trtq.ort.survey import has_runnable_layer, tensor_shapes
from trtq.plan.checksum import checksum, leaves
from trtq.plan.moves import to_float
from trtq.results import Accuracy, Agreement, Example
from trtq.samples.store import Samples
from trtq.system.progress import warn

_OF_AN_EARLIER_RELEASE = "the raw outputs, as an earlier release measured them"


@dataclass(frozen=True)
class Figure:
    """A variant's accuracy, and the nodes that the guard then moved, each with its reason."""

    accuracy: Accuracy
    spared: dict[str, str] = field(default_factory=dict)
    widened: dict[str, str] = field(default_factory=dict)
    scalings: dict[str, str] = field(default_factory=dict)  # of the inputs that it made finer
    failure: str | None = None  # why no move meets the goals, if none does


class Evaluator:
    """Judges against `graph`, the normalized model, on `runs` of `samples`. `held_out` says whether
    the scales were fitted to other runs, if there are scales. It runs `graph` once at most.

    `figures` are by key, of the variants that the guard has held. A cache entry keeps them.
    """

    def __init__(
        self,
        graph: Graph,
        goals: Goals,
        samples: Samples | None = None,
        runs: Sequence[int] = (),
        *,
        held_out: bool | None = None,
        fast: bool = False,
    ) -> None:
        self.goals, self.samples = goals, samples
        self.figures: dict[str, Figure] = {}
        self.suspects: Collection[int] = ()  # fitted runs that may fare worse than any judged one
        self._graph, self._runs, self._held_out = graph, runs, held_out
        self._simulates = not fast
        self._known: dict[str, Accuracy] = {}
        self._labelled: set[str] = set()  # keys scored in this run: an entry's labels may differ
        self._judge: Judge | None = None
        self._in_fp16: Agreement | None = None
        self._stack = contextlib.ExitStack()

    def close(self) -> None:
        self._stack.close()

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Of the model's tensors. Empty if it cannot be run, which converting it does not need."""
        if self.samples is None or not has_runnable_layer(self._graph):
            return {}
        device, is_float = self.goals.criteria.device, not self.goals.criteria.is_quantized
        try:
            return tensor_shapes(self._graph, self.samples, device, infer=is_float)
        except FloatModelError as error:
            if is_float:
                raise
            if not self.samples.is_synthetic:
                warn(f"nothing was measured, since ONNX Runtime fails on the model: {error.cause}")
            return {}

    @property
    def can_measure(self) -> bool:
        return self._simulates and bool(self.shapes)

    def judge(self, watched: Collection[str] = ()) -> Judge:
        """The first call runs the model, and notes the peaks of the `watched` tensors."""
        assert self.samples is not None
        if self._judge is None:
            judge = Judge(
                self._graph,
                self.samples,
                self._runs,
                self.shapes,
                self.goals.criteria,
                held_out=self._held_out,
                watched=watched,
            )
            self._judge = self._stack.enter_context(judge)
        self._judge.also_try(self.suspects)
        return self._judge

    def recall(self, figures: Mapping[str, Figure]) -> None:
        """Take up what an earlier run measured. With samples, it must be of the same ones."""
        self.figures |= figures
        for key, figure in figures.items():
            self.know(key, figure.accuracy)

    def know(self, key: str, accuracy: Accuracy) -> None:
        is_cached = self.samples is None and accuracy.measured_with == "simulation"
        if accuracy.sqnr_db is not None:
            accuracy = replace(accuracy, readout=accuracy.readout or _OF_AN_EARLIER_RELEASE)
            self._known[key] = replace(accuracy, measured_with="cache") if is_cached else accuracy

    def has_figure(self, variant: Variant) -> bool:
        return self.can_measure or (bool(self._known) and variant.key in self._known)

    def accuracy(
        self, variant: Variant, label: str = "Measuring accuracy", needs_db: float = -math.inf
    ) -> Accuracy:
        """It is empty if there is no figure, or if the simulation was ended because it could not
        reach `needs_db`. It may lack the metric, which `scored` adds."""
        if not self.has_figure(variant):
            return Accuracy()
        if variant.key not in self._known:
            try:
                accuracy = self.judge().simulate(
                    variant.simulated(), label, resume=True, needs_db=needs_db
                )
            except Lost:
                return Accuracy()
            except RunError as error:
                if not self.goals.criteria.is_quantized:  # of a float model, trtq made every node
                    raise
                warn(f"the conversion could not be measured: {error}")
                self._simulates = False
                return Accuracy()
            self._known[variant.key] = self._described(accuracy)
        return self._known[variant.key]

    def scored(self, variant: Variant) -> Accuracy:
        """With the user's metric and labels, if there are any."""
        accuracy = self.accuracy(variant)
        lacks_the_metric = self._has_a_metric and accuracy.metric is None
        lacks_the_labels = self.goals.criteria.labels and variant.key not in self._labelled
        if self.can_measure and (lacks_the_metric or lacks_the_labels):
            accuracy = self._known[variant.key] = self._with_scores(accuracy, variant.simulated())
            self._labelled.add(variant.key)
        return accuracy

    def of_the_file(self, variant: Variant, written: Graph) -> Accuracy:
        """Where the `written` graph is not the one that is simulated, the worse of both counts."""
        accuracy = self.scored(variant)
        if not (variant.gets_fp16_from_the_builder and variant.plan.quantized_layers):
            return accuracy
        key = checksum(leaves([variant.key, "as written"]))
        if not self.can_measure:
            return self._known.get(key, accuracy)
        graph = rounding_to_fp16(written, variant.interface.fp16)
        own = self.judge().simulate(graph, f"Measuring the model for {variant.target.title}")
        if (own.sqnr_db or 0.0) < (accuracy.sqnr_db or 0.0):
            accuracy = self._with_scores(self._described(own), graph)
            self.figures[key] = Figure(accuracy)
        return accuracy

    def of_another(self, other: Graph | Runner) -> Accuracy:
        """Of a Q/DQ graph or an engine that takes and gives what the model does."""
        judge = self.judge()
        accuracy = judge.simulate(other) if isinstance(other, Graph) else judge.run_engine(other)
        return self._with_scores(self._described(accuracy), other)

    def agreement_to_reach(self, variant: Variant, accuracy: Accuracy) -> Agreement | None:
        """The FP16 model's, if that of `accuracy` is too far below it, beyond sampling error."""
        found = accuracy.agreement
        if found is None or found.kind == "custom" or self.goals.max_drop is not None:
            return None
        least = found.value + sampling_error(found) + MOST_DISAGREEMENT
        if least >= 1 or not self.can_measure:
            return None
        if self._in_fp16 is None:
            layers = dict.fromkeys(variant.plan.quantized_layers, "")
            floated = variant.with_plan(to_float(variant.source, variant.plan, layers))
            self._in_fp16 = self.accuracy(floated, "Measuring the model in FP16").agreement
        return self._in_fp16 if self._in_fp16 and self._in_fp16.value > least else None

    def examples(self, variant: Variant, namer: Namer) -> tuple[Example, ...]:
        return self.judge().examples(variant.simulated(), namer) if self.can_measure else ()

    @property
    def floor_db(self) -> float:
        if self.goals.floor_db is not None:
            return self.goals.floor_db
        tasks = self.judge().tasks if self.can_measure else []
        return tasks[0].floor_db if tasks else DEFAULT_MIN_SQNR_DB

    @cached_property
    def float_metric(self) -> float:
        if self.goals.metric is not None:
            return self.goals.metric.reference
        if labelled := self.judge().labelled:
            return labelled.reference
        perfect, max_drop = self.judge().agreement_with_itself(), self.goals.max_drop or 0.0
        if perfect is None:
            raise InputError(
                "--metric cannot be measured: the float model finds nothing in the samples that "
                "are judged. Give samples with something in them."
            )
        if 0 < max_drop * perfect.count < 1 and perfect.kind in ("top1", "boxes"):
            warn(
                f"--max-drop {max_drop:g} is finer than the {perfect.count} results that are "
                "judged can show, so it allows no disagreement at all. More samples would help."
            )
        return perfect.value

    @property
    def _has_a_metric(self) -> bool:
        return self.goals.max_drop is not None or self.goals.metric is not None

    def _described(self, accuracy: Accuracy) -> Accuracy:
        if self.goals.criteria.is_quantized:
            accuracy = replace(accuracy, reference="original quantized model")
        return replace(accuracy, min_sqnr_db=self.floor_db)

    def _with_scores(self, accuracy: Accuracy, candidate: Graph | Runner) -> Accuracy:
        """The metric is the user's own, or else the labels' score, or else the agreement."""
        labelled = self.judge().against_the_labels(candidate)
        accuracy = replace(accuracy, task=labelled or accuracy.task)
        if not self._has_a_metric:
            return accuracy
        if self.goals.metric is not None:
            score = self.goals.metric.score(candidate)
        elif labelled is not None:
            score = labelled.quantized
        else:
            score = accuracy.agreement.value if accuracy.agreement else 0.0
        return replace(accuracy, metric=score, float_metric=self.float_metric)
