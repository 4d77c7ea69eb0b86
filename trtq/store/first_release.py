"""Plans and entries of release 0.1.0, whose normalized graph differed from today's.

It wrote out no operator after naming the nodes, lifted no branch and narrowed no float64. So its
graph is made again from the model, and compared with today's node by node:

- A tensor's range goes to the tensor that the same nodes read today.
- A node that is new, or has a new type, has no known peak. It stays FP32, unless it is part of an
  operator that ran in FP16, such as Attention.

This part of the migration needs the model, so it follows that of `format1.py`.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from operator import attrgetter

import numpy as np
import onnx_graphsurgeon as gs

from trtq.accuracy.calibration.stats import CalibrationStats, Sensitivity
from trtq.accuracy.recover.noise import THRESHOLDS
from trtq.graph.disjoint_sets import DisjointSets
from trtq.graph.ir import Graph, is_opaque, op_of
from trtq.graph.opset import raise_opset
from trtq.graph.source import ModelSource
from trtq.graph.types import infer_types
from trtq.passes.normalize.expand_fused import expand_fused
from trtq.passes.normalize.load import load_as_is, simplify
from trtq.passes.normalize.name_nodes import name_nodes
from trtq.passes.normalize.restate_resize import restate_resize
from trtq.passes.normalize.retype_bounds import retype_bounds
from trtq.passes.normalize.unflatten_softmax import unflatten_softmax
from trtq.passes.requantize.dynamic import undo_dynamic_quantization
from trtq.plan.overrides import checked_against
from trtq.plan.placement import candidate_edges, default_decisions, residual_branch, scale_groups
from trtq.plan.plan import Adjustment, Plan, ScaleGroup
from trtq.system.progress import warn

_UNMEASURED = "release 0.1.0 did not measure its range"
_AMAX = attrgetter("amax")


def migrated_plan(source: ModelSource, graph: Graph, plan: Plan) -> Plan:
    """`graph` is today's simplified float model."""
    return _Migration(source, graph).plan(plan)


def migrated_calibration(
    source: ModelSource, graph: Graph, plan: Plan, stats: CalibrationStats, origin: str
) -> tuple[Plan, CalibrationStats]:
    """The plan and the statistics of an entry. `origin` names it in messages."""
    migration = _Migration(source, graph)
    plan, stats = checked_against(graph, migration.plan(plan), origin), migration.stats(stats)
    edges = candidate_edges(graph, plan.layers)
    unseen = [e.node for e in edges if e.node in plan.layers and e.tensor not in stats.histograms]
    if unseen:
        warn(
            f"the cache entry has no ranges for {len(unseen)} layers, such as {unseen[0]!r}, so "
            "they stay float. Pass --calib to quantize them."
        )
    return plan, stats


def _graph_of_that_release(source: ModelSource, opset: int) -> Graph:
    graph = load_as_is(source)
    name_nodes(graph)
    restate_resize(graph)
    retype_bounds(graph)
    graph = raise_opset(graph, opset)
    expand_fused(graph)
    name_nodes(graph)
    infer_types(graph)
    unflatten_softmax(graph)
    undo_dynamic_quantization(graph)
    return simplify(graph)


class _Migration:
    def __init__(self, source: ModelSource, graph: Graph) -> None:
        self.graph, self.old = graph, _graph_of_that_release(source, graph.opset)
        self.nodes, self.old_nodes = graph.by_name(), self.old.by_name()
        self.renamed: dict[str, str] = {}
        for node in graph.nodes:
            before = self.old_nodes.get(node.name)
            if before is not None and op_of(before) == op_of(node) and not is_opaque(node):
                operands = zip(before.inputs[:2], node.inputs, strict=False)
                self.renamed |= {a.name: b.name for a, b in operands if a.name != b.name}

    def plan(self, plan: Plan) -> Plan:
        before, now = (default_decisions(each, plan.format) for each in (self.old, self.graph))
        gone = before.keys() - now.keys()  # a product of constants in a lifted branch is folded
        return replace(
            plan,
            layers={name: each for name, each in plan.layers.items() if name not in gone},
            groups=self._groups(plan.groups),
            residuals=tuple(name for name in plan.residuals if not self._has_another_skip(name)),
            fp32=self._fp32(plan.fp32),
            recovery=self._recovery(plan.recovery),
        )

    def stats(self, stats: CalibrationStats) -> CalibrationStats:
        """Of two tensors that are one today, the one with the larger values counts."""
        by_size = sorted(stats.histograms, key=lambda name: stats.histograms[name].largest)
        sources = {self._name(name): name for name in (*stats.histograms, *by_size)}
        curves = {
            n: stats.sensitivity[old] for n, old in sources.items() if old in stats.sensitivity
        }
        return replace(
            stats,
            histograms={name: stats.histograms[old] for name, old in sources.items()},
            sensitivity=self._in_one_unit_per_group(curves),
            shares={
                layer: {self._name(name): share for name, share in shares.items()}
                for layer, shares in stats.shares.items()
            },
            fp32=self._fp32(stats.fp32),
            recovery=self._recovery(stats.recovery),
        )

    def _name(self, tensor: str) -> str:
        return self.renamed.get(tensor, tensor)

    def _names(self, tensors: Iterable[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(self._name, tensors)))

    def _recovery(self, recovery: Iterable[Adjustment]) -> tuple[Adjustment, ...]:
        return tuple(replace(each, tensors=self._names(each.tensors)) for each in recovery)

    def _groups(self, groups: Iterable[ScaleGroup]) -> tuple[ScaleGroup, ...]:
        """Those that have a tensor in common today are joined, at the widest of their ranges."""
        sets, widest = DisjointSets[str](), dict[str, ScaleGroup]()
        for group in groups:
            for name in self._names(group.tensors):
                sets.join(self._name(group.tensors[0]), name)
                widest[name] = max(group, widest.get(name, group), key=_AMAX)
        return tuple(
            replace(max((widest[name] for name in names), key=_AMAX), tensors=tuple(names))
            for names in sets.partition(widest)
        )

    def _in_one_unit_per_group(self, curves: dict[str, Sensitivity]) -> dict[str, Sensitivity]:
        """A group's curves are added up, and a written-out Concat may join more tensors."""
        for names in scale_groups(self.graph, curves.keys() & self.graph.all_tensors().keys()):
            unit = max(curves[name].unit for name in names)
            for name in names:
                old = curves[name]
                curve = np.interp(THRESHOLDS * unit, THRESHOLDS[::-1] * old.unit, old.curve[::-1])
                curves[name] = replace(old, unit=unit, curve=curve)
        return curves

    def _has_another_skip(self, add: str) -> bool:
        if add not in self.nodes or add not in self.old_nodes:
            return False
        return residual_branch(self.nodes[add]) != residual_branch(self.old_nodes[add])

    def _fp32(self, reasons: dict[str, str]) -> dict[str, str]:
        gone = [node for node in self.old.nodes if node.name not in self.nodes]
        # The nodes that stand for an operator have names that begin with its own.
        in_fp16 = tuple(f"{n.name}/" for n in gone if not is_opaque(n) and n.name not in reasons)
        measured = set(map(_signature, self.old.nodes))
        new = [node.name for node in self.graph.nodes if _signature(node) not in measured]
        fp32 = {name: _UNMEASURED for name in new if not name.startswith(in_fp16)} | reasons
        for node in gone:
            fp32.pop(node.name, None)
        return fp32


def _signature(node: gs.Node) -> tuple[str, ...]:
    types = (str(tensor.dtype) for tensor in (*node.inputs[:1], *node.outputs))
    return node.name, op_of(node), *types
