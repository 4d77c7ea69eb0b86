"""For --fp8 --int8: the layers that INT8 serves better.

INT8 has the finer steps, and FP8 the wider range. Layers that read one tensor choose together,
since it would otherwise be written twice.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from trtq.accuracy.recover.technique import Evidence, Recovered
from trtq.graph.disjoint_sets import DisjointSets
from trtq.plan.placement import residual_branch


def better_in_int8(evidence: Evidence, in_fp8: Recovered, in_int8: Recovered) -> tuple[str, ...]:
    """By the noise that is predicted with everything in one format, and in the other."""
    nodes, sets = evidence.graph.by_name(), DisjointSets[str]()
    first_reader: dict[str, str] = {}  # by tensor
    for edge in evidence.edges:
        sets.join(edge.node, first_reader.setdefault(edge.tensor, edge.node))
        if branch := residual_branch(nodes[edge.node]):
            sets.join(edge.node, branch[0])
    for first, *others in evidence.groups:
        for name in others:
            sets.join(first_reader[first], first_reader[name])

    def noise_by_set(recovered: Recovered) -> dict[str, float]:
        noise: dict[str, float] = defaultdict(float)
        for group in evidence.groups:
            least = np.sum([recovered.curves[name] for name in group], axis=0).min()
            noise[sets.root(first_reader[group[0]])] += least
        for name, each in recovered.weight_noise.items():
            noise[sets.root(name)] += each
        return noise

    fp8, int8 = noise_by_set(in_fp8), noise_by_set(in_int8)
    layers = evidence.formats.weights
    return tuple(name for name in layers if int8[sets.root(name)] < fp8[sets.root(name)])
