"""The digest of the user's code follows its helper modules, and nothing else."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from trtq.plan.code_digest import code_digest
from trtq.system.files import file_digest


def project(folder, script, gain=1):
    Path(folder, "lib").mkdir(parents=True, exist_ok=True)
    Path(folder, "lib/deep.py").write_text(f"GAIN = {gain}\n")
    Path(folder, "near.py").write_text("import numpy\nfrom lib import deep\n")
    Path(folder, "script.py").write_text(script)
    return code_digest(Path(folder, "script.py"))


@pytest.mark.parametrize(
    "script", ["import near", "from lib.deep import GAIN", "def Op(x):\n    import near"]
)
def test_a_script_changes_with_its_helpers_and_not_with_its_place(script):
    assert project("a", script) == project("b", script) != project("a", script, gain=2)


def test_a_script_without_helpers_has_the_digest_of_its_file():
    assert project("a", "import json, numpy, trtq, absent") == file_digest(Path("a/script.py"))


def test_a_function_changes_with_what_it_reads_from_a_helper(monkeypatch):
    Path("own_gains.py").write_text("GAIN = 1\ndef scale(x):\n    return x * GAIN\n")
    monkeypatch.syspath_prepend(Path.cwd())
    gains = importlib.import_module("own_gains")
    del sys.modules["own_gains"]
    operators = {"Op": lambda x: gains.scale(x)}
    before = code_digest(operators)
    assert code_digest(operators) == before
    gains.GAIN = 2
    assert code_digest(operators) != before


def test_a_function_has_one_digest_in_every_process(monkeypatch):
    program = (
        "from trtq.plan.code_digest import code_digest\n"
        "print(code_digest(lambda x: x in {'a', 'b', 'c', 'd', 'e'}))"
    )
    digests = set()
    for seed in "1", "2":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        digests.add(subprocess.check_output([sys.executable, "-c", program]))
    assert len(digests) == 1
