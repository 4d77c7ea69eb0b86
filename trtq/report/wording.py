"""The phrases that the terminal summary and the HTML page share."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from trtq.interface import Interface
from trtq.report.shape_lines import profile_lines
from trtq.report.tuning import tuning_facts
from trtq.results import (
    Accuracy,
    Agreement,
    Calibration,
    Comparison,
    EngineInfo,
    Fallback,
    Report,
    Timing,
)
from trtq.signature import Profile

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_NAMES_SHOWN = 30
_NAMES_WIDTH = 400  # characters, so that a summary fits one screen


def plain(text: object) -> str:
    """`text` on one line, with nothing in it that a terminal would obey."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    """Never rounds up to 100% or down to 0%."""
    return f"{min(max(share, 0.001), 0.999):.1%}" if 0 < share < 1 else f"{share:.0%}"


def file_size(size: int) -> str:
    unit, name = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / unit:.1f} {name}"


def is_uncalibrated(report: Report) -> bool:
    return report.calibration is not None and report.calibration.source == "synthetic"


def facts(report: Report) -> list[tuple[str, str]]:
    """Labelled lines. An empty label continues the line before."""
    rows = [("Model", report.model)]
    if report.stale:
        rows.append(("Stale", report.stale))
    if calibration := report.calibration:
        rows.append(("Scales", _scales(calibration)))
        if calibration.preprocessing:
            rows.append(("Images", calibration.preprocessing))
        if calibration.recovery:
            rows.append(("Recovery", "; ".join(calibration.recovery)))
    rows += _layers(report)
    if report.fallback:
        rows.append(("Fallback", f"{fallback_phrase(report.fallback)}, or TensorRT refuses it"))
    engine = report.engine
    if engine and engine.precision == "int8":
        rows.append(("INT8 share", _share(engine)))
    elif report.planned_mac_share is not None:
        share = percent(report.planned_mac_share)
        rows.append(("INT8 share", f"{share} of multiply-accumulates, as planned"))
    if calibration or report.accuracy.sqnr_db is not None:
        rows += _accuracy(report.accuracy)
    rows += _interface(report.interface)
    rows += _profiles(report)
    if engine:
        rows += [("Backend", _backend(engine)), *_speed(report, engine)]
    if report.tuning:
        rows += tuning_facts(report.tuning)
    if calibration and calibration.cache_entry:
        rows.append(("Cache", calibration.cache_entry))
    if report.output and report.output != (calibration and calibration.cache_entry):
        size = "" if report.output_bytes is None else f" ({file_size(report.output_bytes)})"
        rows.append(("Output", report.output + size))
    if report.triton_plan:
        rows.append(("Triton", report.triton_plan))
    return rows


def _interface(interface: Interface) -> list[tuple[str, str]]:
    rows = [("Raw input", f"{image.name}: {image}") for image in interface.raw_images]
    if names := interface.fp16:
        more = f" and {len(names) - 4} more" if len(names) > 4 else ""
        rows.append(("FP16 I/O", ", ".join(names[:4]) + more))
    return rows


def comparison_facts(comparison: Comparison) -> list[tuple[str, str]]:
    rows = [("Float", comparison.model), ("Compared", comparison.other)]
    if comparison.preprocessing:
        rows.append(("Images", comparison.preprocessing))
    return rows + _accuracy(comparison.accuracy)


def _accuracy(accuracy: Accuracy) -> list[tuple[str, str]]:
    if accuracy.sqnr_db is None:
        rows = [("Accuracy", "not measured; that takes --calib with real samples, and no --fast")]
    else:
        text = f"{accuracy.sqnr_db:.1f} dB SQNR against the {accuracy.reference}"
        if len(accuracy.outputs) > 1:
            text += f", worst at {min(accuracy.outputs, key=lambda o: o.sqnr_db).name}"
        if accuracy.sqnr_low_db is None and accuracy.min_sqnr_db is not None:
            text += f" (floor {accuracy.min_sqnr_db:g} dB)"
        rows = [("Accuracy", text), ("", how_measured(accuracy))]
    if accuracy.sqnr_low_db is not None:
        rows.append(("", low_end(accuracy)))
    if accuracy.worst_sample_db is not None and accuracy.samples != 1:
        rows.append(("Worst", f"{accuracy.worst_sample_db:.1f} dB, on {accuracy.worst_sample}"))
    if accuracy.agreement is not None:
        rows.append(("Agreement", agreement(accuracy.agreement)))
    is_own = accuracy.agreement is None or accuracy.agreement.value != accuracy.metric
    if accuracy.metric is not None and is_own:
        before = (
            "" if accuracy.float_metric is None else f"; float gives {accuracy.float_metric:.6g}"
        )
        rows.append(("Your metric", f"{accuracy.metric:.6g}{before}"))
    if accuracy.table_sqnr_db is not None:
        rows.append(("Table", f"{accuracy.table_sqnr_db:.1f} dB from the exported table alone"))
    return rows


def low_end(accuracy: Accuracy) -> str:
    text = f"fresh data should reach {accuracy.sqnr_low_db:.1f} dB nine times in ten"
    return text if accuracy.min_sqnr_db is None else f"{text} (floor {accuracy.min_sqnr_db:g} dB)"


def agreement(found: Agreement) -> str:
    share, count = percent(found.value), found.count
    return {
        "top1": f"the same top class as the float model in {share} of {counted(count, 'case')}",
        "boxes": f"{share} with the float model's boxes, over {count:,} found by either",
        "mask": f"{found.value:.4f} mean IoU with float, over {counted(count, 'region')}",
        "cosine": f"{found.value:.4f} mean cosine with float, over {counted(count, 'vector')}",
    }.get(found.kind, f"{found.value:.6g} by your agreement(), over {counted(count, 'run')}")


def how_measured(accuracy: Accuracy) -> str:
    how = {
        "simulation": "simulated in ONNX Runtime",
        "engine": "measured by running the engine",
        "cache": "repeated from the cache, where it was simulated",
    }.get(accuracy.measured_with or "", "measured")
    if accuracy.samples is None:
        return how
    noun = "held-out sample" if accuracy.held_out else "sample"
    fitted = " that the scales were fitted to" if accuracy.held_out is False else ""
    state = ", fed its own state" if accuracy.streamed else ""
    return f"{how} on {counted(accuracy.samples, noun)}{fitted}{state}"


def _scales(calibration: Calibration) -> str:
    samples = "samples" if calibration.samples is None else counted(calibration.samples, "sample")
    data = samples + (f" from {calibration.data}" if calibration.data else "")
    text = {
        "model": "the Q/DQ nodes already in the model",
        "data": data,
        "table": f"TensorRT's text cache {calibration.data or ''}".rstrip(),
        "cache": f"the cache, calibrated on {data}",
        "synthetic": "synthetic data: uncalibrated, good for timing only",
    }.get(calibration.source, calibration.source)
    chosen = calibration.method and calibration.source in ("data", "cache")
    return text + (f", method {calibration.method}" if chosen else "")


def _names(names: Sequence[str]) -> str:
    widths = itertools.accumulate(len(name) + 2 for name in names[:_NAMES_SHOWN])
    count = max(1, sum(width <= _NAMES_WIDTH for width in widths))
    shown, more = plain(", ".join(names[:count])), len(names) - count
    return f"{shown} and {more} more (see --report)" if more > 0 else shown


def _layers(report: Report) -> list[tuple[str, str]]:
    if not report.layers:
        return []
    precisions = [layer.precision for layer in report.layers]
    quantized = set(precisions) - {"fp16", "fp32"}
    lead = max(sorted(quantized or set(precisions)), key=precisions.count)
    if report.calibration and ("int8" in quantized or not quantized):
        lead = "int8"
    text = f"{precisions.count(lead)} of {len(precisions)} in {lead.upper()}"
    for name in sorted(set(precisions) - {lead}):
        text += f", {precisions.count(name)} in {name.upper()}"
    floated = sum(x.precision == "int8" and x.compiled not in (None, "int8") for x in report.layers)
    if floated:
        text += f" as planned; the compiler kept {floated} of the INT8 ones in float"
    rows = [("Layers", text)]
    if spared := [layer.name for layer in report.layers if layer.spared]:
        rows.append(("Spared", _names(spared)))
        rows.append(("", "kept in float for accuracy; --include NAME takes a layer back"))
    return rows


def fallback_phrase(fallback: Fallback) -> str:
    changes = []
    if fallback.qdq_weights:
        changes.append("Q+DQ weights")
    if fallback.fp32_scales:
        changes.append("FP32 scales")
    if fallback.float_nodes:
        changes.append(f"{_names(fallback.float_nodes)} in float")
    return " and ".join(changes) or "the usual form"


def _share(engine: EngineInfo) -> str:
    if engine.int8_mac_share is None:
        return "unknown: the compiler's layer list could not be read"
    return f"{percent(engine.int8_mac_share)} of multiply-accumulates, by the compiler's layer list"


def _profiles(report: Report) -> list[tuple[str, str]]:
    lines = profile_lines(profiles_of(report), report.dimensions)
    return [("" if index else "Shapes", line) for index, line in enumerate(lines)]


def profiles_of(report: Report) -> tuple[Profile, ...]:
    """A report that was made in Python may have only `profile`."""
    return report.profiles or ((report.profile,) if report.profile else ())


def _backend(engine: EngineInfo) -> str:
    rtx = engine.backend == "rtx"
    text = f"{'TensorRT-RTX' if rtx else 'TensorRT'} {engine.version}"
    text += f" on {engine.gpu}" if engine.gpu else ""
    return f"{text}; mainline TensorRT cannot load its engines" if rtx else text


def _latency(timing: Timing) -> str:
    text = (
        f"{timing.median_ms:.3f} ms median, {timing.p99_ms:.3f} ms p99, "
        f"{timing.throughput_qps:,.0f} runs/s, without transfers"
    )
    return text if timing.stable else f"{text}; unstable (varies by {timing.variation:.1%})"


def _speed(report: Report, engine: EngineInfo) -> list[tuple[str, str]]:
    if report.timing is None:
        ran = report.accuracy.measured_with == "engine"
        text = "the engine was not timed" if ran else "the engine was not run or timed"
        return [("Speed", text if engine.gpu else f"{text}: no GPU")]
    rows = [("Speed", _latency(report.timing))]
    is_its_own_baseline = engine.precision == "fp16"  # as --tune may choose
    if report.baseline is None or is_its_own_baseline or not report.timing.median_ms:
        return rows
    gain = round(report.baseline.median_ms / report.timing.median_ms, 2)
    against = f"FP16 takes {report.baseline.median_ms:.3f} ms"
    if not report.baseline.stable:
        against += ", unstable"
    if gain > 1:
        return [*rows, ("Baseline", f"INT8 is {gain:.2f}x as fast: {against}")]
    rows.append(("Baseline", f"INT8 is not faster ({gain:.2f}x): {against}"))
    costly = sorted(report.layers, key=lambda layer: -(layer.macs or 0))
    if floats := [layer.name for layer in costly if (layer.compiled or layer.precision) != "int8"]:
        rows.append(("", f"stayed float: {_names(floats)}"))
    if engine.reformatted:
        rows.append(("", f"reformatted: {_names(engine.reformatted)}"))
    if not floats and not engine.reformatted:
        rows.append(("", "no layer stayed float or was reformatted; try a larger batch"))
    return rows
