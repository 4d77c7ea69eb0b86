"""Score a quantized model against its float original on the evaluation arrays; prints JSON.

    python score.py MODELS/<name> QUANTIZED.onnx

The quantized model runs in ONNX Runtime on the CPU with every fusion off, so each Q/DQ node
means just what it says. This simulates INT8; it does not show FP16 overflow inside an engine.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort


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


def task_metric(
    folder: Path, data: dict[str, np.ndarray], got: np.ndarray, want: np.ndarray
) -> float:
    """Dice for the UNet, cosine of pooled embeddings for MiniLM, perplexity for SmolLM2, otherwise
    top-1: against the float model's answers if there are no labels."""
    if folder.name == "smollm2":
        logits = got[:, :-1].astype(np.float64)
        logits -= logits.max(-1, keepdims=True)
        chosen = np.take_along_axis(logits, data["input_ids"][:, 1:, None], -1)[..., 0]
        return float(np.exp(np.mean(np.log(np.exp(logits).sum(-1)) - chosen)))
    if folder.name == "minilm":
        a, b = ((y * data["attention_mask"][..., None]).sum(1) for y in (got, want))
        return float(
            np.mean((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))
        )
    labels = np.load(folder / "labels.npy") if (folder / "labels.npy").exists() else want.argmax(1)
    if folder.name == "unet":
        return float(2 * ((got > 0) & labels).sum() / ((got > 0).sum() + labels.sum()))
    return float(np.mean(got.argmax(1) == labels))


def evaluation_arrays(folder: Path) -> dict[str, np.ndarray]:
    if not (folder / "eval").is_dir():
        return dict(np.load(folder / "eval.npz"))
    feeds = [dict(np.load(path)) for path in sorted((folder / "eval").glob("*.npz"))]
    return {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}


def score(folder: Path, quantized: Path) -> dict[str, float]:
    data, saved = evaluation_arrays(folder), folder / "reference.npy"
    if not saved.exists():
        np.save(saved, run(folder / "model.onnx", data, fuse=True))
    want, got = np.load(saved).astype(np.float64), run(quantized, data, fuse=False)
    return {
        "sqnr_db": round(float(10 * np.log10((want**2).sum() / ((got - want) ** 2).sum())), 1),
        "metric": round(task_metric(folder, data, got, want), 4),
        "float_metric": round(task_metric(folder, data, want, want), 4),
    }


if __name__ == "__main__":
    print(json.dumps(score(Path(sys.argv[1]), Path(sys.argv[2]))))
