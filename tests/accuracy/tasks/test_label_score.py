"""The real metric against labels, and `compare` as a gate."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trtq
from tests.nets import Net, Result, quantize, run
from trtq.cli.main import main


def classifier(closeness=1.0):
    """With the float model's own answers as labels, but for a quarter."""
    net = Net(runs=64)
    weight = net.normal(32, 1) + net.normal(32, 10) / closeness
    net.save(net.op("MatMul", net.input("x", (1, 32)), weight, name="head", out="logits"))
    labels = run("model.onnx")[0].argmax(1)
    labels[:16] = (labels[:16] + 1) % 10
    Path("labels.txt").write_text("\n".join(map(str, labels)))
    return labels


def test_top1_is_of_every_sample_and_has_its_sampling_error():
    labels = classifier(closeness=30)
    score = quantize(labels="labels.txt", include="head", min_sqnr=0, max_drop=1).accuracy.task
    before, after = (run(each)[0].argmax(1) == labels for each in ("model.onnx", "int8.onnx"))
    assert (score.name, score.count, score.float) == ("top1", 64, 0.75)
    assert score.quantized == after.mean() < 0.75
    assert score.standard_error == pytest.approx(after.std(ddof=1) / 8)
    assert score.error_of_change == pytest.approx((after * 1.0 - before).std(ddof=1) / 8)


def test_the_guard_holds_the_labelled_score():
    classifier(closeness=100)
    with pytest.raises(trtq.CheckError, match=r"the metric falls from 0\.75"):
        quantize(labels="labels.txt", include="head", min_sqnr=0, max_drop=0.02)
    accuracy = quantize(labels="labels.txt", min_sqnr=0, max_drop=0.02).accuracy
    assert accuracy.metric == accuracy.task.quantized >= 0.73 and Result().int8 == []


def test_other_labels_are_not_answered_from_the_cache():
    labels = classifier()
    assert quantize(labels="labels.txt").accuracy.task.float == 0.75
    labels[:32] = (run("model.onnx")[0].argmax(1)[:32] + 1) % 10
    Path("labels.txt").write_text("\n".join(map(str, labels)))
    assert quantize(labels="labels.txt").accuracy.task.float == 0.5


def test_labels_that_cannot_be_scored_are_refused():
    classifier()
    quantize()
    with pytest.raises(trtq.InputError, match="needs the samples"):
        quantize(calib=None, labels="labels.txt")
    with pytest.raises(trtq.InputError, match="no output of the model is known"):
        quantize(labels="labels.txt", metric="raw")
    Path("labels.txt").write_text("10\n" * 64)
    with pytest.raises(trtq.InputError, match="has 10 classes"):
        quantize(labels="labels.txt")


def test_compare_exits_1_on_a_missed_goal_and_still_reports():
    classifier(closeness=100)
    quantize(include="head", min_sqnr=-20, metric="top1", max_drop=1)
    compare = ["compare", "model.onnx", "int8.onnx", "--data", "calib.npz"]
    assert main(compare) == main([*compare, "--min-sqnr", "-20"]) == 0
    for goal in (
        "--min-sqnr 40",
        "--metric top1 --max-drop 0.01",
        "--labels labels.txt --max-drop 0",
    ):
        assert main([*compare, *goal.split(), "--report", "r.json"]) == 1
        assert json.loads(Path("r.json").read_text())["missed"]


def detector(category_ids):
    """It always finds the same two boxes in its 64x64 input, and an image decides their scores."""
    net = Net()
    rows = np.zeros((1, 6, 40), np.float32)
    rows[0, :4] = 10
    rows[0, :4, 0], rows[0, :4, 1] = (16, 24, 16, 8), (48, 40, 8, 12)
    logits = np.full((1, 2, 40), -12.0)
    logits[0, 0, 0] = logits[0, 1, 1] = 2
    pooled = net.op("GlobalAveragePool", net.conv(net.input("x", (1, 3, 64, 64)), 3, 2))
    scores = net.op("Sigmoid", net.op("Add", net.op("Reshape", pooled, net.ints(1, 2, 1)), logits))
    net.save(net.op("Concat", rows[:, :4], scores, axis=1))

    Path("images").mkdir()
    images, annotations = [], []
    for index in range(12):  # letterboxed to 64x32, 16 from the top
        pixels = net.rng.integers(0, 255, (128, 256, 3), np.uint8)
        Image.fromarray(pixels).save(f"images/{index}.png")
        images.append({"id": index, "file_name": f"{index}.png"})
        second = [176, 72, 32, 48] if index % 2 else [0, 0, 9, 9]
        for box, category in zip(([32, 16, 64, 32], second), category_ids, strict=True):
            annotations.append({"image_id": index, "category_id": category, "bbox": box})
    categories = [{"id": each} for each in category_ids]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    Path("coco.json").write_text(json.dumps(coco))


@pytest.mark.parametrize("category_ids", [(0, 1), (1, 2), (3, 17)])
def test_map_is_in_the_original_images_pixels(category_ids, capfd):
    detector(category_ids)
    score = quantize(calib="images", preprocess="yolo", labels="coco.json").accuracy.task
    assert (score.name, score.count) == ("mAP", 12)
    assert 0.6 < score.float < 0.9 and score.quantized == pytest.approx(score.float, abs=0.1)
    assert 0 < score.standard_error < 0.3 and "DONE" not in capfd.readouterr().out
    stretched = quantize(calib="images", preprocess="unit", labels="coco.json")
    assert stretched.accuracy.task.float < 0.1
