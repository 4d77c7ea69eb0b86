"""NudeNet's YOLOv8n, from that project's own package, which is downloaded and not installed."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

PACKAGE = "nudenet==3.4.2"
MEMBER = "nudenet/320n.onnx"
SIZE = 320


def download(target: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["--quiet", "--no-deps", "--only-binary", ":all:", "--dest", scratch]
        subprocess.run([sys.executable, "-m", "pip", "download", *flags, PACKAGE], check=True)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            target.write_bytes(wheel.read(MEMBER))
