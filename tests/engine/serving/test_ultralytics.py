import ast
import json
from pathlib import Path

import numpy as np
import pytest

import trtq
from tests.engine.serving.written import save_model

METADATA = {"stride": "8", "task": "detect", "imgsz": "[32, 32]", "args": "{'dynamic': True}"}
DETECTOR = "(float[n,3,{sides}] images) => (float[n,4,a,b] y) {{ y = Conv(images, k) }}"


def build(dims):
    report = trtq.build("m.onnx", "m.engine", ultralytics=True, dims=dims)
    content = Path("m.engine").read_bytes()
    header = json.loads(content[4 : 4 + int.from_bytes(content[:4], "little")])
    return report, ast.literal_eval(header["args"])["dynamic"]


@pytest.mark.parametrize(
    ("task", "batch", "smallest", "is_dynamic"),
    [
        ("detect", "1", (1, 3, 32, 32), False),
        ("detect", "1:1:4", (1, 3, 8, 8), True),
        ("classify", "1:1:4", (1, 3, 32, 32), True),
    ],
)
def test_the_engine_takes_every_frame_that_the_loader_makes(task, batch, smallest, is_dynamic):
    save_model(DETECTOR.format(sides="h,w"), METADATA | {"task": task}, k=(4, 3, 1, 1))
    report, said_dynamic = build(f"n={batch},h=32,w=32")
    assert (report.profile["images"].min, said_dynamic) == (smallest, is_dynamic)
    assert report.profile["images"].opt == (1, 3, 32, 32)


def test_a_model_that_takes_no_smaller_frame_gets_a_warning():
    picks_boxes = """(float[n,3,h,w] images) => (float[n,300] y) {
        flat = Flatten(images)  y, which = TopK(flat, k) }"""
    for text, weight, sides in (
        (DETECTOR.format(sides="32,32"), (4, 3, 1, 1), ""),
        (picks_boxes, np.array([300]), ",h=32,w=32"),
    ):
        save_model(text, METADATA, k=weight)
        report, _ = build(f"n=1:1:4{sides}")
        assert any("rect=False" in warning for warning in report.warnings)
        assert all(shapes.min[2:] == (32, 32) for shapes in report.profile.values())
