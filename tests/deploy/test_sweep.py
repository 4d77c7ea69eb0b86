import csv
import subprocess
import sys
from pathlib import Path

from PIL import Image

REPO = Path(__file__).parents[2]


def test_a_sweep_fills_what_it_can_and_goes_on_after_a_failure():
    command = [
        sys.executable,
        REPO / "scripts/sweep.py",
        "missing.onnx",
        REPO / "examples/unet.onnx",
    ]
    command += [
        "--calib",
        REPO / "examples/images",
        "--precisions",
        "fp16",
        "int8",
        "--batches",
        "2",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    missing, fp16, int8 = csv.DictReader(Path("sweep.csv").read_text().splitlines())
    assert "missing.onnx" in missing["error"]
    assert float(fp16["sqnr_db"]) > float(int8["sqnr_db"]) > 20
    assert float(int8["int8_mac_share"]) > 0.9 and int(int8["engine_bytes"]) > 0
    assert int8["batch"] == "2" and bool(int8["median_ms"]) == bool(int8["gpu"])
    with Image.open("sweep.png") as plot:
        assert len(plot.getcolors(1 << 24)) > 2
