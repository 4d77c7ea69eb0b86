"""The interface that a result gets: what was asked, less the tensors that FP16 would harm."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from trtq.errors import InputError
from trtq.graph.interface import Interface
from trtq.pipeline.asked_interface import state_pairs
from trtq.pipeline.job import Job
from trtq.pipeline.planning import PASS_DATA, stats_for_fp16
from trtq.pipeline.sources.planned import Planned
from trtq.plan.io_precision import fp32_tensors
from trtq.system.progress import warn
from trtq.targets.target import Target

_WARNINGS_SHOWN = 5


def require_fp16_flag(job: Job, target: Target, remainder: str) -> None:
    """A weakly typed builder refuses an FP16 tensor unless it may use FP16 everywhere."""
    if job.request.asked_interface.fp16 and not target.strongly_typed and remainder == "fp32":
        raise InputError(
            f"{target.title} has FP16 inputs and outputs only in an engine that computes in FP16. "
            "Drop --io fp16, or build with --fp16, or --int8 and --remainder fp16."
        )


def settled_interface(job: Job, planned: Planned, fp32: Mapping[str, str]) -> Interface:
    """`fp32` are the nodes that the result keeps in FP32."""
    asked = job.request.asked_interface
    if not asked.fp16:
        return asked
    kept = _kept_in_fp32(job, planned, fp32)
    for name, reason in list(kept.items())[:_WARNINGS_SHOWN]:
        warn(f"{name!r} stays FP32 though FP16 was asked for: {reason}.")
    if len(kept) > _WARNINGS_SHOWN:
        warn(f"{len(kept) - _WARNINGS_SHOWN} more stay FP32. The report lists those that are FP16.")
    return replace(asked, fp16=tuple(name for name in asked.fp16 if name not in kept))


def _kept_in_fp32(job: Job, planned: Planned, fp32: Mapping[str, str]) -> dict[str, str]:
    graph, stats, request = planned.graph, planned.stats, job.request
    if not stats.peaks:  # nothing else was to be FP16
        graph, stats = job.graph, stats_for_fp16(job)
        if request.samples is None and request.cached is None and request.table is None:
            warn(
                "with no samples, the ranges that decide which inputs and outputs can be FP16 are "
                f"made up. {PASS_DATA}"
            )
    kept = fp32_tensors(graph, stats.peaks, stats.fp32, fp32)
    for pair in state_pairs(job.model.source, job.options, request.origin).items():
        for name, other in (pair, pair[::-1]):
            if other in kept:
                kept.setdefault(name, f"it is one state with {other!r}, which is FP32")
    return {name: kept[name] for name in request.asked_interface.fp16 if name in kept}
