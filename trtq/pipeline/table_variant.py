"""A variant that is written as a float model and a calibration table."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from trtq.accuracy.evaluate.variant import Variant
from trtq.graph.convert import nested
from trtq.graph.ir import Graph
from trtq.passes.lower.for_dla import NewRanges, fit_to_dla
from trtq.passes.lower.for_parser import fit_to_parser
from trtq.passes.lower.table import recovered, recovery_in_table, with_pairs
from trtq.passes.normalize.lift_branches import share_equal_weights
from trtq.plan.checksum import checksum, leaves
from trtq.plan.plan import TargetPlan
from trtq.plan.table import TablePlacement, place_table, without_spared_inputs
from trtq.targets.formats import INT8


@dataclass(frozen=True, eq=False)
class TableVariant(Variant):
    """Its plan has a range for every activation. One that `is_bare` is of the user's own model, of
    which nothing can be rewritten or pinned."""

    is_bare: bool = False

    @cached_property
    def placement(self) -> TablePlacement:
        graph, ranges = self.source.clone(), self.plan.ranges
        for name, like in self._rewrite(graph).items():
            if (amax := ranges.get(like) if isinstance(like, str) else like) is not None:
                ranges[name] = amax
        placed = place_table(graph, self.plan, ranges, self.target)
        return without_spared_inputs(graph, self.plan, placed) if self.is_bare else placed

    @property
    def scales(self) -> dict[str, float]:
        ranges = self.placement.unused | self.placement.quantized
        return {name: (amax or 1.0) / INT8.largest for name, amax in ranges.items()}

    def completed(self) -> tuple[Graph, TargetPlan]:
        source, plan = super().completed()
        int8 = set(self.placement.int8_nodes)
        fp32 = {name: reason for name, reason in plan.fp32.items() if name not in int8}
        ranges = {n: amax for n, amax in self.placement.quantized.items() if n in plan.ranges}
        return source, replace(
            plan, fp32=fp32, ranges=ranges, recovery=recovery_in_table(self.plan)
        )

    def written(self) -> Graph:
        graph = self._float_model()
        share_equal_weights(graph)
        return fit_to_parser(nested(graph), self.target)

    def simulated(self) -> Graph:
        in_fp16 = self.plan.remainder == "fp16"
        return with_pairs(self._float_model(), self.placement, self._fp32, in_fp16=in_fp16)

    @cached_property
    def key(self) -> str:
        placed = self.placement
        return checksum(leaves([self.plan.numerics, placed.int8_nodes, placed.quantized]))

    @property
    def _fp32(self) -> dict[str, str]:
        layers = self.plan.layers.items()
        return {n: d.reason for n, d in layers if d.float_type == "fp32"} | self.plan.fp32

    def _float_model(self) -> Graph:
        graph = recovered(self.source, self.plan)
        self._rewrite(graph)
        return graph

    def _rewrite(self, graph: Graph) -> NewRanges:
        return fit_to_dla(graph) if self.target.on_dla and not self.is_bare else {}
