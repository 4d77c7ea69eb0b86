from pathlib import Path

import numpy as np
import pytest

from tests.token_models import save_model
from trtq.graph.source import open_model
from trtq.options import DataOptions
from trtq.pipeline.model import load_model
from trtq.pipeline.open_data import open_data

POOL = "g = ReduceMax<axes=[0]>(h)"


def rows_per_run(nodes, outputs="y", **options):
    declared = ", ".join(f"float[?,?] {name}" for name in outputs)
    text = f"(float[batch,8] x) => ({declared}) {{ h = MatMul(x, w)  {nodes} }}"
    model = load_model(open_model(save_model(text, w=(8, 24), v=(24, 24))))
    Path("d").mkdir(exist_ok=True)
    for count in (20, 30):
        np.savez_compressed(
            f"d/{count}.npz", x=np.random.default_rng(count).normal(size=(count, 8))
        )
    with open_data("d", model, DataOptions(**options)) as samples:
        return sorted({len(feed["x"]) for feed in samples})


@pytest.mark.parametrize(
    ("nodes", "outputs"),
    [
        (f"{POOL}  y = MatMul(g, v)", "y"),
        (f"{POOL}  y = Add(h, g)", "y"),
        (f"{POOL}  y = MatMul(g, v)", "hy"),
        ("t = Transpose(h)  s = MatMul(h, t)  p = Softmax(s)  y = MatMul(p, h)", "y"),
        ("k = Constant<value_ints=[16]>()  y, i = TopK<axis=0>(h, k)", "y"),
    ],
)
def test_a_file_whose_rows_interact_stays_whole(nodes, outputs):
    assert rows_per_run(nodes, outputs) == [20, 30]


@pytest.mark.parametrize(
    ("nodes", "outputs"),
    [
        ("y = Relu(h)", "y"),
        ("y = Transpose(h)", "y"),
        ("n = RandomNormalLike(h)  y = Add(h, n)", "y"),
        ("y = ReduceMean(h)", "hy"),
        ("t = Transpose(h)  y = MatMul(h, t)", "hy"),
    ],
)
def test_a_batch_is_still_cut(nodes, outputs):
    assert rows_per_run(nodes, outputs) == [1]


def test_only_a_batch_of_one_overrules_the_model():
    nodes = f"{POOL}  y = Add(h, g)"
    assert rows_per_run(nodes, opt_shapes="x:25x8") == [20, 30]
    assert rows_per_run(nodes, shapes="x:1x8") == [1]
