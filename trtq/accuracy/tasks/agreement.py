"""Agreement with the float model in a task's own terms, from 0 to 1. It needs no labels."""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from trtq.accuracy.tasks.sampling_error import ratio_error
from trtq.graph.signature import Array, Feed
from trtq.results import Accuracy, Agreement


class Task(abc.ABC):
    """`outputs` are those that `compare` reads."""

    kind: str
    outputs: tuple[str, ...]

    @abc.abstractmethod
    def compare(self, want: Feed, got: Feed) -> tuple[float, int]:
        """For one run: how much agrees, and of how many things."""


@dataclass
class Top1(Task):
    """The share of rows with the same best class. With no `axis` the output is the class."""

    outputs: tuple[str, ...]
    axis: int | None
    kind = "top1"

    def compare(self, want: Feed, got: Feed) -> tuple[float, int]:
        first, second = want[self.outputs[0]], got[self.outputs[0]]
        if self.axis is None:
            return float((first == second).sum()), first.size
        agreeing = first.argmax(self.axis) == second.argmax(self.axis)
        return float((agreeing & ~np.isnan(second).any(self.axis)).sum()), agreeing.size


@dataclass
class Cosine(Task):
    """The mean cosine between vectors along the last axis. Opposed ones count as 0."""

    outputs: tuple[str, ...]
    kind = "cosine"

    def compare(self, want: Feed, got: Feed) -> tuple[float, int]:
        first, second = (np.asarray(each[self.outputs[0]], np.float64) for each in (want, got))
        lengths = np.linalg.norm(first, axis=-1)
        with np.errstate(all="ignore"):
            cosines = (first * second).sum(-1) / (lengths * np.linalg.norm(second, axis=-1))
        cosines = np.clip(np.nan_to_num(cosines[lengths > 0]), 0, 1)
        return float(cosines.sum()), cosines.size


@dataclass
class Mask(Task):
    """The mean IoU of the regions that either model finds in each image.

    With a `threshold`, each channel is a region of its own. Without, a pixel belongs to its best
    channel, or to the class that an integer output names.
    """

    outputs: tuple[str, ...]
    threshold: float | None
    kind = "mask"

    def compare(self, want: Feed, got: Feed) -> tuple[float, int]:
        overlaps: list[float] = []
        for first, second in zip(want[self.outputs[0]], got[self.outputs[0]], strict=True):
            both, either = self._areas(first, second)
            overlaps += (both[either > 0] / either[either > 0]).tolist()
        return sum(overlaps), len(overlaps)

    def _areas(self, first: Array, second: Array) -> tuple[Array, Array]:
        """Of the intersection and of the union, for each region of one image."""
        if self.threshold is not None:
            channels = len(first) if first.ndim > 2 else 1
            first, second = (
                each.reshape(channels, -1) > self.threshold for each in (first, second)
            )
            return (first & second).sum(1), (first | second).sum(1)
        if first.dtype.kind == "f":
            first, second = first.argmax(0), second.argmax(0)
        classes, numbers = np.unique(np.stack([first, second]), return_inverse=True)
        first, second = numbers.reshape(2, -1)
        both = np.bincount(first[first == second], minlength=len(classes))
        return both, np.bincount(numbers.ravel()) - both


@dataclass
class UserAgreement(Task):
    """The mean of the user's `agreement(want, got)` over the runs."""

    outputs: tuple[str, ...]
    function: Callable[[Feed, Feed], float]
    kind = "custom"

    def compare(self, want: Feed, got: Feed) -> tuple[float, int]:
        return self.function(
            *({name: each[name] for name in self.outputs} for each in (want, got))
        ), 1


class AgreementTally:
    """Adds up the runs of one candidate. With no task it does nothing."""

    def __init__(self, task: Task | None) -> None:
        self._task = task
        self._agreeing: list[float] = []
        self._counts: list[int] = []

    def add(self, want: Feed, got: Feed) -> None:
        if self._task is None:
            return
        is_dense = isinstance(self._task, (Top1, Cosine, Mask))
        if is_dense and any(want[n].shape != got[n].shape for n in self._task.outputs):
            agreeing, count = 0.0, self._task.compare(want, want)[1]
        else:
            agreeing, count = self._task.compare(want, got)
        self._agreeing.append(agreeing)
        self._counts.append(count)

    def added_to(self, accuracy: Accuracy) -> Accuracy:
        """Unchanged if there was nothing to compare."""
        task, count = self._task, sum(self._counts)
        if task is None or not count:
            return accuracy
        agreement = Agreement(
            kind=task.kind,
            value=sum(self._agreeing) / count,
            count=count,
            standard_error=ratio_error(self._agreeing, self._counts),
        )
        outputs = tuple(
            replace(each, top1_agreement=agreement.value)
            if isinstance(task, Top1) and each.name in task.outputs
            else each
            for each in accuracy.outputs
        )
        return replace(accuracy, agreement=agreement, outputs=outputs)
