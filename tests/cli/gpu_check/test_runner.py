"""`trtq doctor --full` and scripts/gpu-check: here, on the doubles, and on any GPU."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.doubles.layout import REPOSITORY
from tests.doubles.remote import on
from trtq.cli.gpu_check import runner
from trtq.cli.main import main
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
    assert (code, set(statuses.values()), len(statuses)) == (3, {"skipped"}, 26)
    assert "0 passed, 0 failed, 26 skipped" in block and " ms" not in block


@pytest.mark.parametrize("flags", ["-k fp8", "--full -k absent", "--full --speed-shape 4x4"])
def test_wrong_flags_are_refused(flags):
    assert main(["doctor", *flags.split()]) == 2


@on("11.4+bindings13")
def test_from_wheels_alone_the_block_has_the_machine_and_each_check():
    install_command("nvidia-smi", "580.65.06")
    install_command("trtexec", "GPU Compute Time: min = 0.9 ms, median = 1.1 ms")
    runner.BUDGET_S = 3600  # the machine may be busy
    os.environ["DOUBLE_HURRY"] = "20"
    checkup = runner.check_gpu(speed_shape=(1, 4, 4))
    skipped = {each.title for each in checkup.checks if each.status == "skipped"}
    lacking = {"Streaming", "Calibrator", "--implicit", "--device cuda", "--version-compatible"}
    lacking.add("--device cuda against the CPU")
    lacking.add("Table")
    lacking |= {"FP8", "FP8 with INT8", "FP8 attention", "DLA with Q/DQ", "DLA with a table"}
    assert (checkup.failure, skipped) == (None, lacking), checkup.text
    for pattern in (
        r"GPU +Host Memory \(sm_86\), with a driver for CUDA 13.0",
        r"Driver +580.65.06",
        r"TensorRT +11.4.0",
        r"Copies: 0 of \d+ values changed, through cuda-bindings",
        r"FP8: Host Memory \(sm_86\) has no FP8",
        r"INT4: [\w.]+ dB against its simulation, [\d.]+ dB .* 100.0% of MACs in INT4",
        r"Per-token scales: per token and rotated 1.000 ms at [\d.]+ dB, static 1.000 ms",
        r"bench: trtq measures 1.000 ms, and trtexec 1.100 ms",
        r"--layers: \d+ layers take 1.000 ms, and the engine 1.000 ms; they name 4 of ",
        r"--tune: (\d) of \1 candidates timed; kept default, at [\d.]+ dB; reused next time",
        r"INT8 1.000 ms, FP16 1.000 ms: 1.00x",  # the test driver's clock
    ):
        assert re.search(pattern, checkup.text), checkup.text


@on("10.3")
def test_the_script_runs_a_check_and_a_crash_is_a_failure_in_the_block():
    assert gpu_check("-k", "clamp")[::2] == (0, {"Clamp at -128": "passed"})
    os.environ["DOUBLE_FAULT"] = "crash"  # this check builds in its own process
    code, block, _ = gpu_check("-k", "calibrator")
    assert code == 1 and "Calibrator: the process was killed by SIGSEGV" in block, block


@on("10.3")
def test_a_hang_fails_its_check_and_what_has_no_time_is_skipped():
    os.environ |= {"DOUBLE_FAULT": "hang", "DOUBLE_PIPE": os.devnull}
    checks = runner._CheckRunner(Path.cwd(), (1, 4, 4), limit_s=1)
    hung, cut_short, late = (
        checks.run("Calibrator", time.monotonic() + left_s) for left_s in (3600, 0.5, 0)
    )
    assert hung.status == "FAILED" and "gave no answer in 1 s" in hung.detail
    assert cut_short == late and late.status == "skipped" and "-k 'Calibrator'" in late.detail
