#!/usr/bin/env python3
"""Build models at several precisions and batch sizes, into a CSV table and a plot.

    python scripts/sweep.py examples/unet.onnx --calib examples/images --batches 1 4

With no GPU, size, quantized share and accuracy are filled in and latency is left empty. A build
that fails is a row with its error, and the exit code is 1. The plot needs matplotlib.
"""

from __future__ import annotations

import argparse
import csv
import importlib.util
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

import trtq
from trtq.system.files import check_outputs, temporary_folder, write_whole

USUAL = ("fp32", "fp16", "int8")
FORMATS = ("int8", "fp8", "int4")
PRECISIONS = ("fp32", "fp16", *FORMATS)
COLUMNS = (
    *("model", "precision", "batch", "engine_bytes", "int8_mac_share", "sqnr_db", "measured_with"),
    *("median_ms", "p99_ms", "throughput_qps", "gpu", "backend", "error"),
    *("fp8_mac_share", "int4_mac_share", "quantized_mac_share", "weight_bytes"),
)
PANELS = {
    "median_ms": "Median latency (ms)",
    "engine_bytes": "Engine size (bytes)",
    "quantized_mac_share": "Share of MACs quantized",
    "sqnr_db": "SQNR (dB)",
}
Row = dict[str, Any]


def leading_sizes(model: str) -> dict[str, int]:
    """Each input's first dimension, or 0 where it is dynamic."""
    graph = onnx.load(model, load_external_data=False).graph
    weights = {tensor.name for tensor in graph.initializer}
    shapes = {v.name: v.type.tensor_type.shape.dim for v in graph.input if v.name not in weights}
    return {name: max(dims[0].dim_value, 0) for name, dims in shapes.items() if dims}


def sweep(model: str, data: str | None, args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    cache = {"cache_dir": scratch / "cache"} if data else {}
    formats = [name for name in FORMATS if name in args.precisions]
    calibrated = next(iter(formats), "int8" if data else None)
    if calibrated:  # once for each format; the builds of every batch reuse it
        first = trtq.quantize(
            model, scratch / "first.onnx", calib=data, **{calibrated: True}, **cache
        )
    else:
        first = trtq.build(model, scratch / "first.engine", skip_inference=True)
    leads = leading_sizes(model)
    batches = args.batches
    if all(leads.values()):
        batches = [next(iter(leads.values()), 1)]
        print(f"{model} has a fixed batch of {batches[0]}", file=sys.stderr)
    for precision in args.precisions:
        simulated = None
        for batch in batches:
            print(f"{model}: {precision}, batch {batch}", file=sys.stderr)
            row: Row = {"model": model, "precision": precision, "batch": batch}
            shapes = {
                name: (batch, *ends.opt[1:]) if leads.get(name) == 0 else ends.opt
                for name, ends in first.profile.items()
            }
            options: dict[str, Any] = {"shapes": shapes or None, "fp16": precision == "fp16"}
            if precision in FORMATS:
                options |= {
                    precision: True,
                    **cache,
                    "calib": data if data == "synthetic" else None,
                }
            built = scratch / "built.onnx"
            try:
                if precision in FORMATS and precision != calibrated and data:
                    trtq.quantize(model, built, calib=data, **{precision: True}, **cache)
                    calibrated = precision
                report = trtq.build(model, scratch / "built.engine", save_onnx=built, **options)
                accuracy = report.accuracy
                if precision == "fp16" and first.calibration and first.calibration.source == "data":
                    simulated = simulated or trtq.compare(model, built, data=data).accuracy
                    accuracy = simulated
            except trtq.TrtqError as error:
                yield row | {"error": str(error)}
                continue
            assert report.engine is not None
            row |= {"engine_bytes": report.output_bytes, "backend": report.engine.backend}
            row |= {"sqnr_db": accuracy.sqnr_db, "measured_with": accuracy.measured_with}
            row |= {"weight_bytes": report.weight_bytes}
            if (shares := report.engine.mac_share) is not None:
                row |= {f"{name}_mac_share": shares.get(name, 0.0) for name in FORMATS}
                row |= {"quantized_mac_share": sum(shares.values())}
            timed = ("median_ms", "p99_ms", "throughput_qps", "gpu") if report.timing else ()
            yield row | {key: getattr(report.timing, key) for key in timed}


def as_cell(value: object) -> object:
    """Text stays on one line. An apostrophe keeps a spreadsheet from taking it for a formula."""
    if not isinstance(value, str):
        return value
    text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in value)
    is_formula = value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula else text


def write_table(rows: list[Row], path: Path) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS)
    writer.writeheader()
    writer.writerows({key: as_cell(value) for key, value in row.items()} for row in rows)
    write_whole(path, text.getvalue())


def write_plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 7), layout="constrained")
    series = list(dict.fromkeys((row["model"], row["precision"]) for row in rows))
    batches = sorted({row["batch"] for row in rows})
    width = 0.8 / len(series)
    for axes, (column, title) in zip(figure.subplots(2, 2).flat, PANELS.items(), strict=True):
        legend = []
        for index, key in enumerate(series):
            chosen = [row for row in rows if (row["model"], row["precision"]) == key]
            places = [batches.index(row["batch"]) - 0.4 + (index + 0.5) * width for row in chosen]
            heights = [row.get(column) or 0 for row in chosen]
            legend.append(axes.bar(places, heights, width, color=f"C{index}"))
        axes.set(title=title, xlabel="Batch", xticks=range(len(batches)), xticklabels=batches)
        if all(row.get(column) is None for row in rows):
            axes.set(yticks=[])
            axes.text(0.5, 0.5, "not measured", ha="center", transform=axes.transAxes)
    labels = [f"{model} {precision}".replace("$", r"\$") for model, precision in series]
    figure.legend(legend, labels, loc="outside lower center", ncols=min(len(series), 3))
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    write_whole(path, picture.getvalue())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", metavar="MODEL.onnx")
    parser.add_argument(
        "--calib",
        action="append",
        metavar="DATA",
        help="once for all models, or once for each (default: their entries in calib_cache/)",
    )
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=USUAL)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8], metavar="N")
    parser.add_argument("-o", "--output", type=Path, default=Path("sweep.csv"), metavar="FILE.csv")
    args = parser.parse_args()
    data = args.calib or [None]
    if len(data) not in (1, len(args.models)):
        parser.error("give --calib once, or once for each model")
    if min(args.batches) < 1:
        parser.error("--batches must be 1 or more")
    if importlib.util.find_spec("matplotlib") is None:
        parser.exit(3, "error: the plot needs matplotlib. Run: pip install matplotlib\n")
    plot = args.output.with_suffix(".png")
    try:
        check_outputs([args.output, plot], map(Path, args.models))
    except trtq.TrtqError as error:
        parser.exit(error.exit_code, f"error: {error}\n")

    rows: list[Row] = []
    for model, source in zip(args.models, data * len(args.models), strict=False):
        with temporary_folder() as scratch:
            try:
                for row in sweep(model, source, args, scratch):
                    rows.append(row)
                    write_table(rows, args.output)  # an interrupted sweep keeps its rows
            except trtq.TrtqError as error:
                rows.append({"model": model, "error": str(error)})
                write_table(rows, args.output)
    failed = [row for row in rows if "error" in row]
    for row in failed:
        print(f"error: {row['model']}: {row['error']}", file=sys.stderr)
    print(args.output)
    if done := [row for row in rows if "error" not in row]:
        write_plot(done, plot)
        print(plot)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
