"""Class scores. A softmax ignores what all of a row's scores share, so that is not signal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from trtq.accuracy.tasks import heads
from trtq.accuracy.tasks.label_score import Estimate, LabelScorer
from trtq.accuracy.tasks.pictures import input_picture
from trtq.accuracy.tasks.sampling_error import Ratio
from trtq.accuracy.tasks.task import Case, Clues, Labels, Namer, Task, TaskTally, Tensors, counted
from trtq.errors import InputError
from trtq.graph.ir import op_of
from trtq.graph.signature import Array, Feed
from trtq.graph.writer import Writer
from trtq.results import Accuracy, Change, Example
from trtq.samples.labels import ClassLabels
from trtq.samples.store import Samples

MASKED = -5e3  # exporters fill with -1e4, -1e9, the type's lowest value or -inf
_EMBEDDING_WIDTH = 64  # widths of embeddings are multiples of it, and counts of classes seldom
_FEWEST_UNNAMED_CLASSES = 8
_CHANGES_SHOWN = 8


@dataclass(kw_only=True)
class ClassScores(Task):
    """With no `axis`, the output is the class itself, and `reads` has the scores behind it."""

    kind = "top1"
    rank = 30
    form = "[batch, classes] or [batch, tokens, classes]"
    may_be_read_raw = True  # through a sigmoid for each class

    outputs: tuple[str, ...]
    axis: int | None
    reads: tuple[str, ...] = ()
    read_axis: int = -1
    description: str = "class scores less their mean"

    @classmethod
    def find(cls, clues: Clues, name: str, *, is_asked: bool) -> Task | None:
        tensor, values = clues.output(name), clues.values[name]
        maker = heads.maker_of(tensor)
        if values.dtype.kind in "iu":
            if values.ndim > 2 or not (is_asked or op_of(maker) == "ArgMax"):
                return None
            reads, axis = scores_behind(clues, name)
            return cls(outputs=(name,), axis=None, reads=reads, read_axis=axis)
        is_pooled = values.ndim == 4 and values.shape[2:] == (1, 1)
        if values.dtype.kind != "f" or not (values.ndim in (2, 3) or is_pooled):
            return None
        axis = 1 if is_pooled else heads.class_axis(tensor, values.shape, -1)
        if values.shape[axis] < 2:
            return None
        is_plain = op_of(maker) in heads.SOFTMAXES or bool(heads.CLASS_NAME.search(name.lower()))
        if values.ndim != 3 and not heads.EMBEDDING_NAME.search(name.lower()):
            is_unusual_width = values.shape[axis] % _EMBEDDING_WIDTH != 0
            is_plain |= is_unusual_width and heads.is_a_head_on_a_pool(tensor)
        if not (is_asked or is_plain):
            return None
        if are_probabilities(values):
            return cls(outputs=(name,), axis=axis, description="class probabilities")
        return cls(outputs=(name,), axis=axis, reads=(name,), read_axis=axis)

    def read(self, write: Writer, tensors: Tensors) -> dict[str, gs.Tensor]:
        return {name: centred(write, tensors[name], self.read_axis) for name in self.reads}

    def compare(self, case: Case) -> tuple[float, int]:
        want, got = case.pair(self.outputs[0], self.axis)
        if self.axis is None:
            return float((want == got).sum()), want.size
        agreeing = want.argmax(self.axis) == got.argmax(self.axis)
        return float((agreeing & ~np.isnan(got).any(self.axis)).sum()), agreeing.size

    def words(self, value: float, count: int) -> str:
        return f"the same top class as the float model in {value:.1%} of {counted(count, 'case')}"

    def tally(self) -> TaskTally:
        return DivergenceTally(self)

    def scorer(
        self, labels: Labels, samples: Samples, class_names: Mapping[int, str]
    ) -> LabelScorer | None:
        return _Top1(self, labels) if isinstance(labels, ClassLabels) else None

    def show(self, case: Case, row: int, namer: Namer) -> Example:
        want, got = (
            self.answers(each[self.outputs[0]])[row].ravel() for each in (case.want, case.got)
        )
        places = np.flatnonzero(want != got).tolist() if want.size > 1 else [0]
        tokens = case.counted.tokens
        if tokens is not None and tokens.shape[1] == want.size:
            places = [place for place in places if tokens[row, place]]
        changes = tuple(
            Change(
                place=self.place(case, row, place, namer) if want.size > 1 else "top class",
                before=self.name_of(int(want[place]), namer),
                after=self.name_of(int(got[place]), namer),
            )
            for place in places[:_CHANGES_SHOWN]
        )
        return Example(pictures=input_picture(case.feed, row), changes=changes)

    def answers(self, output: Array) -> Array:
        return output if self.axis is None else np.asarray(output.argmax(self.axis))

    def name_of(self, answer: int, namer: Namer) -> str:
        return namer.of_class(answer)

    def place(self, case: Case, row: int, position: int, namer: Namer) -> str:
        return f"position {position}"


class DivergenceTally(TaskTally):
    """Also the mean KL divergence from the float model's distribution."""

    def __init__(self, task: ClassScores) -> None:
        super().__init__(task)
        self._axis, self._divergence = task.axis, Ratio()

    def add(self, case: Case) -> None:
        super().add(case)
        if self._axis is not None:
            pair = case.pair(self.task.outputs[0], self._axis)
            want, got = (
                log_chances(each, self._axis, of_logits=bool(self.task.reads)) for each in pair
            )
            terms = np.exp(want) * (want - got)
            self._divergence.add(
                float(terms.sum(dtype=np.float64)), want.size // want.shape[self._axis]
            )

    def added_to(self, accuracy: Accuracy) -> Accuracy:
        accuracy = super().added_to(accuracy)
        if accuracy.agreement is None:
            return accuracy
        outputs = tuple(
            replace(each, top1_agreement=accuracy.agreement.value)
            if each.name in self.task.outputs
            else each
            for each in accuracy.outputs
        )
        kl = max(self._divergence.value, 0.0) if self._divergence.count else None
        return replace(accuracy, outputs=outputs, kl=kl)


