"""Runs the checks of gpu_checks.py, each in a process of its own, and prints the report.

This process loads no native library, so the report is printed whatever crashes.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import platform
import re
import subprocess
import sys
import tempfile
import textwrap
import traceback
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtq.engine.tensorrt import compat, wheels
from trtq.engine.tensorrt.child import ChildDied, Send, call_in_child
from trtq.engine.tensorrt.doctor import diagnose
from trtq.errors import TrtqError
from trtq.version import __version__

# Each title, and its function in gpu_checks.py.
CHECKS = {
    "Copies": "copies",
    "Streaming": "streaming",
    "Calibrator": "calibrator",
    "--implicit": "implicit",
    "Engine": "engine",
    "FP8": "fp8",
    "INT4": "int4",
    "Data-dependent shapes": "data_dependent_shapes",
    "bench": "bench",
    "--layers": "layers",
    "--tune": "tune",
    "--device cuda": "device_cuda",
    "INT8 against FP16": "int8_against_fp16",
}
PASSED, FAILED, SKIPPED = "passed", "FAILED", "skipped"
_MOST_LINES = 12


@dataclass(frozen=True)
class CheckOutcome:
    title: str
    status: str
    detail: str


def main() -> int:
    arguments = _parse_arguments()
    titles = [title for title in CHECKS if arguments.k.lower() in title.lower()]
    machine = _describe_machine()
    outcomes = []
    with tempfile.TemporaryDirectory(prefix="trtq-gpu-check-") as folder:
        for title in titles:
            print(f"gpu-check: {title} ...", file=sys.stderr, flush=True)
            outcomes.append(run_check(title, Path(folder), arguments.speed_shape))
    counts = Counter(outcome.status for outcome in outcomes)
    summary = (
        f"gpu-check: {counts[PASSED]} passed, {counts[FAILED]} failed, "
        f"{counts[SKIPPED]} skipped and so not verified."
    )
    print("\n".join(["```text", *machine, "", *map(_format, outcomes), "", summary, "```"]))
    if counts[FAILED]:
        return 1
    if not counts[PASSED]:
        print("Nothing was checked. `trtq doctor` says how to mend that.", file=sys.stderr)
        return 3
    return 0


def run_check(title: str, folder: Path, speed_shape: tuple[int, ...]) -> CheckOutcome:
    order = {"function": CHECKS[title], "folder": str(folder), "speed_shape": speed_shape}
    try:
        status, detail = call_in_child("gpu_report:in_child", order)
    except ChildDied as death:
        status, detail = FAILED, f"the process {death.how}\n{death.output}"
    except (RuntimeError, TrtqError) as error:  # a library did not import
        status, detail = FAILED, str(error).strip().splitlines()[-1]
    return CheckOutcome(title, status, detail)


def in_child(order: dict[str, Any], send: Send) -> tuple[str, str]:
    import gpu_checks

    os.chdir(order["folder"])
    arguments = [order["speed_shape"]] if order["function"] == "int8_against_fp16" else []
    try:
        return PASSED, getattr(gpu_checks, order["function"])(*arguments)
    except gpu_checks.Lacking as reason:
        return SKIPPED, str(reason)
    except (gpu_checks.Missed, TrtqError) as error:
        return FAILED, str(error)
    except Exception as error:
        return FAILED, f"{error!r}\n{traceback.format_exc(limit=-3)}"


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description="Check trtq on a GPU.")
    parser.add_argument("-k", default="", metavar="WORD", help="only checks with this in the title")
    parser.add_argument(
        "--speed-shape",
        type=_speed_shape,
        default=(16, 56, 56),
        metavar="BATCHxHEIGHTxWIDTH",
        help="the size at which INT8 and FP16 are timed (default: 16x56x56)",
    )
    arguments, others = parser.parse_known_args()
    if others:  # such as pytest's -v or -x
        print(f"gpu-check: ignoring {' '.join(others)}", file=sys.stderr)
    return arguments


def _speed_shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){2}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not three sizes, as in 16x56x56")
    return tuple(map(int, text.split("x")))


def _describe_machine() -> list[str]:
    commit = _output_of("git", "describe", "--always", "--dirty")
    driver = _output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    rows = {
        "trtq": f"{__version__} ({commit})" if commit else __version__,
        "System": platform.platform(),
        "Driver": driver or "not reported by nvidia-smi",
    }
    with contextlib.suppress(OSError):
        rows["JetPack"] = Path("/etc/nv_tegra_release").read_text().partition("\n")[0]
    rows |= {found.name: found.detail for found in diagnose() if not found.name.startswith("trtq ")}
    installed = [wheel for backend in compat.MODULES for wheel in wheels.installed(backend)]
    rows["Wheels"] = ", ".join(f"{wheel.name} {wheel.version}" for wheel in installed) or "none"
    width = max(map(len, rows)) + 2
    return [f"{name:<{width}}{detail}" for name, detail in rows.items()]


def _output_of(*command: str) -> str:
    """The first line that a command prints, or nothing if it fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip().partition("\n")[0]


def _format(outcome: CheckOutcome) -> str:
    first, *rest = outcome.detail.strip().splitlines() or [""]
    lines = [f"{outcome.status:<9}{outcome.title}: {first}"]
    lines += [textwrap.indent(line, " " * 9) for line in rest[-_MOST_LINES:]]
    return "\n".join(lines)


if __name__ == "__main__":
    sys.exit(main())
