"""A report as one HTML page that loads nothing and runs no script. All text is escaped."""

from __future__ import annotations

import math
from collections.abc import Sequence
from importlib import resources
from pathlib import PurePath

from trtq.options import DEFAULT_MIN_SQNR_DB
from trtq.report import wording
from trtq.report.charts import escape, histogram, layer_time_chart, sensitivity_chart
from trtq.report.layer_times import TIME_COLUMNS, layer_notes, slowest_first, time_cells
from trtq.report.tables import output_rows, timing_rows, timing_title
from trtq.report.tuning import tuning_rows
from trtq.results import (
    FLOAT_PRECISIONS,
    Comparison,
    Layer,
    LayerTime,
    Range,
    Report,
    Timing,
    Tuning,
)
from trtq.version import __version__

_WORST_SHOWN = 10
_RANGES_SHOWN = 12
_TIMES_SHOWN = 20


def render_page(result: Report | Comparison) -> str:
    timings = (result.timing, result.baseline) if isinstance(result, Report) else ()
    sections = (
        _verdict(result),
        _facts(result),
        _tuning(result.tuning if isinstance(result, Report) else None),
        _outputs(result),
        *(_layer_times(timing, timing.engine) for timing in timings if timing),
        _sensitivity(result),
        _ranges(result.ranges if isinstance(result, Report) else ()),
        _layers(result.layers),
    )
    return _page(PurePath(result.model).name, sections)


def render_timings(timings: Sequence[Timing]) -> str:
    (header, *rows), notes = timing_rows(timings)
    table = _table(header, ["", *["number"] * (len(header) - 1)], [("", row) for row in rows])
    sections = [_section("Latency", "<br>".join(map(escape, notes)), table)]
    sections += [_layer_times(timing, timing_title(timing, timings)) for timing in timings]
    names = dict.fromkeys(PurePath(timing.engine).name for timing in timings)
    return _page(", ".join(names), sections)


def _page(subject: str, sections: Sequence[str]) -> str:
    title = escape(f"{subject}: trtq report")
    style = resources.files("trtq.report").joinpath("page.css").read_text("utf-8")
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; '
        "style-src 'unsafe-inline'\">\n"
        f"<title>{title}</title>\n<style>\n{style}</style>\n</head>\n<body>\n<h1>{title}</h1>\n"
        + "\n".join(filter(None, sections))
        + f"\n<footer>Written by trtq {__version__}.</footer>\n</body>\n</html>\n"
    )


def _judge(result: Report | Comparison) -> tuple[str, str]:
    """The verdict's style and its sentence."""
    accuracy = result.accuracy
    if isinstance(result, Report) and wording.is_uncalibrated(result):
        return "bad", "Uncalibrated: good for timing only. Do not deploy it."
    if accuracy.sqnr_db is None:
        if isinstance(result, Report) and result.calibration is None:
            return "", "A float engine: nothing was quantized."
        return "", "Accuracy was not measured."
    figure = f"{accuracy.sqnr_db:.1f} dB SQNR against the {accuracy.reference}"
    if accuracy.min_sqnr_db is None and accuracy.metric is not None:
        return "good", f"Your metric is {accuracy.metric:.6g}, at {figure}."
    floor = DEFAULT_MIN_SQNR_DB if accuracy.min_sqnr_db is None else accuracy.min_sqnr_db
    low = accuracy.sqnr_db
    if accuracy.sqnr_low_db is not None:
        low = accuracy.sqnr_low_db
        figure += f", and {low:.1f} dB at the low end"
    if low >= floor:
        return "good", f"{figure}: above the floor of {floor:g} dB."
    return "bad", f"{figure}: below the floor of {floor:g} dB."