class _Top1(LabelScorer):
    name = "top1"

    def __init__(self, task: ClassScores, labels: ClassLabels) -> None:
        self._task, self._labels = task, labels

    def answers(self, run: int, feed: Feed, outputs: Feed) -> list[bool]:
        name, axis, labels = self._task.outputs[0], self._task.axis, self._labels.classes_in(run)
        chosen = self._task.answers(outputs[name]).ravel()
        if len(chosen) != len(labels):
            raise InputError(
                f"--labels has one class for each sample, but {name!r} of shape "
                f"{list(outputs[name].shape)} gives {len(chosen)} answers for {len(labels)}. Score "
                "such a model with evaluate(run) in a --metric file."
            )
        if axis is not None:
            count, highest = outputs[name].shape[axis], max(each or 0 for each in labels)
            if highest >= count:
                raise InputError(
                    f"--labels has the class {highest}, but {name!r} has {count} classes. They "
                    "count from 0."
                )
            self.chance = 1 / count
            chosen = np.where(np.isnan(outputs[name]).any(axis).ravel(), -1, chosen)
        return [a == b for a, b in zip(chosen.tolist(), labels, strict=True) if b is not None]

    def estimate(self, answers: Sequence[bool]) -> Estimate:
        hits, count = np.array(answers, float), len(answers)
        return Estimate(sum(answers) / count, (hits.sum() - hits) / max(count - 1, 1), count)


@dataclass(kw_only=True)
class OffsetScores(Task):
    """A layer's outputs that share a large offset. They may be class scores, and nothing says so.
    So they are judged both ways, and have no agreement."""

    kind = "offset"
    rank = 90
    has_agreement = can_be_asked = False

    outputs: tuple[str, ...]
    reads: tuple[str, ...]
    axis: int
    description: str = "the outputs, with and without what each row shares"

    @classmethod
    def find(cls, clues: Clues, name: str, *, is_asked: bool) -> Task | None:
        tensor, values = clues.output(name), clues.values[name]
        if values.dtype.kind != "f" or values.ndim not in (2, 3) or not heads.last_layer(tensor):
            return None
        axis = heads.class_axis(tensor, values.shape, -1)
        with np.errstate(all="ignore"):
            values = values.astype(np.float64)
            shared, spread = np.square(values.mean(axis)).mean(), values.var(axis).mean()
        if values.shape[axis] < _FEWEST_UNNAMED_CLASSES or not 0 < spread < shared:
            return None
        return cls(outputs=(name,), reads=(name,), axis=axis)

    def read(self, write: Writer, tensors: Tensors) -> dict[str, gs.Tensor]:
        (name,) = self.reads
        return {
            name: tensors[name],
            f"{name}, less its mean": centred(write, tensors[name], self.axis),
        }


def centred(write: Writer, scores: gs.Tensor, axis: int) -> gs.Tensor:
    """Masked scores are no part of the mean."""
    is_open, axes = write("Greater", scores, MASKED), write.ints(axis)
    count = write("ReduceSum", write("Cast", is_open, to=TensorProto.FLOAT), axes)
    total = write("ReduceSum", write("Where", is_open, scores, 0.0), axes)
    return write("Sub", scores, write("Div", total, write("Max", count, 1.0)))


def scores_behind(clues: Clues, name: str) -> tuple[tuple[str, ...], int]:
    """The logits that an ArgMax made the output `name` of, if it did, and their class axis."""
    maker = heads.maker_of(clues.output(name))
    if op_of(maker) != "ArgMax":
        return (), -1
    scores = maker.inputs[0].name
    are_logits = scores in clues.judged and not are_probabilities(clues.values[scores])
    return (scores,) if are_logits else (), int(maker.attrs.get("axis", 0))


def are_probabilities(values: Array) -> bool:
    return bool(values.size and values.min() >= 0 and values.max() <= 1)


def log_chances(scores: Array, axis: int, *, of_logits: bool = True) -> Array:
    """The logarithm of a softmax. NaN, and a chance of 0, count as a masked score."""
    with np.errstate(all="ignore"):
        scores = scores.astype(np.float32)
        scores = np.fmin(np.fmax(scores if of_logits else np.log(scores + 1e-12), MASKED), -MASKED)
    scores -= scores.max(axis, keepdims=True)
    return np.asarray(scores - np.log(np.exp(scores).sum(axis, keepdims=True)))
