"""The one path from a job to the graph that TensorRT gets: plan, guard, lower, check."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from trtq.accuracy.evaluate.variant import Variant
from trtq.accuracy.guard.hold import require_held
from trtq.errors import CheckError
from trtq.graph.interface import Interface
from trtq.graph.ir import Graph, is_float
from trtq.graph.quantizers import is_dq
from trtq.passes.checks.rules import check_quantization
from trtq.passes.lower.dimension_names import drop_untrue_names
from trtq.passes.lower.for_dla import fit_to_dla
from trtq.passes.lower.interface import with_interface
from trtq.passes.lower.lowering import lower
from trtq.passes.lower.rewriter import origin_of
from trtq.pipeline.fp16_interface import require_fp16_flag
from trtq.pipeline.job import Job
from trtq.pipeline.model import float_graph, for_target
from trtq.pipeline.pins import stamp_pins
from trtq.pipeline.planning import make_plan
from trtq.pipeline.result_warnings import warn_of_made_up_scales
from trtq.pipeline.sources.planned import Planned
from trtq.pipeline.stamps import stamp
from trtq.pipeline.table_variant import TableVariant
from trtq.pipeline.variants import Variants
from trtq.plan.plan import TargetPlan
from trtq.results import Accuracy, Finding
from trtq.system.memory import give_back_freed_memory
from trtq.targets.target import Target


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """A variant, lowered. `graph` lacks only the interface."""

    variant: Variant
    planned: Planned  # that the variant was made of
    plan: TargetPlan
    graph: Graph
    accuracy: Accuracy = field(default_factory=Accuracy)
    findings: tuple[Finding, ...] = ()  # the warnings of `check`
    table: dict[str, float] | None = None  # each tensor's scale, if those are not in Q/DQ
    fp16_nodes: tuple[str, ...] = ()  # for a builder with a table to keep out of INT8

    @property
    def interface(self) -> Interface:
        return self.variant.interface

    def written(self) -> Graph:
        return with_interface(self.graph, self.interface)

    @property
    def fp32_nodes(self) -> tuple[str, ...]:
        """For a weakly typed builder to pin. It refuses a node that makes anything but floats."""
        own, pinned = self.variant.source.by_name().keys() | self.plan.fp32.keys(), []
        for node in self.graph.nodes:
            is_float_node = all(map(is_float, node.outputs)) and not is_dq(node)
            if is_float_node and origin_of(node.name, own) in self.plan.fp32:
                pinned.append(node.name)
        return tuple(pinned)


def prepare_quantized(job: Job, target: Target) -> Prepared:
    require_fp16_flag(job, target, job.request.settings.remainder)
    planned = make_plan(job, target)
    require_fp16_flag(job, target, planned.changes.remainder or planned.plan.remainder)
    warn_of_made_up_scales(job)
    variant = Variants(job, planned).held(target)
    give_back_freed_memory()
    return measured(job, checked(lowered(job, planned, variant)), f"the model for {target.title}")


def lowered(job: Job, planned: Planned, variant: Variant) -> Prepared:
    """It has no figure."""
    older = job.model if job.model.is_quantized else for_target(job.model, variant.target)
    written = variant if older is job.model else replace(variant, source=float_graph(older))
    source, plan = written.completed()
    if isinstance(written, TableVariant):
        graph = written.written()
    else:
        graph = lower(source, plan)
        if variant.target.on_dla and job.request.table is None:  # which would lack new tensors
            fit_to_dla(graph)
    drop_untrue_names(graph, job.request.profiles)
    stamp(graph, source, variant.plan)
    prepared = Prepared(variant=variant, planned=planned, plan=plan, graph=graph)
    return _with_table(prepared, written) if isinstance(written, TableVariant) else prepared


def _with_table(prepared: Prepared, written: TableVariant) -> Prepared:
    graph, fp32 = prepared.graph, set(prepared.fp32_nodes)
    tensors, nodes = graph.all_tensors(), graph.by_name()
    floats = [name for name in written.placement.float_nodes if name in nodes]
    stamp_pins(graph, floats)
    if written.plan.remainder == "fp32":
        reasons = dict.fromkeys(floats, "the remainder is") | prepared.plan.fp32
        prepared, floats = replace(prepared, plan=replace(prepared.plan, fp32=reasons)), []
    table = {name: scale for name, scale in written.scales.items() if name in tensors}
    return replace(prepared, table=table, fp16_nodes=tuple(n for n in floats if n not in fp32))


def measured(job: Job, prepared: Prepared, subject: str) -> Prepared:
    """With its figure, if there is one. Raises CheckError if that misses a goal."""
    accuracy = job.evaluator.of_the_file(prepared.variant, prepared.graph)
    require_held(prepared.variant, accuracy, job.evaluator, subject)
    return replace(prepared, accuracy=accuracy)


def checked(prepared: Prepared) -> Prepared:
    """Run `check` on our own Q/DQ. What the parser cannot import was said before the work began."""
    findings = check_quantization(prepared.graph, prepared.plan.target)
    for finding in (each for each in findings if each.severity == "error"):
        raise CheckError(
            f"TensorRT would mishandle the result, at node {finding.node!r}: {finding.problem}.",
            "Nothing was written. `trtq check` on the input lists more.",
        )
    return replace(prepared, findings=tuple(findings))
