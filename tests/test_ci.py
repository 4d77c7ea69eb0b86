"""The order of .ci/run, with scripts that only record their calls."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# The set-up ends only once the first tests have begun, so it must run beside them.
BODIES = {
    "scripts/make-venv": "",
    "scripts/setup-bindings": "timeout 20 sh -c 'until grep -q ignore calls; do sleep 0.05; done'",
    "scripts/test": "",
    ".venv/bin/ruff": "",
    ".venv/bin/mypy": "",
}


def run_ci(failing="nothing"):
    """Returns the exit code and the calls, in the order that they ended."""
    for folder in ".ci", "scripts", ".venv/bin", "tests", "compiler":
        Path(folder).mkdir(parents=True)
    shutil.copy(ROOT / ".ci/run", ".ci/run")
    for name, body in (BODIES | {"compiler/g++": ""}).items():
        call = f'"{Path(name).name} $*"'
        fails = f"case {call} in *{failing}*) exit 1; esac"
        Path(name).write_text(f"#!/bin/sh -e\n{body}\necho {call} >>calls\n{fails}\n")
        Path(name).chmod(0o755)
    Path("tests/test_plain.py").touch()
    Path("tests/test_gpu.py").write_text("from tests.doubles.remote import on\n")
    path = os.pathsep.join([str(Path("compiler").resolve()), os.environ["PATH"]])
    done = subprocess.run([".ci/run"], env=os.environ | {"PATH": path}, check=False)
    return done.returncode, [line.strip() for line in Path("calls").read_text().splitlines()]


def test_linters_come_first_and_the_bindings_compile_beside_the_other_tests():
    assert run_ci() == (
        0,
        [
            "make-venv rtx dev",
            "ruff check .",
            "ruff format --check .",
            "mypy",
            "test --durations 10 --ignore=tests/test_gpu.py",
            "setup-bindings",
            "test --durations 10 tests/test_gpu.py",
        ],
    )


@pytest.mark.parametrize(
    ("failing", "calls"), [("mypy", 4), ("ignore", 7), ("setup-bindings", 6), ("10?tests/", 7)]
)
def test_any_failure_fails_the_run(failing, calls):
    code, made = run_ci(failing)
    assert (code, len(made)) == (1, calls)
