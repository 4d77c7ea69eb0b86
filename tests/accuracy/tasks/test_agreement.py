"""Agreement in a task's own terms: where it is shown, what it is, and that it is guarded."""

import inspect
from pathlib import Path

import numpy as np
import pytest

import trtq
from tests.nets import TOKENS, Net, Result, quantize, run, small_cnn
from trtq.accuracy.calibration.padding import Counted
from trtq.accuracy.tasks.detection import Detection
from trtq.accuracy.tasks.segmentation import Segmentation
from trtq.accuracy.tasks.task import Case, Clues
from trtq.report.terminal import format_summary


def case(want, got):
    return Case(run=0, feed={}, want=want, got=got, counted=Counted())


def pooled(net):
    return net.op("Flatten", net.op("GlobalMaxPool", net.block(net.input())))


def tokens(net):
    return net.op("MatMul", net.input("x", TOKENS), net.weight(32, 32))


def detector(net):
    x = net.op("Reshape", net.conv(net.block(net.input()), 16, 7, 1), net.ints(1, 7, 64))
    boxes, scores = net.op("Split", net.op("Sigmoid", x), net.ints(4, 3), axis=1, outputs=2)
    return net.op("Mul", boxes, 320.0), scores


def after_nms(net):
    boxes, scores = detector(net)
    boxes = net.op("Transpose", boxes, perm=[0, 2, 1])
    return net.op("NonMaxSuppression", boxes, scores, net.ints(9), [0.5], [0.5], center_point_box=1)


KINDS = {
    "noise": (None, lambda n: n.conv(n.input())),
    "image": (None, lambda n: n.op("Sigmoid", n.conv(n.input(), 16, 3))),
    "tokens": (None, tokens),
    "regression": (None, lambda n: n.op("Gemm", n.input("x", (1, 12)), n.weight(12, 8))),
    "unnamed embedding": (None, lambda n: n.op("Gemm", pooled(n), n.weight(16, 128))),
    "classifier": ("top1", lambda n: n.op("Gemm", pooled(n), n.weight(16, 10))),
    "softmax": ("top1", lambda n: n.op("Softmax", tokens(n))),
    "logits": ("top1", lambda n: n.op("Identity", tokens(n), out="logits")),
    "class": ("top1", lambda n: n.op("ArgMax", tokens(n), axis=2, keepdims=0)),
    "hidden": ("cosine", lambda n: n.op("Identity", tokens(n), out="last_hidden_state")),
    "unit vectors": ("cosine", lambda n: n.op("LpNormalization", tokens(n))),
    "mask": ("mask", lambda n: n.conv(n.input(), 16, 1, out="mask")),
    "probability map": ("mask", lambda n: n.op("Sigmoid", n.conv(n.input(), 16, 1))),
    "class map": ("mask", lambda n: n.op("ArgMax", n.conv(n.input()), axis=1)),
    "yolo": ("boxes", lambda n: n.op("Concat", *detector(n), axis=1)),
    "nms": ("boxes", after_nms),
}


@pytest.mark.parametrize("name", KINDS)
def test_agreement_is_shown_only_where_the_task_is_plain(name):
    kind, make = KINDS[name]
    net = Net(runs=24, spread=1)
    net.save(make(net))
    report = quantize(report="r.html")
    agreement = report.accuracy.agreement
    assert (agreement and agreement.kind) == kind
    assert kind is None or 0.8 < agreement.value <= 1
    for text in format_summary(report), Path("r.html").read_text():
        assert ("Agreement" in text) == (kind is not None)
    if kind != "top1":
        assert all(output.top1_agreement is None for output in report.accuracy.outputs)
        assert "Top-1" not in Path("r.html").read_text()


def test_top1_and_cosine_agree_with_plain_arithmetic():
    for name in "logits", "embedding":
        net = Net(runs=24)
        net.save(net.op("Identity", tokens(net), out=name))
        quantize(method="percentile")
        found = trtq.compare("model.onnx", "int8.onnx", data="calib.npz").accuracy.agreement
        (want,), (got,) = run("model.onnx"), run("int8.onnx")
        cosines = (want * got).sum(2) / np.linalg.norm(want, axis=2) / np.linalg.norm(got, axis=2)
        same = want.argmax(2) == got.argmax(2)
        assert found.value == pytest.approx((same if name == "logits" else cosines).mean())
        assert (found.count, found.value < 1) == (24 * 12, True)


def test_a_masks_agreement_is_its_mean_iou():
    want = np.array([[[0, 0, 1, 1], [0, 0, 1, 1]]])
    got = np.array([[[0, 1, 1, 1], [0, 1, 1, 1]]])
    assert Segmentation(outputs=("y",), threshold=None).compare(case({"y": want}, {"y": got})) == (
        2 / 4 + 4 / 6,
        2,
    )
    assert Segmentation(outputs=("y",), threshold=0.5).compare(
        case({"y": want * 0.9}, {"y": got * 0.6})
    ) == (4 / 6, 1)


