"""Score a quantized model against its float original on the evaluation arrays; prints JSON.

    python score.py MODELS/<name> QUANTIZED.onnx [COUNT]

The quantized model runs in ONNX Runtime on the CPU with every fusion off, so each Q/DQ node
means just what it says. This simulates INT8; it does not show FP16 overflow inside an engine.
`task_db` is the SQNR of what the task reads: class scores less their mean, tokens without their
padding, a detector's scores. `terms` has the metric's numerator and denominator for each sample.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from detections import YOLO_LEAST_SCORE, confident, matched_ious, suppressed


def copy_fp16_tensors(graph: onnx.GraphProto) -> None:
    """ONNX Runtime computes a chain of FP16 nodes in FP32, unless copies stand between them."""
    half = onnx.TensorProto.FLOAT16
    halves = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == half}
    nodes = []
    for original in graph.node:
        node = onnx.NodeProto.FromString(original.SerializeToString())
        nodes.append(node)
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                copy_fp16_tensors(attribute.g)
        for slot, name in enumerate(original.output):
            if name in halves and node.op_type not in ("Constant", "DequantizeLinear"):
                node.output[slot] = f"{name}~0"
                nodes.append(onnx.helper.make_node("Identity", [f"{name}~0"], [f"{name}~1"]))
                nodes.append(onnx.helper.make_node("Identity", [f"{name}~1"], [name]))
    del graph.node[:]
    graph.node.extend(nodes)


def open_session(path: Path, fuse: bool) -> ort.InferenceSession:
    """Without `fuse`, each node runs as written and FP16 is real."""
    options = ort.SessionOptions()
    options.log_severity_level = 3
    if fuse:
        return ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    copy_fp16_tensors(model.graph)
    return ort.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def run(path: Path, data: dict[str, np.ndarray], fuse: bool) -> np.ndarray:
    session = open_session(path, fuse)
    batch = session.get_inputs()[0].shape[0]
    batch = batch if isinstance(batch, int) and batch > 0 else 10
    starts = range(0, len(next(iter(data.values()))), batch)
    feeds = ({k: v[i : i + batch] for k, v in data.items()} for i in starts)
    return np.concatenate([session.run(None, feed)[0] for feed in feeds])


def as_read(name: str, data: dict[str, np.ndarray], output: np.ndarray) -> np.ndarray:
    if name == "yolo":
        return output[:, 4:]
    if name == "minilm":
        return output[data["attention_mask"] > 0]
    return output if name == "unet" else output - output.mean(-1, keepdims=True)


def metric_terms(
    folder: Path, data: dict[str, np.ndarray], got: np.ndarray, want: np.ndarray
) -> list[tuple[float, float]]:
    """Dice for the UNet, the cosine of pooled embeddings for MiniLM, the loss for a language model,
    F1 against the float model's boxes for YOLO, and otherwise top-1: against the float model's
    answers if there are no labels."""
    if folder.name == "yolo":
        return [_box_terms(*pair) for pair in zip(want, got, strict=True)]
    if folder.name == "minilm":
        a, b = ((y * data["attention_mask"][..., None]).sum(1) for y in (got, want))
        cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
        return [(each, 1) for each in cosines.tolist()]
    if "input_ids" in data:
        return [_loss_terms(*pair) for pair in zip(got, data["input_ids"], strict=True)]
    path = folder / "labels.npy"
    labels = np.load(path)[: len(got)] if path.exists() else want.argmax(1)
    if folder.name == "unet":
        pairs = zip(got > 0, labels, strict=True)
        return [(2 * int((a & b).sum()), int(a.sum() + b.sum())) for a, b in pairs]
    return [(each, 1) for each in (got.argmax(1) == labels).astype(int).tolist()]


def _box_terms(want: np.ndarray, got: np.ndarray) -> tuple[float, float]:
    found = [suppressed(confident(x[:4].T, x[4:].T, YOLO_LEAST_SCORE)) for x in (want, got)]
    return 2 * len(matched_ious(*found)), sum(map(len, found))


def _loss_terms(logits: np.ndarray, ids: np.ndarray) -> tuple[float, float]:
    logits = logits[:-1].astype(np.float64)
    logits -= logits.max(-1, keepdims=True)
    losses = np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), ids[1:]]
    return float(losses.sum()), len(losses)


def evaluation_arrays(folder: Path) -> dict[str, np.ndarray]:
    if not (folder / "eval").is_dir():
        return dict(np.load(folder / "eval.npz"))
    feeds = [dict(np.load(path)) for path in sorted((folder / "eval").glob("*.npz"))]
    return {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}


def score(folder: Path, quantized: Path, count: int | None = None) -> dict[str, object]:
    """On the first `count` samples."""
    data, saved = evaluation_arrays(folder), folder / "reference.npy"
    if not saved.exists():
        np.save(saved, run(folder / "model.onnx", data, fuse=True))
    data = {name: values[:count] for name, values in data.items()}
    want, got = np.load(saved)[:count], np.nan_to_num(run(quantized, data, fuse=False))
    wanted, gotten = (as_read(folder.name, data, each.astype(np.float32)) for each in (want, got))
    signal, noise = (np.square(x, dtype=np.float64).sum() for x in (wanted, gotten - wanted))
    return {
        "task_db": round(float(10 * np.log10(signal / noise)), 1),
        "terms": metric_terms(folder, data, got, want),
        "float_terms": metric_terms(folder, data, want, want),
    }


if __name__ == "__main__":
    print(json.dumps(score(Path(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:]))))
