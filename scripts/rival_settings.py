#!/usr/bin/env python3
"""Try each rival's settings on each model, to find those that benchmark.py gives it.

    python scripts/rival_settings.py LAB [MODEL ...]

Each cell is the SQNR of what the task reads, on the first 40 evaluation samples. Choosing on those
favours the rivals. The best go into `BEST` in reference/suites.py.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from reference.processes import measure, print_table, quantizer, score
from reference.suites import SUITES, TRANSFORMERS

SAMPLES = 40
FOR_ALL = ("ONNX Runtime", "ONNX Runtime: percentile", "ModelOpt", "ModelOpt: max layers fp32")
FOR_CONVNETS = ("NNCF", "NNCF: minmax", "NNCF: minmax full")
FOR_TRANSFORMERS = ("NNCF", "NNCF: alpha=0.5", "NNCF: alpha=-1", "NNCF: folded")


def tried(lab: Path, model: str, tool: str) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.onnx")
        cost = measure(quantizer(tool, lab, model, result), check=False)
        cell = "fails" if cost.code else f"{score(lab, model, result, SAMPLES)['task_db']} dB"
    print(model, tool, cell, cost, cost.errors[-300:] if cost.code else "", file=sys.stderr)
    return cell


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("lab", type=lambda text: Path(text).resolve())
    parser.add_argument("models", nargs="*", default=SUITES["int8"].models)
    arguments = parser.parse_args()
    columns = []
    for model in arguments.models:
        tools = (*FOR_ALL, *(FOR_TRANSFORMERS if model in TRANSFORMERS else FOR_CONVNETS))
        columns.append({tool: tried(arguments.lab, model, tool) for tool in tools})
    labels = dict.fromkeys(label for column in columns for label in column)
    rows = [[label, *(column.get(label, "") for column in columns)] for label in labels]
    print_table([["", *arguments.models], *rows])


if __name__ == "__main__":
    main()