def scene(size=1.0, label=1):
    """Twelve objects among 60 anchors: centres and sizes, corners, and scores of three classes."""
    rng = np.random.default_rng(0)
    centres = np.stack([np.arange(60) * 100.0 + 50, rng.uniform(50, 99, 60)], 1)
    sizes = rng.uniform(20, 40, (60, 2)) * size
    scores = rng.uniform(0, 0.02, (60, 3))
    scores[::5, label] = rng.uniform(0.5, 0.9, 12)
    return (
        np.hstack([centres, sizes]),
        np.hstack([centres - sizes / 2, centres + sizes * 0.8]),
        scores,
    )


def rows(corners, scores, *order):
    columns = {"score": scores.max(1), "class": scores.argmax(1), "image": np.zeros(60)}
    return np.column_stack([columns.get(name, corners) for name in order])


LAYOUTS = {
    "yolov8": lambda b, c, s: {"y": np.hstack([b, s]).T[None]},
    "yolov5": lambda b, c, s: {"y": np.hstack([b, s.max(1)[:, None], s / s.max(1)[:, None]])[None]},
    "rt-detr": lambda b, c, s: {"y": np.hstack([b / [6000, 200, 6000, 200], s])[None]},
    "yolov10": lambda b, c, s: {"y": rows(c, s, "box", "score", "class")[None]},
    "yolov7": lambda b, c, s: {"y": rows(c, s, "image", "box", "class", "score")},
    "ssd": lambda b, c, s: {"a": c[None], "b": s[None]},
    "plugin inputs": lambda b, c, s: {"a": c[None, :, None], "b": s.T[None]},
    "detr": lambda b, c, s: {
        "logits": np.log(np.hstack([s, 1 - s.sum(1, keepdims=True)]))[None],
        "pred_boxes": b[None] / 6000,
    },
    "deformable detr": lambda b, c, s: {
        "logits": np.log(s / (1 - s))[None],
        "boxes": b[None] / 6000,
    },
    "torchvision": lambda b, c, s: {"a": c, "b": s.argmax(1), "c": s.max(1)},
}


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_of_boxes_sees_loose_boxes_and_wrong_classes(layout, is_reversed):
    want = LAYOUTS[layout](*scene())
    want = dict(reversed(want.items())) if is_reversed else want
    clues = Clues(graph=None, judged=(), feed={}, values=want, runs=lambda: [want], run=None)
    task = next(filter(None, (Detection.find(clues, name, is_asked=False) for name in want)))

    def agreement(**changes):
        agreeing, count = task.compare(case(want, LAYOUTS[layout](*scene(**changes))))
        assert count == 24
        return agreeing / count

    assert agreement() == agreement(size=0.99) == 1
    assert agreement(size=0.92) == pytest.approx(2 / 3)
    assert agreement(label=2) == 0


def test_agreement_is_guarded():
    net = Net(runs=128, spread=1)
    x = net.linear(net.op("Relu", net.linear(net.input("x", TOKENS))))
    net.save(net.linear(net.op("Relu", x)))
    loose = quantize(metric="top1", max_drop=1).accuracy
    assert (len(Result().int8), loose.metric, loose.float_metric) == (3, loose.agreement.value, 1)
    allowed = (1 - loose.metric) / 3
    assert quantize(metric="top1", max_drop=allowed).accuracy.agreement.value >= 1 - allowed
    assert len(Result().int8) < 3


@pytest.mark.parametrize(
    ("metric", "words"), [("top1", r"\[batch, classes\]"), ("boxes", "YOLO"), ("top5", "cosine")]
)
def test_a_kind_that_does_not_fit_is_refused(metric, words):
    small_cnn()
    with pytest.raises(trtq.InputError, match=words):
        quantize(metric=metric, max_drop=0.1)


def test_boxes_cannot_be_guarded_on_samples_with_none():
    net = Net()
    boxes, scores = detector(net)
    net.save(net.op("Concat", boxes, net.op("Mul", scores, 1e-3), axis=1))
    assert quantize().accuracy.agreement is None
    with pytest.raises(trtq.InputError, match="finds nothing"):
        quantize(metric="boxes", max_drop=0.1)


def same_sign(want, got):
    return np.mean([(want[name] > 0) == (got[name] > 0) for name in want])


@pytest.mark.parametrize("as_file", [False, True])
def test_the_users_own_agreement(as_file):
    small_cnn()
    Path("m.py").write_text(
        "import numpy as np\n" + inspect.getsource(same_sign) + "agreement = same_sign"
    )
    accuracy = quantize(metric="m.py" if as_file else same_sign, max_drop=0.5).accuracy
    (want,), (got,) = run("model.onnx"), run("int8.onnx")
    assert (accuracy.agreement.kind, accuracy.float_metric) == ("custom", 1)
    assert accuracy.metric == pytest.approx(np.mean((want > 0) == (got > 0)))
