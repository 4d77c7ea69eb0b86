"""What only a build could tell of an engine, taken from its stored report when it still holds."""

from __future__ import annotations

from dataclasses import replace

from trtq.engine import fallbacks
from trtq.engine.attempts import Shipped
from trtq.engine.staleness import graph_digest
from trtq.engine.tensorrt.build.builder import Compiled
from trtq.engine.tuning.candidates import CandidatePlans
from trtq.engine.tuning.tuner import prepare_again
from trtq.options import BuildOptions
from trtq.pipeline.model import Model
from trtq.pipeline.prepare import Prepared, measured_anew, require_measured
from trtq.pipeline.request import Request
from trtq.results import Report
from trtq.system.progress import warn


def as_shipped(
    model: Model, request: Request, options: BuildOptions, usual: Prepared, stored: Report
) -> Shipped:
    """`usual`, with the fallback that its engine was built with, and the compiler's view of it."""
    engine, fallback, prepared = stored.engine, stored.fallback, usual
    assert engine is not None
    if fallback is not None:
        prepared, change = fallbacks.with_fallback(usual, fallback), str(fallback)
        warn(f"TensorRT refused the usual model, so the engine has {change}.")
        if fallback.fp32_scales or fallback.float_nodes:
            prepared = measured_anew(model, request, prepared, options, change)
            require_measured(prepared.accuracy, options)
    for warning in engine.warnings:
        warn(warning)
    compiled = Compiled(
        mac_share=engine.shares,
        precisions={each.name: each.compiled for each in stored.layers if each.compiled},
        macs={each.name: each.macs for each in stored.layers if each.macs is not None},
        reformatted=engine.reformatted,
        warnings=engine.warnings,
        capabilities=engine.compute_capabilities,
    )
    return Shipped(prepared, compiled, fallback)


def as_tuned(plans: CandidatePlans, default: Shipped, stored: Report) -> Shipped | None:
    """`default`, as --tune changed it. None if that no longer gives the graph that was built."""
    if stored.tuning is None or not stored.tuning.changes_the_plan:
        return default
    plans = replace(plans, default=default.prepared, fallback=default.fallback)
    prepared = prepare_again(plans, stored.tuning.winner)
    if prepared is None or graph_digest(prepared.graph) != stored.fingerprint.get("kept"):
        return None
    return default._replace(prepared=prepared)


def with_measurements(report: Report, stored: Report) -> Report:
    """Timings stay. So does an earlier figure, unless this run has one that is as good."""
    now, earlier = report.accuracy, stored.accuracy
    is_repeated = now.measured_with == "cache" and earlier.measured_with == "engine"
    accuracy = earlier if now.sqnr_db is None or is_repeated else now
    return replace(
        report,
        accuracy=accuracy,
        timing=stored.timing,
        baseline=stored.baseline,
        baseline_bytes=stored.baseline_bytes,
    )
