"""Warnings about a result that passed. They are given once, of the variant that is kept."""

from __future__ import annotations

from collections.abc import Sequence

from trtq.accuracy.guard.guard import HARDLY_ANY
from trtq.graph.signature import Profile, envelope
from trtq.passes.checks.dialects import beyond_simulation
from trtq.pipeline.job import Job
from trtq.pipeline.planning import PASS_DATA
from trtq.plan.plan import Plan
from trtq.plan.settings import UNQUANTIZED
from trtq.results import Accuracy, Finding
from trtq.system.progress import warn

_FAR_BELOW_DB = 10.0
_FINE_ANYWAY_DB = 35.0
_FAR_BEYOND = 2  # times a dimension's size


def warn_of_made_up_scales(job: Job) -> None:
    """Before the build, whichever variant that keeps."""
    if not job.request.made_up:
        return
    remedy = PASS_DATA
    if job.model.is_quantized:
        cause = f"{job.model.source.name} was quantized without samples"
        remedy = "Quantize the float model again, with --calib."
    elif job.options.plan is not None:
        cause = f"the plan {job.options.plan} was made without samples"
    elif job.options.calib is not None:
        cause = "--calib is synthetic"
    else:
        cause = "there is no data and no cache entry"
    warn(f"{cause}, so the scales are made up and the result is good for timing only. {remedy}")


def warn_of_the_result(
    job: Job, plan: Plan, accuracy: Accuracy, findings: Sequence[Finding]
) -> None:
    for rule in dict.fromkeys(finding.rule for finding in findings):
        first, *others = (finding for finding in findings if finding.rule == rule)
        more = f" (and {len(others)} more like it)" if others else ""
        warn(f"node {first.node!r}{more}: {first.problem}. {first.remedy}")
    warn_of_the_worst_sample(accuracy)
    request = job.request
    if request.settings.format == UNQUANTIZED:
        return
    if accuracy.sqnr_db is None and (format := beyond_simulation(job.model.standard)):
        warn(f"accuracy was not measured, since ONNX Runtime cannot run {format}.")
    elif accuracy.sqnr_db is None and job.evaluator.figures and request.samples is None:
        warn("the cache entry has no figure for this very model. Pass --calib to measure it.")
    elif accuracy.sqnr_db is None and not request.made_up:
        warn("accuracy was not measured. That takes --calib with real samples, and no --fast.")
    if request.origin is not None:
        _warn_of_unseen_shapes(envelope(request.profiles), request.origin.shapes)
    if plan.method not in ("model", "none"):
        _warn_of_a_small_share(plan)


def _warn_of_a_small_share(plan: Plan) -> None:
    if not plan.quantized_layers:
        gain = "smaller" if plan.format.is_for_weights_alone else "faster"
        warn(
            f"no layer is in {plan.format}, so the result is a float model and no {gain} than one."
        )
    elif 0 < plan.quantized_share < HARDLY_ANY:
        gain = "little saving" if plan.format.is_for_weights_alone else "no gain"
        warn(
            f"hardly any {plan.format} is left: {plan.quantized_share:.0%} of the work. Expect "
            f"{gain} over --fp16."
        )


def warn_of_the_worst_sample(accuracy: Accuracy) -> None:
    usual, worst = accuracy.sqnr_db, accuracy.worst_sample_db
    if usual is None or worst is None or worst >= min(usual - _FAR_BELOW_DB, _FINE_ANYWAY_DB):
        return
    warn(
        f"one sample reaches only {worst:.1f} dB, far below the {usual:.1f} dB of all together: "
        f"{accuracy.worst_sample}. If inputs like it matter, calibrate on more of them, and check "
        "them with `trtq compare`."
    )


def _warn_of_unseen_shapes(profile: Profile, seen: Profile) -> None:
    """Ranges change with a sequence's length or an image's size, but not with the batch."""
    for name, wanted in profile.items():
        if name not in seen or len(seen[name].max) != len(wanted.max):
            continue
        sizes = list(zip(wanted.max, seen[name].min, seen[name].max, strict=True))[1:]
        if any(size > _FAR_BEYOND * high or _FAR_BEYOND * size < low for size, low, high in sizes):
            warn(
                f"input {name!r} is built for up to {list(wanted.max)}, far from the samples' "
                f"{list(seen[name].max)}. The ranges and the accuracy figure may not hold there: "
                "calibrate on samples of that size too."
            )
            return
