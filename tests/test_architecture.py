"""Imports go one way, names mean one thing, and importing is cheap."""

import ast
import graphlib
import subprocess
import sys
from collections import Counter
from dataclasses import fields
from pathlib import Path

import trtq

ROOT = Path(trtq.__file__).parent
# Each package or top-level module may import those before it, and so may those inside one.
ORDER = """
    version errors system targets graph options results samples ort plan
    passes.normalize passes.checks passes.lower passes.requantize
    accuracy.calibration accuracy.tasks accuracy.evaluate accuracy.recover accuracy.guard
    store pipeline report engine commands api cli __main__
""".split()  # noqa: SIM905
GPU_LIBRARIES = {"tensorrt", "tensorrt_rtx", "pycuda", "cuda"}


def rank(module):
    name = module.removeprefix("trtq.") + "."
    return next(place for place, each in enumerate(ORDER) if name.startswith(f"{each}."))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): list(imports(path))
    for path in ROOT.rglob("*.py")
    if path.name != "__init__.py"
}


def test_imports_go_one_way():
    upward = [
        (module, name)
        for module, names in MODULES.items()
        for name in names
        if name.startswith("trtq.") and rank(name) > rank(module)
    ]
    assert upward == []


def test_each_package_has_one_rank():
    assert set(map(rank, MODULES)) == set(range(len(ORDER)))


def test_no_modules_import_each_other():
    needs = {
        module: {each for name in names for each in (name, name.rpartition(".")[0])}
        for module, names in MODULES.items()
    }
    order = graphlib.TopologicalSorter({f"trtq.{name}": each for name, each in needs.items()})
    assert "trtq.api" in order.static_order()


def test_no_module_hides_a_public_name():
    """Importing `trtq.check` as a package would replace the function of that name."""
    assert not set(ORDER) & set(trtq.__all__)


def test_only_the_tensorrt_package_imports_gpu_libraries():
    users = {
        module
        for module, names in MODULES.items()
        if GPU_LIBRARIES & {name.split(".")[0] for name in names}
    }
    assert users and all(module.startswith("engine.tensorrt.") for module in users)


def test_importing_loads_nothing_heavy():
    code = "import sys, trtq; trtq.build, trtq.BuildOptions(); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"onnx", "onnxruntime", *GPU_LIBRARIES} & set(loaded.stdout.split())


def test_a_class_name_has_one_meaning():
    names = Counter(
        node.name
        for path in ROOT.rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_everything_public_is_documented():
    manual = (ROOT.parent / "docs/python.md").read_text()
    names = [*trtq.__all__, *(field.name for field in fields(trtq.BuildOptions))]
    assert [
        name for name in names if f"`{name}" not in manual and f"trtq.{name}" not in manual
    ] == []


def test_only_the_evaluator_opens_a_judge():
    users = {path.name for path in ROOT.rglob("*.py") if " Judge(" in path.read_text()}
    assert users == {"evaluator.py"}
