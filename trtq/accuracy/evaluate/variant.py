"""A variant: all that decides the arithmetic of the graph that is written."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from trtq.accuracy.evaluate.adapters import rounding_to_fp16
from trtq.graph.interface import Interface
from trtq.graph.ir import Graph
from trtq.passes.lower.interface import is_fp16_inside
from trtq.passes.lower.lowering import lower
from trtq.passes.normalize.widen_floats import widen_floats
from trtq.plan.checksum import checksum, leaves
from trtq.plan.complete import complete, one_scale_layers
from trtq.plan.plan import AS_WRITTEN, Plan, TargetPlan
from trtq.targets.target import DEFAULT_TARGET, Target


@dataclass(frozen=True, eq=False)
class Variant:
    """`source` is the simplified float graph, and `target` is in its fallback form, if any."""

    source: Graph
    plan: Plan
    target: Target = DEFAULT_TARGET
    interface: Interface = field(default_factory=Interface)

    def with_plan(self, plan: Plan) -> Variant:
        return self if plan is self.plan else replace(self, plan=plan)

    def completed(self) -> tuple[Graph, TargetPlan]:
        """The arguments of `lower`."""
        source = self.source
        if self.plan.remainder == AS_WRITTEN and not self.target.takes_fp16_scales:
            source = source.clone()
            widen_floats(source)
        return source, complete(source, self.plan, self.target)

    @property
    def gets_fp16_from_the_builder(self) -> bool:
        """Then the graph is written in FP32, and simulated in the FP16 that the engine will use."""
        is_ours = self.plan.method != "model"
        return self.plan.remainder == "fp16" and is_ours and not self.target.fp16_by_types

    def as_run(self) -> Variant:
        if not self.gets_fp16_from_the_builder:
            return self
        by_channel = self.target.scales_convtranspose_by_channel
        target = replace(DEFAULT_TARGET, scales_convtranspose_by_channel=by_channel)
        return replace(self, target=target)

    def simulated(self) -> Graph:
        """It takes and gives what the model does. Raw images are the very values that it is fed."""
        return rounding_to_fp16(lower(*self.as_run().completed()), self.interface.fp16)

    @cached_property
    def key(self) -> str:
        """A digest of the numerics. Variants that compute alike share it, on any target."""
        run = self.as_run()
        coarse = sorted(one_scale_layers(self.plan, self.target))
        return checksum(leaves([self.plan.numerics, run._float_types(), coarse, run._rounded()]))

    def _float_types(self) -> str:
        remainder, target = self.plan.remainder, self.target
        if remainder == "fp16" and target.fp16_by_types:
            return "fp16" if target.takes_fp16_scales else "fp16, with fp32 scales"
        if remainder == AS_WRITTEN and target.takes_fp16_scales:
            types = (tensor.dtype for tensor in self.source.all_tensors().values())
            return AS_WRITTEN if any(dtype == np.float16 for dtype in types) else "fp32"
        return "fp32"

    def _rounded(self) -> list[str]:
        """The inputs and outputs that only the interface rounds to FP16."""
        if not self.interface.fp16:
            return []
        graph = lower(*self.completed())
        tensors = graph.all_tensors()
        return sorted(n for n in self.interface.fp16 if not is_fp16_inside(graph, tensors[n]))
