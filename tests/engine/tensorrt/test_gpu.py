"""scripts/gpu-check: on this machine, on the doubles, and on a GPU if there is one."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.doubles.cards import install_gpu
from tests.doubles.layout import REPOSITORY
from tests.doubles.remote import on
from trtq.engine.tensorrt import cuda

OTHER_TESTS_PACKAGES = ("pytest", "hypothesis", "tritonclient", "matplotlib")


def gpu_check(*arguments):
    """The exit code, the block, and each check's status, without the other tests' packages."""
    Path("absent").mkdir(exist_ok=True)
    for name in OTHER_TESTS_PACKAGES:
        Path("absent", f"{name}.py").write_text(f"raise ModuleNotFoundError('no {name}')")
    path = os.pathsep.join([os.path.abspath("absent"), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [REPOSITORY / "scripts" / "gpu-check", *arguments],
        env=os.environ | {"PYTHONPATH": path, "TRTQ_PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )
    assert re.fullmatch(r"```text\n.*\n```\n", done.stdout, re.DOTALL), done.stdout + done.stderr
    found = re.findall(r"^(passed|FAILED|skipped) +(.*?): ", done.stdout, re.MULTILINE)
    return done.returncode, done.stdout, {title: status for status, title in found}


def install_command(name, output):
    Path("bin").mkdir(exist_ok=True)
    Path("bin", name).write_text(f"#!/bin/sh\necho '{output}'\n")
    Path("bin", name).chmod(0o755)
    os.environ["PATH"] = os.pathsep.join([os.path.abspath("bin"), os.environ["PATH"]])


@pytest.mark.gpu
def test_on_a_gpu_nothing_fails():
    if reason := cuda.why_cannot_run():
        pytest.skip(reason)
    code, block, _ = gpu_check()
    assert code == 0, block


def test_with_no_gpu_nothing_is_claimed(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code, block, statuses = gpu_check()
    assert (code, set(statuses.values()), len(statuses)) == (3, {"skipped"}, 13)
    assert "0 passed, 0 failed, 13 skipped" in block and " ms" not in block


@on("11.4+bindings13")
def test_from_wheels_alone_the_block_has_the_machine_and_each_check():
    install_command("nvidia-smi", "580.65.06")
    install_command("trtexec", "GPU Compute Time: min = 0.9 ms, median = 1.1 ms")
    code, block, statuses = gpu_check("--speed-shape", "1x4x4")
    skipped = {title for title, status in statuses.items() if status == "skipped"}
    lacking = {"Streaming", "Calibrator", "--implicit", "FP8", "--device cuda"}
    assert (code, skipped) == (0, lacking), block
    for pattern in (
        r"GPU +Host Memory \(sm_86\), with a driver for CUDA 13.0",
        r"Driver +580.65.06",
        r"TensorRT +11.4.0",
        r"Copies: 0 of \d+ values changed, through cuda-bindings",
        r"FP8: Host Memory \(sm_86\) has no FP8",
        r"INT4: [\w.]+ dB against its simulation, [\d.]+ dB .* 100.0% of MACs in INT4",
        r"bench: trtq measures 1.000 ms, and trtexec 1.100 ms",
        r"--layers: \d+ layers take 1.000 ms, and the engine 1.000 ms; they name (\d+) of .* \1\n",
        r"--tune: (\d) of \1 candidates timed; kept default, at [\d.]+ dB; reused next time",
        r"INT8 1.000 ms, FP16 1.000 ms: 1.00x",  # the test driver's clock
    ):
        assert re.search(pattern, block), block


@on("10.16")
def test_the_fp8_check_runs_on_a_card_that_has_it():
    install_gpu((8, 9))
    checks = runpy.run_path(str(REPOSITORY / "scripts" / "gpu_checks.py"))
    assert "of MACs in FP8" in checks["fp8"]()


@on("10.3")
def test_the_calibrators_checks_run_and_the_doubles_scales_do_not_pass_for_tensorrts():
    assert gpu_check("-k", "streaming")[::2] == (0, {"Streaming": "passed"})
    assert gpu_check("-k", "implicit")[::2] == (0, {"--implicit": "passed"})
    code, block, _ = gpu_check("-k", "calibrator")
    assert code == 1 and "FAILED   Calibrator: TensorRT's cache has only" in block, block


@on("10.3")
def test_a_crash_is_a_failure_in_the_block():
    os.environ["DOUBLE_FAULT"] = "crash"  # this check builds in its own process
    code, block, _ = gpu_check("-k", "calibrator")
    assert code == 1 and "Calibrator: the process was killed by SIGSEGV" in block, block


def test_the_timed_network_is_large_and_a_real_compiler_keeps_it_in_int8():
    checks = runpy.run_path(str(REPOSITORY / "scripts" / "gpu_checks.py"))
    report = checks["build_wide_network"]((16, 3, 56, 56), "rtx", baseline=False)
    assert sum(layer.macs for layer in report.layers) > 300e9
    assert report.engine.int8_mac_share > 0.9
