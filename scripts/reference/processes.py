"""Running each tool as a whole process, and printing what it cost."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
MODELS = ("unet", "resnet50", "efficientnet", "vit", "minilm")
TRTQ = (sys.executable, "-m", "trtq")
_RIVALS = {
    "ONNX Runtime": ("tools", "ort"),
    "ModelOpt": ("modelopt", "modelopt"),
    "NNCF": ("nncf", "nncf"),
}


class Cost(NamedTuple):
    seconds: float
    gigabytes: float  # peak resident memory
    code: int
    output: str
    errors: str

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.gigabytes:.2f} GB"


def measure(command: Sequence[object], *, check: bool = True) -> Cost:
    """In an empty folder, so that no cache is found. Paths must be absolute."""
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "stdout"), Path(folder, "stderr")
        with out.open("w") as stdout, err.open("w") as stderr:
            start = time.perf_counter()
            process = subprocess.Popen(
                [*map(str, command)], cwd=folder, stdout=stdout, stderr=stderr
            )
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
        code = process.returncode = os.waitstatus_to_exitcode(status)
        cost = Cost(seconds, usage.ru_maxrss * 1024 / 1e9, code, out.read_text(), err.read_text())
    if check and cost.code:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{cost.errors[-2000:]}")
    return cost


def samples_of(folder: Path) -> Path:
    """A model whose samples differ in shape has a folder of them."""
    return folder / "calib" if (folder / "calib").is_dir() else folder / "calib.npz"


def quantizer(tool: str, lab: Path, name: str, output: Path, format: str = "int8") -> list[object]:
    """The command with which `tool` quantizes a reference model. After a colon come a rival's
    settings, and trtq's name may carry flags."""
    folder = lab / "models" / name
    title, _, settings = tool.partition(":")
    if title in _RIVALS:
        environment, rival = _RIVALS[title]
        program = lab / environment / "bin/python", HERE / "rival.py"
        return [*program, rival, format, folder, output, *settings.split()]
    data = folder / "model.onnx", "--calib", samples_of(folder)
    return [*TRTQ, "quantize", *data, f"--{format}", "-o", output, "--json", *tool.split()[1:]]


def score(lab: Path, name: str, model: Path, count: int | None = None) -> dict[str, Any]:
    command = [
        sys.executable,
        HERE / "score.py",
        lab / "models" / name,
        model,
        *filter(None, [count]),
    ]
    return dict(json.loads(measure(command).output))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """As Markdown, with the first row as the heading."""
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("|", " | ".join(map(str, row)), "|", flush=True)
