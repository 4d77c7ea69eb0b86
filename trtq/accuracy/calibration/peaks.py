"""The extremes of tensors, found inside the model's own run.

Each tensor is reduced as soon as it exists. So it need not stay in memory, and only its extremes
are outputs.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.ir import Graph, constant_at, made_by, op_of, producer, producers
from trtq.graph.signature import Array, Feed
from trtq.graph.writer import Writer


class KnownPeaks(NamedTuple):
    runs: Collection[int]
    peaks: Mapping[str, float]


class PeakWatch:
    """Adds outputs to `graph`, for the `watched` tensors. Those in `others` are reduced over these
    axes alone, which leaves their channels."""

    def __init__(
        self, graph: Graph, watched: Collection[str], others: Mapping[str, list[int]] | None = None
    ) -> None:
        self._ends: dict[str, list[str]] = {}
        write, others = Writer(graph, "peak"), others or {}
        names = {*watched, *others}
        nodes, graph.nodes = graph.nodes, []
        for node in (None, *nodes):
            if node is not None:
                graph.nodes.append(node)
            for tensor in graph.inputs if node is None else node.outputs:
                if tensor.name in names:
                    ends = _extremes(write, tensor, others.get(tensor.name))
                    graph.outputs += ends
                    self._ends[tensor.name] = [end.name for end in ends]

    def ranges(self, results: Feed) -> dict[str, tuple[Array, Array]]:
        """Each tensor's lowest and highest values. A rectified one's lowest are taken as 0."""
        found = {}
        for name, (highest, *lowest) in self._ends.items():
            floor = results[lowest[0]] if lowest else np.zeros_like(results[highest])
            found[name] = floor.ravel(), results[highest].ravel()
        return found

    def peaks(self, results: Feed) -> dict[str, float]:
        return {name: peak_of(*ends) for name, ends in self.ranges(results).items()}


def peak_of(lowest: Array, highest: Array) -> float:
    """The largest magnitude, NaN aside."""
    return float(np.fmax.reduce(np.fmax(highest, -lowest), initial=0))


def _extremes(write: Writer, tensor: gs.Tensor, axes: list[int] | None) -> list[gs.Variable]:
    """The highest value, and then the lowest if that is needed."""
    if axes == []:  # each element is a channel
        return [write("Identity", tensor)] * 2
    operators = ["ReduceMax", "ReduceMin"]
    if _is_rectified(tensor):
        operators.pop()
        if _is_a_feature_map(tensor) and axes in (None, [0, 2, 3]):
            # Unlike a reduction, this reads ONNX Runtime's blocked layout as it is.
            tensor = write("GlobalMaxPool", tensor)
    if axes is None:
        return [write(op, tensor, keepdims=0) for op in operators]
    return [write.reduce(op, tensor, axes, keepdims=0) for op in operators]


def _is_rectified(tensor: gs.Tensor) -> bool:
    if made_by(tensor) != "Clip":
        return made_by(tensor) == "Relu"
    lowest = constant_at(producer(tensor), 1)
    return lowest is not None and not lowest.any()


def _is_a_feature_map(tensor: gs.Tensor) -> bool:
    """Whether a 2D convolution makes it in FP32, with at most an Add before its activation."""
    makers = producers(producer(tensor))[:1]
    if makers and op_of(makers[0]) == "Add":
        makers = producers(makers[0])
    is_2d = any(op_of(node) == "Conv" and len(node.inputs[1].shape or ()) == 4 for node in makers)
    return is_2d and tensor.dtype == np.float32 and len(tensor.shape or ()) == 4
