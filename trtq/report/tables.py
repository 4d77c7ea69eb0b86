"""What `bench`, `compare`, `check` and `doctor` print."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from trtq.options.shape_lines import describe_shapes
from trtq.report.layer_times import TIME_COLUMNS, layer_notes, slowest_first, time_cells
from trtq.report.terminal import format_facts
from trtq.report.wording import comparison_facts, counted, format_names, percent, plain
from trtq.results import Accuracy, CacheEntry, Comparison, Finding, LayerTime, Timing

_OUTPUT_COLUMNS = ("Output", "SQNR dB", "Cosine", "Largest error", "Top-1 agreement")
_LAYERS_SHOWN = 10
_TIMES_SHOWN = 20
_NAME_WIDTH = 68  # with the figures, a line of 100 characters


class DiagnosisLike(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def ok(self) -> bool: ...
    @property
    def detail(self) -> str: ...
    @property
    def remedy(self) -> str | None: ...


def output_rows(accuracy: Accuracy) -> list[tuple[str, ...]]:
    """A header, and a row for each output. Top-1 has a column only where an output has one."""
    rows = [
        (
            output.name,
            f"{output.sqnr_db:.1f}",
            f"{output.cosine:.5f}",
            f"{output.max_error:.3g}",
            "-" if output.top1_agreement is None else percent(output.top1_agreement),
        )
        for output in accuracy.outputs
    ]
    has_top1 = any(output.top1_agreement is not None for output in accuracy.outputs)
    return [row if has_top1 else row[:-1] for row in (_OUTPUT_COLUMNS, *rows)]


def format_entries(entries: Sequence[CacheEntry]) -> str:
    rows = [("Id", "Model", "Data", "Samples", "Formats", "SQNR dB", "State")]
    for entry in entries:
        samples = "-" if entry.samples is None else str(entry.samples)
        sqnr = "-" if entry.sqnr_db is None else f"{entry.sqnr_db:.1f}"
        state = entry.problem or ("current" if entry.current else "kept")
        formats = ", ".join(entry.formats) or "-"
        rows.append((entry.id, entry.model, entry.data, samples, formats, sqnr, state))
    return _table(rows) if entries else "No entries."


def format_comparison(comparison: Comparison) -> str:
    parts = [format_facts(comparison_facts(comparison))]
    if comparison.accuracy.outputs:
        parts.append(_table(output_rows(comparison.accuracy)))
    ranked = [
        (
            f"{layer.name} ({layer.module})" if layer.module else layer.name,
            layer.op,
            f"{layer.sqnr_db:.1f}",
        )
        for layer in comparison.layers
        if layer.sqnr_db is not None
    ]
    if ranked:
        header = (
            "Most sensitive layers",
            "Operator",
            f"SQNR dB, alone in {format_names(comparison.layers)}",
        )
        more = len(ranked) - _LAYERS_SHOWN
        parts.append(_table([header, *ranked[:_LAYERS_SHOWN]]))
        if more > 0:
            parts[-1] += f"\nand {more} more; --report FILE.html or --json lists them all"
    return "\n\n".join(parts)


def format_timings(timings: Sequence[Timing]) -> str:
    rows, notes = timing_rows(timings)
    parts = [_table(rows), "\n".join(map(plain, notes))]
    for timing in timings:
        if timing.layers:
            parts.append(format_layer_times(timing, timing_title(timing, timings)))
    return "\n\n".join(parts)


def format_layer_times(timing: Timing, title: str) -> str:
    """Names come last, since they can be of any length."""
    layers = slowest_first(timing)
    shown, rest = layers[:_TIMES_SHOWN], layers[_TIMES_SHOWN:]
    figures = _table([("", *TIME_COLUMNS), *(("", *time_cells(layer)) for layer in shown)])
    names = ["ONNX nodes, or (TensorRT's layer)", *map(_short_name, shown)]
    lines = [f"Time by layer: {title}"]
    lines += [f"{row}  {name}" for row, name in zip(figures.split("\n"), names, strict=True)]
    if rest:
        lines.append(
            f"and {len(rest):,} more, with {percent(sum(layer.share for layer in rest))} of the "
            "time; --report FILE.html or --json lists them all"
        )
    return "\n".join(map(plain, [*lines, *layer_notes(timing)]))


def _short_name(layer: LayerTime) -> str:
    if not layer.nodes:
        cut = "..." if len(layer.name) > _NAME_WIDTH else ""
        return f"({layer.name[:_NAME_WIDTH]}{cut})"
    count = 1
    while count < len(layer.nodes) and len(", ".join(layer.nodes[: count + 1])) <= _NAME_WIDTH:
        count += 1
    more = f" and {len(layer.nodes) - count} more" if count < len(layer.nodes) else ""
    return ", ".join(layer.nodes[:count]) + more


def timing_title(timing: Timing, timings: Sequence[Timing]) -> str:
    """Tells it from the others, which may be of the same engine."""
    shapes = describe_shapes(timing.shapes, {})
    return ", ".join(filter(None, [_engine_name(timing, timings), shapes]))


def _engine_name(timing: Timing, timings: Sequence[Timing]) -> str:
    has_profiles = any(each.profile for each in timings)
    return f"{timing.engine}, profile {timing.profile}" if has_profiles else timing.engine


def timing_rows(timings: Sequence[Timing]) -> tuple[list[tuple[str, ...]], list[str]]:
    """A header and a row for each timing, and the notes that go below them."""
    header = ("Engine", "Median ms", "p90", "p95", "p99", "Runs/s")
    rows: list[tuple[str, ...]] = [(*header, "With transfers: ms", "Runs/s", "Speed-up")]
    notes, first = [f"On {timings[0].gpu}"], timings[0]
    for timing in timings:
        if timing.engine == first.engine and timing.shapes != first.shapes:
            first = timing  # a speed-up is against the first engine at the same shapes
        name = _engine_name(timing, timings)
        latencies = (timing.median_ms, timing.p90_ms, timing.p95_ms, timing.p99_ms)
        rows.append(
            (
                name,
                *(f"{value:.3f}" for value in latencies),
                f"{timing.throughput_qps:,.1f}",
                f"{timing.median_with_transfers_ms:.3f}",
                f"{timing.throughput_with_transfers_qps:,.1f}",
                f"{first.median_ms / timing.median_ms:.2f}x" if timing.median_ms else "-",
            )
        )
        graph = "a CUDA graph" if timing.cuda_graph else "no CUDA graph"
        details = [describe_shapes(timing.shapes, {}), counted(timing.iterations, "run"), graph]
        notes.append(f"{name}: {', '.join(filter(None, details))}")
        if not timing.stable:
            notes[-1] += (
                f"; unstable (varies by {timing.variation:.1%}): lock the GPU's clocks, or raise "
                "--duration"
            )
    return (rows if len(timings) > 1 else [row[:-1] for row in rows]), notes


def format_findings(model: str, findings: Sequence[Finding]) -> str:
    lines = []
    for finding in findings:
        place = f"{finding.node}: " if finding.node else ""
        lines.append(f"{finding.severity}: {place}{finding.problem} [{finding.rule}]")
        lines.append(f"    {finding.remedy}")
    errors = sum(finding.severity == "error" for finding in findings)
    tally = f"{counted(errors, 'error')}, {counted(len(findings) - errors, 'warning')}"
    lines.append(f"{model}: {tally if findings else 'no problems found'}")
    return "\n".join(map(plain, lines))


def format_diagnoses(diagnoses: Sequence[DiagnosisLike]) -> str:
    lines = []
    for item in diagnoses:
        lines.append(f"{'ok' if item.ok else 'no':<4}{item.name}: {item.detail}")
        if item.remedy:
            lines.append(f"      -> {item.remedy}")
    return "\n".join(map(plain, lines))


def _table(rows: Sequence[Sequence[str]]) -> str:
    """The first column to the left, the others to the right."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells
    )
