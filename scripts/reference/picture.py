"""Accuracy against time, with a panel for each model."""

from __future__ import annotations

import io
import re
from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

COLUMNS = 4
STYLES = {
    "ONNX Runtime": ("#7f7f7f", "s"),
    "ModelOpt": ("#d55e00", "^"),
    "NNCF": ("#009e73", "D"),
    "trtq --fast": ("#56b4e9", "o"),
    "trtq": ("#0050a0", "*"),
}


def draw(points: Mapping[str, Mapping[str, tuple[float, float]]], path: Path) -> None:
    """`points` has the seconds and the decibels of each tool, by model."""
    rows = len(points) // COLUMNS + 1
    figure = Figure((9, 2.1 * rows), layout="constrained")
    panels = figure.subplots(rows, COLUMNS, squeeze=False).ravel()
    handles = {}
    for panel, (model, tools) in zip(panels, points.items(), strict=False):
        for tool, (seconds, decibels) in tools.items():
            colour, marker = STYLES[tool]
            size = 160 if tool == "trtq" else 40
            handles[tool] = panel.scatter(seconds, decibels, size, colour, marker=marker)
        panel.set_title(model, fontsize=10)
        panel.margins(0.15)
        panel.set_xlim(left=0)
        panel.spines[["top", "right"]].set_visible(False)
    for panel in panels[len(points) :]:
        panel.axis("off")
    panels[-1].legend(handles.values(), handles, loc="center", frameon=False)
    figure.supxlabel("Seconds to quantize, on two CPU cores", fontsize=10)
    figure.supylabel("SQNR of what the task reads, in dB", fontsize=10)
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "trtq"}):
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    path.write_text(re.sub(r"\s*\n\s*", " ", text.getvalue()).strip() + "\n")
