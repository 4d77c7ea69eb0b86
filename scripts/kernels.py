#!/usr/bin/env python3
"""Kernels and bytes moved in TensorRT-RTX's plans for FP16, ModelOpt and trtq; on a GPU, latency.

    python scripts/kernels.py LAB [MODEL ...] [--sm 89] [--without-modelopt] [--scalings]

LAB comes from scripts/reference/setup. The batch is 8, or the model's own if that is fixed. Kernels
and bytes are not times.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from reference.processes import HERE, MODELS, TRTQ, measure, print_table, quantizer

BATCH = 8


def batch_shapes(folder: Path) -> str:
    shapes = []
    with np.load(folder / "calib.npz") as samples:
        for value in onnx.load(folder / "model.onnx", load_external_data=False).graph.input:
            batch = value.type.tensor_type.shape.dim[0].dim_value or BATCH
            sizes = batch, *samples[value.name].shape[1:]
            shapes.append(f"{value.name}:{'x'.join(map(str, sizes))}")
    return ",".join(shapes)


def row(lab: Path, name: str, tools: list[str], sm: str, scratch: Path) -> list[str]:
    folder = lab / "models" / name
    shapes, cells = batch_shapes(folder), [name]
    for tool in tools:
        model = scratch / f"{tool}.onnx"
        if tool == "ModelOpt":
            measure(quantizer(tool, lab, name, model))
        else:
            command, _, os.environ["TRTQ_DISABLE"] = tool.partition(" without ")
            flags = ("--fp16",) if tool == "FP16" else ("--int8", *command.split()[1:])
            data = folder / "model.onnx", "--calib", folder / "calib.npz"
            only_the_model = "--backend", "rtx", "--skip-inference", "--save-onnx", model
            measure([*TRTQ, "build", *data, *flags, *only_the_model])
        counting = [sys.executable, HERE / "kernel_count.py", model, shapes, sm]
        count = json.loads(measure(counting).output)
        cells.append(f"{count['kernels']}; {count['bytes'] / 1e6:.0f}")
    return [*cells, latencies([scratch / f"{tool}.onnx" for tool in tools], shapes)]


def latencies(models: list[Path], shapes: str) -> str:
    """Of engines that are timed side by side."""
    if not has_gpu():
        return "no GPU"
    engines = [model.with_suffix(".engine") for model in models]
    for model, engine in zip(models, engines, strict=True):
        precision = "--fp16" if model.stem == "FP16" else "--int8"
        flags = precision, "--backend", "rtx", "--skip-inference", "--shapes", shapes
        measure([*TRTQ, "build", model, *flags, "-o", engine])
    timings = json.loads(measure([*TRTQ, "bench", *engines, "--backend", "rtx", "--json"]).output)
    return " / ".join(f"{each['median_ms']:.2f}" for each in timings)


def has_gpu() -> bool:
    return shutil.which("nvidia-smi") is not None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("lab", type=lambda text: Path(text).resolve())
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--sm", default="89", help="the compute capability to plan for")
    parser.add_argument("--without-modelopt", action="store_true")
    parser.add_argument("--scalings", action="store_true", help="also with less than the default")
    arguments = parser.parse_args()
    tools = ["FP16", *([] if arguments.without_modelopt else ["ModelOpt"]), "trtq"]
    tools += ["trtq --static-scales", "trtq without rotation"] if arguments.scalings else []
    rows = [["Kernels; MB moved", *tools, "Median ms"]]
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(row(arguments.lab, name, tools, arguments.sm, Path(scratch)))
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    print_table(rows)


if __name__ == "__main__":
    main()