def _verdict(result: Report | Comparison) -> str:
    style, sentence = _judge(result)
    details = []
    if result.accuracy.sqnr_db is not None:
        how = wording.how_measured(result.accuracy)
        details.append(f"{how[0].upper()}{how[1:]}.")
    if result.accuracy.agreement is not None:
        details.append(f"Agreement: {wording.agreement(result.accuracy.agreement)}.")
    if isinstance(result, Report) and result.calibration:
        precisions = [layer.precision for layer in result.layers]
        layers = wording.counted(len(precisions), "layer")
        for name in wording.formats_of(result):
            details.append(f"{precisions.count(name):,} of {layers} in {name.upper()}.")
        for name, share in (wording.compiled_shares(result) or {}).items():
            details.append(
                f"{wording.percent(share)} of the multiply-accumulates compiled to {name.upper()}."
            )
        if saving := wording.weight_saving(result):
            details.append(f"The weights take {saving}.")
    warnings = "".join(f"<li>Warning: {escape(text)}</li>" for text in result.warnings)
    return (
        f'<section class="verdict {style}"><strong>{escape(sentence)}</strong>'
        f"{escape(' '.join(details))}{f'<ul>{warnings}</ul>' if warnings else ''}</section>"
    )


def _facts(result: Report | Comparison) -> str:
    rows = wording.facts(result) if isinstance(result, Report) else wording.comparison_facts(result)
    items = []
    for label, text in rows:
        if label:
            items.append(f"<dt>{escape(label)}</dt>")
        items.append(f"<dd>{escape(text)}</dd>")
    return f"<dl>{''.join(items)}</dl>"


def _section(heading: str, note: str, body: str) -> str:
    return f'<h2>{heading}</h2>\n<p class="note">{note}</p>\n{body}'


def _table(
    header: Sequence[str], styles: Sequence[str], rows: Sequence[tuple[str, Sequence[str]]]
) -> str:
    """`styles` are the columns' classes; each row comes with its own."""

    def line(tag: str, row_style: str, cells: Sequence[str]) -> str:
        inner = "".join(
            f"<{tag}{_class(style)}>{escape(cell)}</{tag}>"
            for style, cell in zip(styles, cells, strict=True)
        )
        return f"<tr{_class(row_style)}>{inner}</tr>\n"

    body = "".join(line("td", *row) for row in rows)
    head = line("th", "", header)
    return f'<div class="wide"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>'


def _class(name: str) -> str:
    return f' class="{name}"' if name else ""


def _tuning(tuning: Tuning | None) -> str:
    if tuning is None:
        return ""
    header, *rows = tuning_rows(tuning)
    styles = ["short", *["number"] * (len(header) - 2), ""]
    marked = [("kept" if row[0] == tuning.kept else "", row) for row in rows]
    when = "by an earlier build " if tuning.reused else ""
    return _section(
        "Tuning",
        f"The candidates were timed side by side {when}on this GPU, without transfers. A speed-up "
        "is against the default plan.",
        _table(header, styles, marked),
    )


def _outputs(result: Report | Comparison) -> str:
    header, *rows = output_rows(result.accuracy)
    if not rows:
        return ""
    return _section(
        "Outputs",
        "SQNR is the signal's power over the error's: at 20 dB the error is a tenth of the signal, "
        "at 40 dB a hundredth.",
        _table(header, ["", *["number"] * (len(header) - 1)], [("", row) for row in rows]),
    )


def _layer_times(timing: Timing, title: str) -> str:
    if not timing.layers:
        return ""
    rows = [
        (
            "float" if layer.precision in FLOAT_PRECISIONS else "",
            (", ".join(layer.nodes) or "-", layer.name, *time_cells(layer)),
        )
        for layer in slowest_first(timing)
    ]
    header = ("ONNX nodes", "TensorRT's layer", *TIME_COLUMNS)
    styles = ("", "", "number", "number", "short")
    body = layer_time_chart(timing.layers) + _table(header, styles, rows[:_TIMES_SHOWN])
    if rest := rows[_TIMES_SHOWN:]:
        body += (
            f"<details><summary>{wording.counted(len(rest), 'more layer')}</summary>"
            f"{_table(header, styles, rest)}</details>"
        )
    legend = f"Convolutions and matrix products are {_legend(timing.layers)}; the rest is grey."
    note = f"{escape(' '.join(layer_notes(timing)))} {legend}"
    return _section(escape(f"Time by layer: {title}"), note, body)


