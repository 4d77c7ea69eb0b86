"""A report as one HTML page that loads nothing and runs no script. All text is escaped."""

from __future__ import annotations

import base64
import functools
import math
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple, TypeAlias

import jinja2

from trtq.options import DEFAULT_MIN_SQNR_DB
from trtq.report import charts, wording
from trtq.report.layer_times import TIME_COLUMNS, layer_notes, slowest_first, time_cells
from trtq.report.tables import output_rows, timing_rows, timing_title
from trtq.report.trade_off import Point, trade_off
from trtq.report.tuning import tuning_rows
from trtq.results import FLOAT_PRECISIONS, Change, Comparison, Layer, Report, Timing
from trtq.version import __version__

Rows: TypeAlias = list[tuple[str, Sequence[str]]]  # each with its style
_WORST_SHOWN = 10
_MANY_LAYERS = 30


class Verdict(NamedTuple):
    style: str
    headline: str
    details: list[str]


def render_page(result: Report | Comparison) -> str:
    floats = list(filter(_row_style, result.layers))
    are_few = len(result.layers) > max(2 * len(floats), _MANY_LAYERS)
    values: dict[str, Any] = {
        "result": result,
        "verdict": _verdict(result),
        "ranked": [x for x in result.layers if x.sqnr_db is not None and math.isfinite(x.sqnr_db)],
        "few_floats": floats if are_few else [],
    }
    if isinstance(result, Comparison):
        values |= {"facts": wording.comparison_facts(result), "order": "most harmful first"}
        return _render(PurePath(result.model).name, **values)
    kept = result.tuning.kept if result.tuning else None
    tuning = tuning_rows(result.tuning) if result.tuning else []
    return _render(
        PurePath(result.model).name,
        facts=wording.facts(result),
        order="in the model's order",
        points=trade_off(result),
        tuning=[("kept" if row[0] == kept else "", row) for row in tuning],
        timings=[(each.engine, each) for each in (result.timing, result.baseline) if each],
        ranges=sorted(result.ranges, key=lambda x: x.clip / x.largest if x.largest else 1),
        **values,
    )


def render_timings(timings: Sequence[Timing]) -> str:
    rows, notes = timing_rows(timings)
    names = dict.fromkeys(PurePath(timing.engine).name for timing in timings)
    titled = [(timing_title(timing, timings), timing) for timing in timings]
    return _render(", ".join(names), latency=rows, latency_notes=notes, timings=titled)


def _render(subject: str, **values: Any) -> str:
    time_columns = ("ONNX nodes", "TensorRT's layer", *TIME_COLUMNS)
    page = _template().render(
        subject=subject, version=__version__, time_columns=time_columns, **values
    )
    return page.lstrip()


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trtq.report", "."),
        autoescape=True,
        trim_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: value if hasattr(value, "__html__") else wording.plain(value),
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    functions = [
        *(charts.histogram, charts.layer_time_chart, charts.sensitivity_chart),
        *(charts.trade_off_chart, wording.counted, wording.format_names, layer_notes, output_rows),
        *(_unstyled, _time_rows, _layer_rows, _most_sensitive, _change_rows, _point_rows),
    ]
    environment.globals.update({each.__name__.lstrip("_"): each for each in functions})
    return environment.get_template("page.html")


def _verdict(result: Report | Comparison) -> Verdict:
    """It leads with the figure that is nearest to the task."""
    accuracy, (style, sentence) = result.accuracy, _against_the_floor(result)
    sentences = [sentence]
    if accuracy.sqnr_db is not None:
        sentences.append(wording.how_measured(accuracy))
    if accuracy.agreement is not None:
        sentences.insert(
            0 if style == "good" else 1, f"agreement: {wording.agreement(accuracy.agreement)}"
        )
    if accuracy.task is not None:
        sentences.insert(0 if style == "good" else 1, f"task: {wording.task_score(accuracy.task)}")
    if isinstance(result, Report) and result.calibration:
        precisions = [layer.precision for layer in result.layers]
        layers = wording.counted(len(precisions), "layer")
        for name in wording.formats_of(result):
            sentences.append(f"{precisions.count(name):,} of {layers} in {name.upper()}")
        for name, share in (wording.compiled_shares(result) or {}).items():
            sentences.append(
                f"{wording.percent(share)} of the multiply-accumulates compiled to {name.upper()}"
            )
        if saving := wording.weight_saving(result):
            sentences.append(f"the weights take {saving}")
    headline, *details = (f"{text[0].upper()}{text[1:]}." for text in sentences)
    return Verdict(style, headline, details)


