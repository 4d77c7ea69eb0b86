import csv
import runpy
import subprocess
import sys
from pathlib import Path

from PIL import Image

from tests.nets import Net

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


def test_each_format_has_its_own_calibration_and_share():
    net = Net(runs=24, spread=3)
    net.save(net.linear(net.input(shape=(1, 8, 256)), 256, 256))
    command = [sys.executable, REPO / "scripts/sweep.py", "model.onnx", "--calib", "calib.npz"]
    done = subprocess.run([*command, "--precisions", "int4", "fp8"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    int4, fp8 = csv.DictReader(Path("sweep.csv").read_text().splitlines())
    assert float(int4["int4_mac_share"]) == float(fp8["fp8_mac_share"]) == 1
    assert float(fp8["sqnr_db"]) > float(int4["sqnr_db"]) > 15
    assert int(fp8["weight_bytes"]) > 1.7 * int(int4["weight_bytes"])


def test_a_name_is_never_a_formula_and_stays_on_its_line():
    names = ["=1+1.onnx", "+a", "-a", "@a", "\t=a", " =a", "a\nb.onnx", "größe.onnx"]
    write_table = runpy.run_path(str(REPO / "scripts/sweep.py"))["write_table"]
    write_table([{"model": name, "sqnr_db": -3.5} for name in names], Path("sweep.csv"))
    rows = list(csv.DictReader(Path("sweep.csv").read_text("utf-8").splitlines()))
    assert [row["model"] for row in rows] == [
        *("'=1+1.onnx", "'+a", "'-a", "'@a", "'\\t=a", "' =a", "a\\nb.onnx", "größe.onnx")
    ]
    assert {row["sqnr_db"] for row in rows} == {"-3.5"}