def _legend(layers: Sequence[Layer | LayerTime]) -> str:
    names, floats = escape(wording.format_names(layers)), '<b class="float">in float</b>'
    return f'<b class="int8">in {names}</b> or {floats}' if names else floats


def _row_style(layer: Layer) -> str:
    return "float" if {layer.precision, layer.compiled} & set(FLOAT_PRECISIONS) else ""


def _sensitivity(result: Report | Comparison) -> str:
    layers = [x for x in result.layers if x.sqnr_db is not None and math.isfinite(x.sqnr_db)]
    if not layers:
        return ""
    order = "in the model's order" if isinstance(result, Report) else "most harmful first"
    worst = sorted(layers, key=lambda layer: layer.sqnr_db or 0.0)[:_WORST_SHOWN]
    rows = [(_row_style(x), (x.name, x.op, x.precision.upper(), f"{x.sqnr_db:.1f}")) for x in worst]
    return _section(
        "Sensitivity by layer",
        "The outputs' SQNR if that layer alone were quantized. Taller bars do more harm. Layers "
        f"are {_legend(layers)}.",
        sensitivity_chart(layers, f"{wording.counted(len(layers), 'layer')}, {order}")
        + _table(
            ("Most sensitive", "Operator", "Precision", "SQNR dB"),
            ("", "short", "short", "number"),
            rows,
        ),
    )


def _ranges(ranges: Sequence[Range]) -> str:
    if not ranges:
        return ""
    ordered = sorted(ranges, key=lambda entry: entry.clip / entry.largest if entry.largest else 1)
    figures = [
        f"<figure>{histogram(entry) if entry.counts else ''}<figcaption>{escape(entry.tensor)}"
        f"<small>clipped at {entry.clip:.4g}; largest {entry.largest:.4g}</small></figcaption>"
        "</figure>\n"
        for entry in ordered
    ]
    body = f'<div class="ranges">{"".join(figures[:_RANGES_SHOWN])}</div>'
    if rest := figures[_RANGES_SHOWN:]:
        body += (
            f"<details><summary>{wording.counted(len(rest), 'more tensor')}</summary>"
            f'<div class="ranges">{"".join(rest)}</div></details>'
        )
    return _section(
        "Activations and their clipping points",
        "Magnitudes from 0 upwards, with counts on a log scale. Values to the right of the red "
        "line are clipped. The tensors clipped hardest come first.",
        body,
    )


def _layers(layers: Sequence[Layer]) -> str:
    if not layers:
        return ""
    total = sum(layer.macs or 0 for layer in layers)

    def table(chosen: Sequence[Layer]) -> str:
        rows = [
            (
                _row_style(layer),
                (
                    f"{layer.name} ({layer.module})" if layer.module else layer.name,
                    layer.op,
                    layer.precision.upper(),
                    (layer.compiled or "-").upper(),
                    wording.percent(layer.macs / total) if layer.macs else "-",
                    "-" if layer.sqnr_db is None else f"{layer.sqnr_db:.1f}",
                    layer.reason,
                ),
            )
            for layer in chosen
        ]
        return _table(
            ("Layer", "Operator", "Planned", "Compiled", "Work", "SQNR dB", "Reason"),
            ("", "short", "short", "short", "number", "number", ""),
            rows,
        )

    note = "Work is the layer's share of the multiply-accumulates."
    floats = list(filter(_row_style, layers))
    few = 0 < len(floats) < len(layers) / 2 and len(layers) > 30
    heading = escape(f"Layers not in {wording.format_names(layers)}")
    exceptions = _section(heading, note, table(floats)) if few else ""
    return exceptions + _section("All layers", note, table(layers))
