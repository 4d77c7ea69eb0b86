"""What the task reads from the outputs: a few ONNX nodes that follow both models.

The figures, the gradient pass and so all recovery see its results, and none of them knows the task.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from trtq.accuracy.calibration.padding import Counted, Layout, Padding
from trtq.accuracy.tasks.task import Clues, Task
from trtq.graph.ir import Graph, reroute
from trtq.graph.signature import Array, Feed, Shape
from trtq.graph.writer import Writer
from trtq.ort.session import Session
from trtq.ort.survey import survey

_AS_THEY_ARE = "the outputs as they are"
_FAINT = 0.25  # 12 dB under the readout


class Readout:
    """Its results go by title. One that no task changes is a judged tensor, under its own name.

    `weights` has, for each title, one factor per part that makes all parts count alike.
    `raw_weights` has a faint one for each tensor that some users read as it is. That steers
    recovery, and no figure.
    """

    def __init__(
        self, clues: Clues, tasks: Sequence[Task], padding: Padding, first: Counted
    ) -> None:
        self.padding, self.weights = padding, dict[str, Array]()
        self.raw_weights = {
            name: 0.0 for task in tasks if task.may_be_read_raw for name in task.reads
        }
        self.description = _described(tasks, padding)
        unread = {name for task in tasks for name in (*task.unread, *task.reads)}
        self.sources: dict[str, tuple[str, ...]] = {
            name: (name,) for name in clues.judged if name not in unread
        }
        self._tail = Graph(clues.graph.header, clues.graph.opset)
        self._made: dict[str, str] = {}  # the tail's output for each title
        self._write_tail(clues, tasks)

        self.shapes: dict[str, Shape] = {}
        if self._made:
            feed = self._tails_feed(clues.feed | clues.values)
            self.shapes = survey(self._tail, feed)
            self._session = Session(self._tail.clone())
        values = self(clues.feed, clues.values)
        self._layouts: dict[str, Layout] = {n: first.layout(np.shape(x)) for n, x in values.items()}

    def _write_tail(self, clues: Clues, tasks: Sequence[Task]) -> None:
        tail, names = self._tail, [*clues.feed, *(name for task in tasks for name in task.reads)]
        tail.taken = dict(clues.graph.taken)
        write, tensors = Writer(tail, "readout"), {}
        for name in dict.fromkeys(names):
            tail.inputs.append(gs.Variable(name, np.dtype(np.float32)))
            tensors[name] = write("Cast", tail.inputs[-1], to=TensorProto.FLOAT)
        for task in (each for each in tasks if each.reads):
            for title, result in task.read(write, tensors).items():
                self.sources[title], self._made[title] = task.reads, result.name
                tail.outputs.append(result)
        for node in tail.tidy().nodes:
            is_bool = node.op in ("Greater", "Less", "Equal")
            node.outputs[0].dtype = np.dtype(bool if is_bool else np.float32)
        tail.inputs = [tensor for tensor in tail.inputs if tensor.outputs]

    def __call__(self, feed: Feed, values: Feed, titles: Collection[str] | None = None) -> Feed:
        """`values` has a model's judged tensors on `feed`."""
        made = self._session(self._tails_feed(feed | values)) if self._made else {}
        return {
            title: made[self._made[title]] if title in self._made else values[title]
            for title in (self.sources if titles is None else titles)
        }

    def is_made(self, title: str) -> bool:
        return title in self._made

    def titles_from(self, present: Collection[str]) -> list[str]:
        return [title for title, sources in self.sources.items() if set(sources) <= set(present)]

    def weigh(self, weights: Mapping[str, Array], raw: Mapping[str, Array]) -> None:
        self.weights = {title: weights[title] for title in self.sources}
        self.raw_weights = {name: _FAINT * float(raw[name].min()) for name in self.raw_weights}

    def with_weights(self, weights: Mapping[str, Array]) -> Readout:
        other = copy.copy(self)
        other.weights, other.raw_weights = dict(weights), {}
        return other

    def attach(self, graph: Graph) -> dict[str, gs.Tensor]:
        """Append its nodes to `graph`. Returns the results that can be had from that, by title."""
        known, tail = graph.all_tensors(), self._tail.clone()
        results, titles = tail.all_tensors(), self.titles_from(known)
        tail.outputs = [results[self._made[title]] for title in titles if title in self._made]
        for tensor in tail.tidy().inputs:
            if tensor.outputs:
                reroute(tensor, known[tensor.name], list(tensor.outputs))
        graph.nodes += tail.nodes
        graph.taken = tail.taken | graph.taken
        return {t: results[self._made[t]] if t in self._made else known[t] for t in titles}

    def mask(self, title: str, counted: Counted) -> Array:
        """What counts of that result in one run. It broadcasts to it."""
        return np.ones((), bool) if counted.is_all else counted.mask(self._layouts[title])

    def _tails_feed(self, values: Feed) -> Feed:
        return {each.name: np.asarray(values[each.name], np.float32) for each in self._tail.inputs}


def _described(tasks: Sequence[Task], padding: Padding) -> str:
    phrases = dict.fromkeys(task.description for task in tasks if task.description)
    text = "; ".join(phrases) or _AS_THEY_ARE
    return f"{text}, without the padding" if padding.mask else text
