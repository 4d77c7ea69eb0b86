"""Tiny models with random weights, and their data, under the names that docs/tasks.md uses."""

import json
from pathlib import Path

import numpy as np
import onnxruntime as ort
from PIL import Image

from tests import token_models
from tests.nets import Net

PHOTOS, SIDE = 128, 32


def classifier():
    """The labels are the float model's own answers, but for every eighth."""
    net = Net(spread=3)
    x = net.block(net.block(net.input("image", ("batch", 3, SIDE, SIDE), net.normal(1)), 3))
    pooled = net.op("Flatten", net.op("GlobalAveragePool", x))
    net.save(net.op("MatMul", pooled, net.normal(16, 10), out="logits"), path="classifier.onnx")

    session, lines = ort.InferenceSession("classifier.onnx"), []
    for index, path in enumerate(_photos("photos")):
        pixels = np.asarray(Image.open(path)) / 255
        image = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        (logits,) = session.run(None, {"image": image.transpose(2, 0, 1)[None].astype(np.float32)})
        lines.append(f"{path.name},{(logits.argmax() + (index % 8 == 0)) % 10}\n")
    Path("labels.csv").write_text("".join(lines))


def detector():
    """YOLOv8's layout, with two fixed boxes. Half the frames label the second elsewhere."""
    net = Net(spread=3)
    boxes, logits = np.full((1, 4, 40), 4, np.float32), np.full((1, 2, 40), -12.0)
    boxes[0, :, 0], boxes[0, :, 1] = (8, 12, 8, 8), (24, 20, 4, 8)
    logits[0, 0, 0] = logits[0, 1, 1] = 1
    x = net.conv(net.block(net.input("images", (1, 3, SIDE, SIDE)), 3), 16, 2)
    pooled = net.op("Reshape", net.op("GlobalAveragePool", x), net.ints(1, 2, 1))
    scores = net.op("Sigmoid", net.op("Add", pooled, logits))
    net.save(net.op("Concat", boxes, scores, axis=1, out="output0"), path="detector.onnx")

    coco = {"images": [], "annotations": [], "categories": [{"id": 1}, {"id": 2}]}
    for index, path in enumerate(_photos("frames")):
        coco["images"].append({"id": index, "file_name": path.name})
        truths = {1: [4, 8, 8, 8], 2: [22, 16, 4, 8] if index % 2 else [0, 0, 4, 4]}
        for category, box in truths.items():
            coco["annotations"].append({"image_id": index, "category_id": category, "bbox": box})
    Path("instances.json").write_text(json.dumps(coco))


def text_models():
    token_models.save_encoder("encoder/model.onnx")
    decoder = Path(token_models.save_decoder())
    for folder in "encoder", "decoder":
        token_models.save_tokenizer(folder)
    decoder.rename("decoder/model.onnx")
    for name in "sentences.txt", "prompts.txt":
        Path(name).write_text("\n".join(token_models.sentences(100)))


def _photos(folder):
    """Each is one colour with some noise, so that resizing hardly changes the answer."""
    Path(folder).mkdir()
    random = np.random.default_rng(0)
    for index in range(PHOTOS):
        pixels = random.integers(0, 200, 3) + random.integers(0, 56, (SIDE, SIDE, 3))
        path = Path(folder, f"{index:03}.png")
        Image.fromarray(pixels.astype(np.uint8)).save(path)
        yield path
