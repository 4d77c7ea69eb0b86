"""What goes with a result that is a table: its file, its part of the report, and the bare table."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from trtq.accuracy.guard.hold import hold, require_held
from trtq.accuracy.recover.recovery import TECHNIQUES
from trtq.errors import CheckError, InputError
from trtq.graph.ir import Graph
from trtq.graph.signature import shapes_at
from trtq.options import QuantizeOptions
from trtq.passes.checks.dla import check_dla, dynamic_input
from trtq.pipeline.job import Job
from trtq.pipeline.model import Model
from trtq.pipeline.prepare import Prepared
from trtq.pipeline.sources.data import plan_from_data
from trtq.pipeline.sources.every_range import with_every_range
from trtq.pipeline.sources.table import table_scales
from trtq.pipeline.table_variant import TableVariant
from trtq.plan.by_target import better_in_float
from trtq.plan.moves import to_float
from trtq.plan.placement import quantized_edges, range_source
from trtq.plan.settings import FOR_A_TABLE
from trtq.results import Accuracy, DlaFit, Report, TableInfo
from trtq.store.table import format_table
from trtq.system import files
from trtq.system.progress import warn
from trtq.targets.formats import INT8
from trtq.targets.target import Target


def require_float_model(model: Model, flag: str) -> None:
    if model.is_quantized:
        raise InputError(
            f"{flag}: {model.source.name} is already quantized, and TensorRT ignores a table for "
            "such a model. Drop the flag, or start from the float model."
        )


def table_flag(options: QuantizeOptions) -> str:
    return "--as-table" if options.as_table else "--dla" if options.dla else "--useDLACore"


def table_beside(model: Path) -> Path:
    if files.is_device(model) or model.suffix == ".cache":
        raise InputError(f"the table goes beside the model, so {model} must be an .onnx file.")
    return model.with_suffix(".cache")


def write_table(prepared: Prepared, path: Path, version: str) -> None:
    assert prepared.table is not None
    files.write_whole(path, format_table(prepared.table, version))


def with_its_table(
    report: Report, job: Job, prepared: Prepared, path: Path | None = None, version: str = ""
) -> Report:
    """`path` is where it was written, for TensorRT `version`."""
    if prepared.plan.target.on_dla:
        report = replace(report, dla=_fit_on_dla(job, prepared.graph))
    if prepared.table is None or report.calibration is None:
        return report
    table = TableInfo(
        path=str(path) if path else None, version=version or None, fp16_pins=prepared.fp16_nodes
    )
    calibration = replace(report.calibration, format=INT8.name)
    return replace(report, table=table, calibration=calibration, fp32_pins=prepared.fp32_nodes)


def _fit_on_dla(job: Job, graph: Graph) -> DlaFit:
    profile = job.request.profile
    findings, fit = check_dla(graph, shapes_at(profile, 1))
    varying = [dynamic_input(name) for name, each in profile.items() if each.min != each.max]
    for finding in (*varying, *(each for each in findings if not each.node)):
        warn(f"{finding.node or 'the model'}: {finding.problem}. {finding.remedy}")
    return replace(fit, regions=0, mac_share=0.0) if varying else fit


def bare_table(job: Job, target: Target) -> tuple[dict[str, float], Accuracy]:
    """Scales for the user's own file, held to the goals, and their figure."""
    request, evaluator, source = job.request, job.evaluator, job.model.source
    assert request.origin is not None and request.samples is not None
    disabled = tuple(technique.name for technique in TECHNIQUES)
    settings = replace(request.settings, format=FOR_A_TABLE, disabled=disabled)
    planned = plan_from_data(job.graph, source.digest, request.origin, settings, evaluator)
    plan = with_every_range(job, planned).plan
    unfused = better_in_float(job.graph, plan, target, fuses=False, heads={})
    variant = TableVariant(job.graph, to_float(job.graph, plan, unfused), target, is_bare=True)
    held = hold(variant, evaluator, "Measuring the table")
    assert isinstance(held, TableVariant)
    accuracy = evaluator.scored(held)
    require_held(held, accuracy, evaluator, "the table")

    own = table_scales(source, request.samples, settings.method, job.options.device)
    tensors, scales = job.graph.all_tensors(), held.scales
    kept = {name: scale for name, scale in own.items() if name not in tensors}  # folded away
    for name in held.placement.quantized:
        if users_name := range_source(tensors[name], own):  # trtq may have cast it to FP32
            kept[users_name] = scales[name]
    edges = quantized_edges(job.graph, held.plan.quantized_layers, ())
    if not any(range_source(tensors[edge.tensor], kept) for edge in edges):
        raise CheckError(
            "a bare table meets the accuracy target only with no layer in INT8.",
            "It was not written. Use `trtq quantize --as-table`, whose model holds the recovery, "
            "or lower --min-sqnr.",
        )
    return {name: kept[name] for name in own if name in kept}, accuracy
