"""Segmentation: a class for each pixel, or a threshold on each channel."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from trtq.accuracy.tasks import heads
from trtq.accuracy.tasks.class_scores import are_probabilities, centred, scores_behind
from trtq.accuracy.tasks.pictures import input_image, picture, with_regions
from trtq.accuracy.tasks.task import Case, Clues, Namer, Task, Tensors, counted
from trtq.graph.ir import op_of
from trtq.graph.signature import Array
from trtq.graph.writer import Writer
from trtq.results import Example

_MASK_NAME = re.compile(r"mask|seg(?:ment|map|_|$)")


@dataclass(kw_only=True)
class Segmentation(Task):
    """Its agreement is the mean IoU of the regions that either model finds in each image.

    With a `threshold`, each channel is a region of its own. Without, a pixel belongs to its best
    channel along `axis`, or to the class that an integer output names.
    """

    kind = "mask"
    rank = 40
    form = "[batch, channels, height, width]"
    may_be_read_raw = True  # through a sigmoid for each class

    outputs: tuple[str, ...]
    threshold: float | None
    axis: int = 1
    reads: tuple[str, ...] = ()
    description: str = "each pixel's scores"

    @classmethod
    def find(cls, clues: Clues, name: str, *, is_asked: bool) -> Task | None:
        tensor, values = clues.output(name), clues.values[name]
        op, is_plain = op_of(heads.maker_of(tensor)), bool(_MASK_NAME.search(name.lower()))
        if values.ndim < 3 or min(values.shape[-2 - (values.shape[-1] == 1) :][:2]) < 2:
            return None
        if values.dtype.kind != "f":
            if not (is_asked or is_plain or op in ("ArgMax", "Greater")):
                return None
            if values.dtype.kind == "b":
                return cls(outputs=(name,), threshold=0.5)
            return cls._by_class(name, *scores_behind(clues, name))

        axis = heads.class_axis(
            tensor, values.shape, values.ndim - 1 if values.shape[-1] == 1 else 1
        )
        channels = values.shape[axis] if values.ndim > 3 else 1
        if values.ndim > 3:
            is_plain |= bool(heads.CLASS_NAME.search(name.lower())) or op in heads.SOFTMAXES
            is_plain |= op == "Sigmoid" and channels == 1
        if not (is_asked or is_plain):
            return None
        if channels > 1 and op != "Sigmoid":
            return cls._by_class(name, () if are_probabilities(values) else (name,), axis)
        return cls(outputs=(name,), threshold=0.5 if are_probabilities(values) else 0.0, axis=axis)

    @classmethod
    def _by_class(cls, name: str, logits: tuple[str, ...], axis: int) -> Task:
        description = "each pixel's scores less their mean" if logits else cls.description
        return cls(
            outputs=(name,), threshold=None, axis=axis, reads=logits, description=description
        )

    def read(self, write: Writer, tensors: Tensors) -> dict[str, gs.Tensor]:
        return {name: centred(write, tensors[name], self.axis) for name in self.reads}

    def compare(self, case: Case) -> tuple[float, int]:
        overlaps: list[float] = []
        for want, got in zip(*map(self._regions, case.pair(self.outputs[0])), strict=True):
            both, either = self._areas(want, got)
            overlaps += (both[either > 0] / either[either > 0]).tolist()
        return sum(overlaps), len(overlaps)

    def words(self, value: float, count: int) -> str:
        return f"{value:.4f} mean IoU with float, over {counted(count, 'region')}"

    def show(self, case: Case, row: int, namer: Namer) -> Example:
        want, got = (self._regions(x[self.outputs[0]])[row] for x in (case.want, case.got))
        if self.threshold is not None:  # the last channel that is on, counted from 1
            numbers = np.arange(1, len(want) + 1).reshape(-1, *[1] * (want.ndim - 1))
            want, got = ((each * numbers).max(0) for each in (want, got))
        image = input_image(case.feed, row)
        panels = {"Float model": want, "Quantized": got, "Where they differ": want != got}
        return Example(
            pictures=tuple(picture(k, with_regions(image, x)) for k, x in panels.items())
        )

    def _regions(self, output: Array) -> Array:
        """Each pixel's class, or with a threshold whether it is in each channel's region."""
        if self.threshold is None:
            return np.asarray(output.argmax(self.axis)) if output.dtype.kind == "f" else output
        by_channel = np.moveaxis(output, self.axis, 1) if output.ndim > 3 else output[:, None]
        return np.asarray(by_channel > self.threshold)

    def _areas(self, want: Array, got: Array) -> tuple[Array, Array]:
        """Of the intersection and of the union, for each region of one image."""
        if self.threshold is not None:
            want, got = want.reshape(len(want), -1), got.reshape(len(got), -1)
            return (want & got).sum(1), (want | got).sum(1)
        classes, numbers = np.unique(np.stack([want, got]), return_inverse=True)
        want, got = numbers.reshape(2, -1)
        both = np.bincount(want[want == got], minlength=len(classes))
        return both, np.bincount(numbers.ravel()) - both
