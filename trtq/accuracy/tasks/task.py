"""What every task has: a finder, a readout, an agreement, a labelled metric, and its words."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, TypeAlias

import onnx_graphsurgeon as gs

from trtq.accuracy.calibration.padding import Counted
from trtq.accuracy.tasks.label_score import LabelScorer
from trtq.accuracy.tasks.sampling_error import Ratio
from trtq.graph.ir import Graph
from trtq.graph.signature import Array, Feed
from trtq.graph.writer import Writer
from trtq.options import DEFAULT_MIN_SQNR_DB
from trtq.ort.session import Runner
from trtq.results import Accuracy, Agreement, Example
from trtq.samples.labels import ClassLabels, CocoLabels
from trtq.samples.store import Samples

Labels: TypeAlias = ClassLabels | CocoLabels
Tensors: TypeAlias = Mapping[str, gs.Tensor]


class Namer(NamedTuple):
    of_class: Callable[[int], str]
    of_tokens: Callable[[list[int]], str]  # together, since a character may take several


@dataclass(frozen=True, kw_only=True)
class Clues:
    """What a task is found from. `values` are the float model's on `feed`, its first judged run."""

    graph: Graph
    judged: tuple[str, ...]  # outputs, or the last float tensors before a decision
    feed: Feed
    values: Feed
    runs: Callable[[], Iterator[Feed]]  # the outputs of every judged run
    run: Runner  # the float model

    def output(self, name: str) -> gs.Tensor:
        return next(tensor for tensor in self.graph.outputs if tensor.name == name)


@dataclass(frozen=True, kw_only=True)
class Case:
    """One run: its inputs, the float model's outputs, and the other model's."""

    run: int
    feed: Feed
    want: Feed
    got: Feed
    counted: Counted

    def pair(self, name: str, channel_axis: int | None = -1) -> tuple[Array, Array]:
        """What counts of one output, from both models."""
        want, got = (self.counted.select(x[name], channel_axis) for x in (self.want, self.got))
        return want, got

    def rows_of(self, arrays: Feed) -> Feed:
        """Without the rows that only fill the batch."""
        rows = Counted(self.counted.rows)
        return {name: rows.select(values) for name, values in arrays.items()}


class Task(abc.ABC):
    """It claims `outputs`. Of the judged tensors, its readout takes the place of those that it
    `reads`, and those that are `unread` do not count."""

    kind: ClassVar[str]  # its name in --metric and in reports
    rank: ClassVar[int]  # the lowest is looked for first, and gives the agreement
    form: ClassVar[str]  # of the outputs that it needs
    floor_db: ClassVar[float] = DEFAULT_MIN_SQNR_DB
    has_agreement: ClassVar[bool] = True
    needs_equal_shapes: ClassVar[bool] = True  # of both models' outputs, to compare them
    may_be_read_raw: ClassVar[bool] = False  # by some users, so what it `reads` must not be wrecked
    can_be_asked: ClassVar[bool] = True  # by its `kind`

    outputs: tuple[str, ...]
    reads: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()
    description: str = ""  # of its readout, in a few words

    @classmethod
    @abc.abstractmethod
    def find(cls, clues: Clues, name: str, *, is_asked: bool) -> Task | None:
        """The task of the output `name`. One that `is_asked` for needs only the right form."""

    def read(self, write: Writer, tensors: Tensors) -> dict[str, gs.Tensor]:
        """Write the readout, and return its results by title. `tensors` has the model's inputs,
        and in FP32 those that it `reads`."""
        return {}

    def next_feed(self, feed: Feed, own: Feed, want: Feed) -> Feed | None:
        """A further run, which shows what the `unread` ones of a model's `own` outputs do."""
        return None

    def compare(self, case: Case) -> tuple[float, int]:
        """How much agrees in one run, and of how many things."""
        return 0.0, 0

    def words(self, value: float, count: int) -> str:
        """For the agreement `value` over so many things."""
        return ""

    def tally(self) -> TaskTally:
        return TaskTally(self)

    def scorer(
        self, labels: Labels, samples: Samples, class_names: Mapping[int, str]
    ) -> LabelScorer | None:
        """Its real metric, if such labels fit it."""
        return None

    def show(self, case: Case, row: int, namer: Namer) -> Example:
        """One sample, as a person would look at it."""
        return Example()


class TaskTally:
    """Adds up the runs of one model. A task with more to measure extends it."""

    def __init__(self, task: Task) -> None:
        self.task, self._agreement = task, Ratio()

    def add(self, case: Case) -> None:
        self._agreement.add(*self.task.compare(case))

    def add_misshapen(self, case: Case) -> None:
        """A run whose outputs have the wrong shape agrees in nothing."""
        self._agreement.add(0.0, self.task.compare(replace(case, got=case.want))[1])

    def added_to(self, accuracy: Accuracy) -> Accuracy:
        """Unchanged if there was nothing to compare."""
        ratio = self._agreement
        if not ratio.count:
            return accuracy
        agreement = Agreement(
            kind=self.task.kind,
            value=ratio.value,
            count=ratio.count,
            standard_error=ratio.standard_error,
            text=self.task.words(ratio.value, ratio.count),
        )
        return replace(accuracy, agreement=agreement)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
