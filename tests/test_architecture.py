"""Imports go one way, the public surface is what it was, and importing is cheap."""

import ast
import inspect
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import trtq

ROOT = Path(trtq.__file__).parent
LAYERS = [  # each may import those before it; a module belongs to its longest prefix here
    "version disjoint_sets errors signature shapes files progress options results plan",
    "samples report",
    "runtime.onnx runtime.cuda runtime.cuda_graph runtime.cuda_memory",
    "graph",
    "engine.child engine.compat",
    "runtime",
    "placement",
    "calibration",
    "lower",
    "requantize",
    "evaluate",
    "recover",
    "engine",
    "pipeline",
    "api",
    "cli __main__",
]
RANK = {name: rank for rank, line in enumerate(LAYERS) for name in line.split()}
GPU_LIBRARIES = {"tensorrt", "tensorrt_rtx", "pycuda", "cuda"}


def rank(module):
    parts = module.split(".")
    return RANK.get(".".join(parts[:2]), RANK.get(parts[0]))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): list(imports(path))
    for path in ROOT.rglob("*.py")
    if path != ROOT / "__init__.py"
}


def test_imports_go_one_way():
    upward = [
        (module, name)
        for module, names in MODULES.items()
        for name in names
        if name.startswith("trtq.") and rank(name.removeprefix("trtq.")) > rank(module)
    ]
    assert upward == []


def test_only_runtime_and_engine_import_gpu_libraries():
    users = {
        module.split(".")[0]
        for module, names in MODULES.items()
        if GPU_LIBRARIES & {name.split(".")[0] for name in names}
    }
    assert users <= {"runtime", "engine"}


def test_importing_loads_nothing_heavy():
    code = "import sys, trtq; trtq.build, trtq.BuildOptions(); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"onnx", "onnxruntime", *GPU_LIBRARIES} & set(loaded.stdout.split())


RELEASED = {
    "build": "model output options keywords",
    "quantize": "model output options keywords",
    "calibrate": "model export_table table_version options keywords",
    "qdq_to_dq": "model output",
    "check": "model target",
    "compare": "model other data keywords",
    "benchmark": "engines keywords",
    "Engine": "path backend plugins",
}


@pytest.mark.parametrize("name", RELEASED)
def test_released_signatures_hold(name):
    assert list(inspect.signature(getattr(trtq, name)).parameters) == RELEASED[name].split()


def test_everything_public_is_documented():
    manual = (ROOT.parent / "docs/python.md").read_text()
    names = [*trtq.__all__, *(field.name for field in fields(trtq.BuildOptions))]
    assert [
        name for name in names if f"`{name}" not in manual and f"trtq.{name}" not in manual
    ] == []
