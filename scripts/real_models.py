#!/usr/bin/env python3
"""Take every model in a folder to an INT8 engine, and print a table.

    python scripts/real_models.py FOLDER [NAME ...]

FOLDER holds NAME/model.onnx and NAME/calib.npz, as scripts/export_models.py writes them.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from reference.processes import TRTQ, measure, print_table


def row(folder: Path) -> list[str]:
    data = folder / "model.onnx", "--calib", folder / "calib.npz"
    cost = measure([*TRTQ, "build", *data, "--int8", "--json"], check=False)
    if cost.code:
        message = " ".join(cost.errors.rpartition("error: ")[2].split()).replace("|", "/")
        return [folder.name, "", "", "", str(cost), f"exit {cost.code}: {message}"]
    report = json.loads(cost.output)
    precisions = [layer["precision"] for layer in report["layers"]]
    share = report["engine"]["int8_mac_share"]
    return [
        folder.name,
        f"{precisions.count('int8')} of {len(precisions)}",
        "unknown" if share is None else f"{share:.1%}",
        f"{report['accuracy']['sqnr_db']:.1f} dB",
        str(cost),
        f"{report['output_bytes'] / 1e6:.0f} MB engine",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    found = sorted(path.parent.name for path in arguments.folder.glob("*/calib.npz"))
    rows = [["Model", "Layers in INT8", "MACs compiled to INT8", "SQNR", "Cost", "Result"]]
    for name in arguments.names or found:
        rows.append(row(arguments.folder / name))
        print(*rows[-1], file=sys.stderr, flush=True)
    print_table(rows)


if __name__ == "__main__":
    main()
