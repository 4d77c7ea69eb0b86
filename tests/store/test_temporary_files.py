"""A later run removes what a killed one left, and never what a live one is using."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from trtq.system import files

WRITER = """
from pathlib import Path
from trtq.system import files
with files.temporary_folder() as folder, files.staged(Path("out/a.engine")) as partial:
    (folder / "model.onnx").write_text("scratch")
    files.write_whole(partial, "engine")
    print(flush=True)
    input()
    assert (folder / "model.onnx").exists()
"""


@pytest.fixture
def writer(monkeypatch):
    for name in "out", "tmp":
        Path(name).mkdir()
    monkeypatch.setattr("tempfile.tempdir", os.path.abspath("tmp"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"TMPDIR": os.path.abspath("tmp")}
    with subprocess.Popen([sys.executable, "-c", WRITER], env=environment, **pipes) as process:
        process.stdout.readline()
        yield process
        process.kill()


def later_run():
    with files.temporary_folder():
        files.write_whole(Path("out/b.onnx"), "model")


def test_a_killed_runs_files_are_removed(writer):
    writer.kill()
    writer.wait()
    assert os.listdir("out") and os.listdir("tmp")
    later_run()
    assert (os.listdir("out"), os.listdir("tmp")) == (["b.onnx"], [])


def test_a_live_runs_files_stay_however_old(writer):
    for path in Path().rglob("*"):
        os.utime(path, (0, 0))
    later_run()
    writer.communicate(b"\n")
    assert (writer.returncode, Path("out/a.engine").read_text()) == (0, "engine")
    assert (sorted(os.listdir("out")), os.listdir("tmp")) == (["a.engine", "b.onnx"], [])


def test_without_a_lock_only_old_files_of_our_own_pattern_go():
    old, new = ".a.0123456789ab.partial", ".b.0123456789ab.partial"
    for name in old, new, "download.partial":
        Path(name).touch()
    for name in old, "download.partial":
        os.utime(name, (0, 0))
    files.remove_abandoned(Path())
    assert sorted(os.listdir()) == [new, "download.partial"]
