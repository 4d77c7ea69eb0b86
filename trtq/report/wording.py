"""The phrases that the terminal summary and the HTML page share."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from trtq.graph.interface import Interface
from trtq.graph.signature import Profile
from trtq.options.shape_lines import profile_lines
from trtq.report.tuning import tuning_facts
from trtq.results import (
    FLOAT_PRECISIONS,
    Accuracy,
    Agreement,
    Calibration,
    Comparison,
    EngineInfo,
    Layer,
    LayerTime,
    Report,
    TaskScore,
    Timing,
)

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_ENOUGH_CASES = 30  # with fewer, an agreement can be off by ten points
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


def formats_of(report: Report) -> list[str]:
    """The quantized formats of its layers, the commonest first. With none, the one asked for."""
    counts = Counter(x.precision for x in report.layers if x.precision not in FLOAT_PRECISIONS)
    if counts:
        return [name for name, _ in counts.most_common()]
    if report.calibration:
        return report.calibration.format.split("+")[:1]
    is_quantized = report.engine and report.engine.precision not in FLOAT_PRECISIONS
    return [report.engine.precision] if report.engine and is_quantized else []


def format_names(layers: Iterable[Layer | LayerTime]) -> str:
    """Those that the quantized ones of `layers` have, as "FP8 or INT8"."""
    names = {x.precision for x in layers if x.precision} - set(FLOAT_PRECISIONS)
    return " or ".join(sorted(name.upper() for name in names))


def compiled_shares(report: Report) -> dict[str, float] | None:
    """Of each format that was planned or compiled. None if they are not known."""
    if report.engine is None or report.engine.shares is None:
        return None
    return dict.fromkeys(formats_of(report), 0.0) | report.engine.shares


def facts(report: Report) -> list[tuple[str, str]]:
    """Labelled lines. An empty label continues the line before."""
    rows = [("Model", report.model)]
    if report.stale:
        rows.append(("Stale", report.stale))
    if calibration := report.calibration:
        rows.append(("Scales", _scales(calibration)))
        if calibration.preprocessing:
            rows.append((calibration.preprocessed.title(), calibration.preprocessing))
        if calibration.recovery:
            rows.append(("Recovery", "; ".join(calibration.recovery)))
    rows += _layers(report)
    if report.fallback:
        rows.append(("Fallback", f"{report.fallback}, or TensorRT refuses it"))
    engine = report.engine
    rows += _shares(report) + _weights(report)
    if calibration or report.accuracy.sqnr_db is not None:
        rows += _accuracy(report.accuracy)
    rows += _interface(report.interface)
    rows += _profiles(report)
    if engine:
        rows.append(("Backend", _backend(engine)))
        if engine.cards:
            rows.append(("Runs on", engine.cards))
        rows += _speed(report, engine)
    if report.tuning:
        rows += tuning_facts(report.tuning)
    if calibration and calibration.cache_entry:
        rows.append(("Cache", _sized(calibration.cache_entry, calibration.cache_entry_bytes)))
    if report.output and report.output != (calibration and calibration.cache_entry):
        rows.append(("Output", _sized(report.output, report.output_bytes)))
    if report.triton_plan:
        rows.append(("Triton", report.triton_plan))
    return rows


def _sized(path: str, size: int | None) -> str:
    return path if size is None else f"{path} ({file_size(size)})"


def _interface(interface: Interface) -> list[tuple[str, str]]:
    rows = [("Raw input", f"{image.name}: {image}") for image in interface.raw_images]
    if names := interface.fp16:
        more = f" and {len(names) - 4} more" if len(names) > 4 else ""
        rows.append(("FP16 I/O", ", ".join(names[:4]) + more))
    return rows


def comparison_facts(comparison: Comparison) -> list[tuple[str, str]]:
    rows = [("Float", comparison.model), ("Compared", comparison.other)]
    if comparison.preprocessing:
        rows.append((comparison.preprocessed.title(), comparison.preprocessing))
    return rows + _accuracy(comparison.accuracy)


def _accuracy(accuracy: Accuracy) -> list[tuple[str, str]]:
    if accuracy.sqnr_db is None:
        rows = [("Accuracy", "not measured; that takes --calib with real samples, and no --fast")]
    else:
        text = f"{accuracy.sqnr_db:.1f} dB SQNR against the {accuracy.reference}"
        if len(judged := accuracy.readouts or accuracy.outputs) > 1:
            text += f", worst at {min(judged, key=lambda each: each.sqnr_db).name}"
        if accuracy.sqnr_low_db is None and accuracy.min_sqnr_db is not None:
            text += f" (floor {accuracy.min_sqnr_db:g} dB)"
        rows = [("Accuracy", text), ("", how_measured(accuracy))]
    if accuracy.sqnr_low_db is not None:
        rows.append(("", low_end(accuracy)))
    if accuracy.readout is not None:
        rows.append(("Judged", accuracy.readout))
    if accuracy.worst_sample_db is not None and accuracy.samples != 1:
        rows.append(("Worst", f"{accuracy.worst_sample_db:.1f} dB, on {accuracy.worst_sample}"))
    if accuracy.agreement is not None:
        rows.append(("Agreement", agreement(accuracy.agreement)))
    if accuracy.kl is not None:
        rows.append(("KL", f"{accuracy.kl:.2g} from the float model's classes"))
    if accuracy.task is not None:
        rows.append(("Task", task_score(accuracy.task)))
    shown = (
        accuracy.agreement and accuracy.agreement.value,
        accuracy.task and accuracy.task.quantized,
    )
    if accuracy.metric is not None and accuracy.metric not in shown:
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
    text = found.text or f"{found.value:.4f} by {found.kind}, over {counted(found.count, 'case')}"
    return f"{text}, which is too few to rely on" if found.count < _ENOUGH_CASES else text


def task_score(score: TaskScore) -> str:
    digits, noun = (2, "token") if score.name == "perplexity" else (3, "sample")
    change = round(score.quantized - score.float, digits) or 0.0
    return (
        f"{score.name} {score.quantized:.{digits}f} ± {score.standard_error:.{digits}f}, and in "
        f"float {score.float:.{digits}f}: a change of {change:+.{digits}f} ± "
        f"{score.error_of_change:.{digits}f}, over {counted(score.count, noun)}"
    )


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
    text += f", method {calibration.method}" if chosen else ""
    if calibration.converged_on is not None:
        text += f"; statistics from {calibration.converged_on}, and extremes from all"
    return text


def _names(names: Sequence[str]) -> str:
    widths = itertools.accumulate(len(name) + 2 for name in names[:_NAMES_SHOWN])
    count = max(1, sum(width <= _NAMES_WIDTH for width in widths))
    shown, more = plain(", ".join(names[:count])), len(names) - count
    return f"{shown} and {more} more (see --report)" if more > 0 else shown


def _layers(report: Report) -> list[tuple[str, str]]:
    if not report.layers:
        return []
    precisions = [layer.precision for layer in report.layers]
    formats = formats_of(report) or [max(sorted(set(precisions)), key=precisions.count)]
    lead, *others = formats
    text = f"{precisions.count(lead)} of {len(precisions)} in {lead.upper()}"
    for name in (*others, *sorted(set(precisions) - set(formats))):
        text += f", {precisions.count(name)} in {name.upper()}"
    quantized = (x for x in report.layers if x.precision not in FLOAT_PRECISIONS)
    if floated := [x for x in quantized if x.compiled in FLOAT_PRECISIONS]:
        names = format_names(floated)
        text += f" as planned; the compiler kept {len(floated)} of the {names} ones in float"
    rows = [("Layers", text)]
    if spared := [layer.name for layer in report.layers if layer.spared]:
        rows.append(("Spared", _names(spared)))
        rows.append(("", "kept in float for accuracy; --include NAME takes a layer back"))
    return rows


def _shares(report: Report) -> list[tuple[str, str]]:
    if report.engine and report.engine.precision not in FLOAT_PRECISIONS:
        shares, basis = compiled_shares(report), "by the compiler's layer list"
    elif report.planned_mac_share is not None:
        shares, basis = _planned_shares(report, report.planned_mac_share), "as planned"
    else:
        return []
    if shares is None:
        label = f"{formats_of(report)[0].upper()} share"
        return [(label, "unknown: the compiler's layer list could not be read")]
    return [
        (f"{name.upper()} share", f"{percent(share)} of multiply-accumulates, {basis}")
        for name, share in shares.items()
    ]


def _planned_shares(report: Report, of_all: float) -> dict[str, float]:
    formats = formats_of(report)
    if len(formats) == 1:
        return {formats[0]: of_all}
    work = {
        name: sum(x.macs or 0 for x in report.layers if x.precision == name) for name in formats
    }
    return {name: of_all * macs / (sum(work.values()) or 1) for name, macs in work.items()}


def weight_saving(report: Report) -> str | None:
    """For INT4, whose arithmetic stays float, so that size is all that it is known to gain."""
    before, after = report.model_weight_bytes, report.weight_bytes
    if "int4" not in formats_of(report) or not before or not after:
        return None
    if round(before / after, 1) <= 1:
        return file_size(after)
    return f"{file_size(after)}, from {file_size(before)}: {before / after:.1f}x smaller"


def _weights(report: Report) -> list[tuple[str, str]]:
    saving = weight_saving(report)
    return [("Weights", saving)] if saving else []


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
    name, sizes = engine.precision.upper(), _against_the_baselines_size(report)
    if gain > 1:
        return [*rows, ("Baseline", f"{name} is {gain:.2f}x as fast: {against}"), *sizes]
    rows += [("Baseline", f"{name} is not faster ({gain:.2f}x): {against}"), *sizes]
    if engine.precision == "int4":
        return [*rows, ("", "INT4 is for size: its arithmetic stays float")]
    costly = sorted(report.layers, key=lambda layer: -(layer.macs or 0))
    if floats := [x.name for x in costly if (x.compiled or x.precision) in FLOAT_PRECISIONS]:
        rows.append(("", f"stayed float: {_names(floats)}"))
    if engine.reformatted:
        rows.append(("", f"reformatted: {_names(engine.reformatted)}"))
    if not floats and not engine.reformatted:
        rows.append(("", "no layer stayed float or was reformatted; try a larger batch"))
    return rows


def _against_the_baselines_size(report: Report) -> list[tuple[str, str]]:
    ours, theirs = report.output_bytes, report.baseline_bytes
    if not ours or not theirs:
        return []
    ratio = round(theirs / ours, 2)
    verdict = f"{ratio:.2f}x smaller" if ratio > 1 else "no smaller"
    return [("", f"the engine is {verdict}: {file_size(ours)}, and FP16 {file_size(theirs)}")]
