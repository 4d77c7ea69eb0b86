"""The report page's drawings, as inline SVG. Colours come from the page's style sheet."""

from __future__ import annotations

import html
import math
from collections.abc import Sequence

from trtq.report.trade_off import Point
from trtq.report.wording import plain
from trtq.results import FLOAT_PRECISIONS, Layer, LayerTime, Range

_BINS = 64


def escape(text: object) -> str:
    return html.escape(plain(text))


def _style(precision: str | None) -> str:
    """Every quantized format has the colour of the class `int8`."""
    if precision is None:
        return "other"
    return "float" if precision in FLOAT_PRECISIONS else "int8"


def sensitivity_chart(layers: Sequence[Layer], title: str) -> str:
    """A bar for each layer, taller the more error it causes. Each has a finite `sqnr_db`."""
    values = [layer.sqnr_db or 0.0 for layer in layers]
    worst = 10 * math.floor(min(values) / 10)
    best = min(10 * math.floor(max(values) / 10) + 10, worst + 70)
    left, top, width, height = 52, 10, 900, 180

    def level(decibels: float) -> float:
        return top + height * min((decibels - worst) / (best - worst), 1)

    parts = [f'<svg viewBox="0 0 960 220" role="img" aria-label="{escape(title)}">']
    for tick in range(worst, best + 1, 10):
        parts.append(
            f'<path class="grid" d="M{left} {level(tick):.1f}h{width}"/>'
            f'<text x="{left - 6}" y="{level(tick) + 4:.1f}" text-anchor="end">{tick} dB</text>'
        )
    step = width / len(layers)
    bar = min(step * 0.8, 40) if step > 3 else step
    for index, (layer, value) in enumerate(zip(layers, values, strict=True)):
        y = min(level(value), top + height - 1)
        parts.append(
            f'<rect class="{_style(layer.precision)}" '
            f'x="{left + step * (index + 0.5) - bar / 2:.2f}" y="{y:.1f}" width="{bar:.2f}" '
            f'height="{top + height - y:.1f}"><title>{escape(layer.name)}: {value:.1f} dB</title>'
            "</rect>"
        )
    parts.append(
        f'<text x="{left + width / 2}" y="210" text-anchor="middle">{escape(title)}</text>'
    )
    return "".join(parts) + "</svg>"


def trade_off_chart(points: Sequence[Point]) -> str:
    """The result itself is the large dot."""
    figures = [point.sqnr_db for point in points]
    low, high = 5 * math.floor(min(figures) / 5), 5 * math.floor(max(figures) / 5) + 5
    least = math.floor(min(point.share for point in points) * 10 - 1e-9) / 10
    left, top, width, height = 52, 10, 880, 160

    def place(share: float, decibels: float) -> tuple[float, float]:
        x = left + width * (share - least) / (1 - least)
        return round(x, 1), round(top + height * (high - decibels) / (high - low), 1)

    parts = ['<svg viewBox="0 0 960 200" role="img" aria-label="Accuracy against the share">']
    for tick in range(low, high + 1, 5):
        y = place(least, tick)[1]
        parts.append(
            f'<path class="grid" d="M{left} {y}h{width}"/>'
            f'<text x="{left - 6}" y="{y + 4}" text-anchor="end">{tick} dB</text>'
        )
    for tenths in range(max(round(least * 10), 0), 11):
        x = place(tenths / 10, low)[0]
        parts.append(f'<text x="{x}" y="190" text-anchor="middle">{tenths * 10}%</text>')
    places = [place(point.share, point.sqnr_db) for point in points]
    parts.append(f'<polyline points="{" ".join(f"{x},{y}" for x, y in places)}"/>')
    for (x, y), point in zip(places, points, strict=True):
        parts.append(
            f'<circle class="int8" cx="{x}" cy="{y}" r="{3 if point.flags else 7}">'
            f"<title>{escape(point.flags or 'this result')}</title></circle>"
        )
    return "".join(parts) + "</svg>"


def layer_time_chart(layers: Sequence[LayerTime]) -> str:
    """A bar for each layer, in the order that they ran, as tall as its time."""
    longest = max(layer.median_ms for layer in layers)
    left, top, width, height = 72, 10, 880, 140
    title = "Layers in the order that they ran"
    parts = [f'<svg viewBox="0 0 960 180" role="img" aria-label="{title}">']
    for y, milliseconds in ((top, longest), (top + height, 0)):
        parts.append(
            f'<path class="grid" d="M{left} {y}h{width}"/>'
            f'<text x="{left - 6}" y="{y + 4}" text-anchor="end">{milliseconds:.3g} ms</text>'
        )
    step = width / len(layers)
    bar = min(step * 0.8, 40) if step > 3 else step
    for index, layer in enumerate(layers):
        tall = max(height * layer.median_ms / (longest or 1), 1)
        style = _style(layer.precision)
        name = escape(", ".join(layer.nodes) or layer.name)
        parts.append(
            f'<rect class="{style}" x="{left + step * (index + 0.5) - bar / 2:.2f}" '
            f'y="{top + height - tall:.1f}" width="{bar:.2f}" height="{tall:.1f}">'
            f"<title>{name}: {layer.median_ms:.4f} ms</title></rect>"
        )
    parts.append(f'<text x="{left + width / 2}" y="170" text-anchor="middle">{title}</text>')
    return "".join(parts) + "</svg>"


def histogram(entry: Range) -> str:
    """Counts on a log scale, with a line at the clipping point."""
    width, height = 200, 56
    span = max((v for v in (entry.largest, entry.clip) if math.isfinite(v)), default=0.0) or 1.0
    merge = max(1, math.ceil(len(entry.counts) / _BINS))
    counts = [sum(entry.counts[i : i + merge]) for i in range(0, len(entry.counts), merge)]
    tallest = math.log1p(max(counts, default=0)) or 1.0
    extent = width * min(1.0, entry.largest / span)
    outline = "".join(
        f"V{height - round((height - 2) * math.log1p(count) / tallest)}"
        f"H{extent * min(1.0, (index + 1) * merge / len(entry.counts)):.0f}"
        for index, count in enumerate(counts)
    )
    clip = (width - 1) * min(1.0, entry.clip / span)
    return (
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="histogram">'
        f'<path class="int8" d="M0 {height}{outline}V{height}z"/>'
        f'<path class="cut" d="M{clip:.1f} 0H{width}V{height}H{clip:.1f}z"/>'
        f'<path class="clip" d="M{clip:.1f} 0V{height}"/></svg>'
    )
