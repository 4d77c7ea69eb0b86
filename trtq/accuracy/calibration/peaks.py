"""The largest magnitude of tensors, found inside the model's own run."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from trtq.graph.ir import Graph
from trtq.graph.signature import Feed
from trtq.graph.writer import Writer


class KnownPeaks(NamedTuple):
    runs: Collection[int]
    peaks: Mapping[str, float]


class PeakWatch:
    """Adds outputs to `graph`. Each of the `watched` tensors is reduced as soon as it exists, so
    that it need not stay in memory."""

    def __init__(self, graph: Graph, watched: Collection[str]) -> None:
        self._extremes: dict[str, list[str]] = {}
        write, names = Writer(graph, "peak"), set(watched)
        nodes, graph.nodes = graph.nodes, []
        for node in (None, *nodes):
            if node is not None:
                graph.nodes.append(node)
            for tensor in graph.inputs if node is None else node.outputs:
                if tensor.name in names:
                    ends = [write(op, tensor, keepdims=0) for op in ("ReduceMax", "ReduceMin")]
                    graph.outputs += ends
                    self._extremes[tensor.name] = [end.name for end in ends]

    def peaks(self, results: Feed) -> dict[str, float]:
        return {
            name: float(np.fmax(0, np.fmax(results[highest], -results[lowest])))
            for name, (highest, lowest) in self._extremes.items()
        }