def _against_the_floor(result: Report | Comparison) -> tuple[str, str]:
    """A style and a sentence."""
    accuracy = result.accuracy
    if isinstance(result, Report) and wording.is_uncalibrated(result):
        return "bad", "Uncalibrated: good for timing only. Do not deploy it"
    if isinstance(result, Comparison) and result.missed:
        return "bad", f"It fails: {result.missed}"
    if accuracy.sqnr_db is None or accuracy.low_db is None:
        if isinstance(result, Report) and result.calibration is None:
            return "", "A float engine: nothing was quantized"
        return "", "Accuracy was not measured"
    figure = f"{accuracy.sqnr_db:.1f} dB SQNR against the {accuracy.reference}"
    if accuracy.min_sqnr_db is None and accuracy.metric is not None:
        return "good", f"Your metric is {accuracy.metric:.6g}, at {figure}"
    floor = DEFAULT_MIN_SQNR_DB if accuracy.min_sqnr_db is None else accuracy.min_sqnr_db
    if accuracy.sqnr_low_db is not None:
        figure += f", and {accuracy.sqnr_low_db:.1f} dB at the low end"
    if accuracy.low_db >= floor:
        return "good", f"{figure}: above the floor of {floor:g} dB"
    return "bad", f"{figure}: below the floor of {floor:g} dB"


def _unstyled(rows: Iterable[Sequence[str]]) -> Rows:
    return [("", row) for row in rows]


def _change_rows(changes: Iterable[Change]) -> Rows:
    return [("float" if x.before != x.after else "", (x.place, x.before, x.after)) for x in changes]


def _point_rows(points: Iterable[Point]) -> Rows:
    return [
        (
            "" if x.flags else "kept",
            (x.flags or "this result", wording.percent(x.share), f"{x.sqnr_db:.1f}"),
        )
        for x in points
    ]


def _time_rows(timing: Timing) -> Rows:
    return [
        (
            "float" if layer.precision in FLOAT_PRECISIONS else "",
            (", ".join(layer.nodes) or "-", layer.name, *time_cells(layer)),
        )
        for layer in slowest_first(timing)
    ]


def _row_style(layer: Layer) -> str:
    return "float" if {layer.precision, layer.compiled} & set(FLOAT_PRECISIONS) else ""


def _most_sensitive(layers: Iterable[Layer]) -> Rows:
    worst = sorted(layers, key=lambda layer: layer.sqnr_db or 0.0)[:_WORST_SHOWN]
    return [(_row_style(x), (x.name, x.op, x.precision.upper(), f"{x.sqnr_db:.1f}")) for x in worst]


def _planned(layer: Layer) -> str:
    per_token = " per token" if layer.activation_scale == "per_token" else ""
    return f"{layer.precision.upper()}{per_token}{', rotated' if layer.rotated else ''}"


def _layer_rows(chosen: Iterable[Layer], layers: Iterable[Layer]) -> Rows:
    total = sum(layer.macs or 0 for layer in layers)
    return [
        (
            _row_style(layer),
            (
                f"{layer.name} ({layer.module})" if layer.module else layer.name,
                layer.op,
                _planned(layer),
                (layer.compiled or "-").upper(),
                wording.percent(layer.macs / total) if layer.macs else "-",
                "-" if layer.sqnr_db is None else f"{layer.sqnr_db:.1f}",
                layer.reason,
            ),
        )
        for layer in chosen
    ]
