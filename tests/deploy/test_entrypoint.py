"""The container's entry point, run directly against a `trtq` that records its arguments."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

REPO = Path(__file__).parents[2]


def start(fake, *words):
    Path("trtq").write_text(f"#!/bin/sh\n{fake}\n")
    Path("trtq").chmod(0o755)
    return subprocess.Popen(
        [REPO / "scripts" / "container-entrypoint", *words],
        env={"PATH": f"{Path.cwd()}:{os.defpath}"},
        stdout=subprocess.PIPE,
        text=True,
    )


def test_it_builds_and_then_becomes_the_command():
    process = start(
        "printf '%s|' \"$@\"", "my *.onnx", "-o", "e", "--", "sh", "-c", "echo $$", "--"
    )
    assert process.communicate()[0] == f"build|--if-stale|my *.onnx|-o|e|{process.pid}\n"
    assert process.returncode == 0


@pytest.mark.parametrize(("flags", "code"), [(["-o", "e"], 4), ([], 2)])
def test_the_command_does_not_start_without_an_engine(flags, code):
    process = start("exit 4", "m.onnx", *flags, "--", "echo", "-o")
    assert (process.communicate()[0], process.returncode) == ("", code)


def test_a_stop_reaches_the_build():
    fake = "trap 'echo stopped; exit 143' TERM; echo ready; while sleep 0.05; do :; done"
    process = start(fake, "m.onnx", "-o", "e", "--", "echo", "served")
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGTERM)
    assert (process.communicate()[0], process.returncode) == ("stopped\n", 143)


def test_what_the_dockerfile_copies_exists_and_is_in_the_context():
    lines = [line.split() for line in (REPO / "Dockerfile").read_text().splitlines()]
    copied = {name for words in lines if words[:1] == ["COPY"] for name in words[1:-1]}
    assert "trtq" in copied and all((REPO / name).exists() for name in copied)
    assert {f"!{name}" for name in copied} <= set((REPO / ".dockerignore").read_text().split())
