"""Quantize a reference model with a rival tool.

    python rival.py {ort,modelopt} {max,entropy} MODELS/<name> OUT.onnx

ModelOpt runs on its defaults (entropy is its default method). ONNX Runtime gets its best
settings for TensorRT: symmetric, per channel, compute operators only, float bias.
"""

from __future__ import annotations

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

COMPUTE = ["Conv", "ConvTranspose", "Gemm", "MatMul"]


def with_ort(model: str, method: str, data: dict[str, np.ndarray], batch: int, out: str) -> None:
    from onnxruntime import quantization as q

    proto = onnx.load(model)
    if proto.opset_import[0].version < 13:  # it would write an invalid model otherwise
        onnx.save(onnx.version_converter.convert_version(proto, 17), model)
    del proto
    starts = range(0, len(next(iter(data.values()))), batch)
    feeds = ({k: v[i : i + batch] for k, v in data.items()} for i in starts)

    class Reader(q.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    methods = {"max": q.CalibrationMethod.MinMax, "entropy": q.CalibrationMethod.Entropy}
    q.quantize_static(
        model,
        out,
        Reader(),
        per_channel=True,
        op_types_to_quantize=COMPUTE,
        calibrate_method=methods[method],
        extra_options={
            "ActivationSymmetric": True,
            "WeightSymmetric": True,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": COMPUTE,
        },
    )


def with_modelopt(
    model: str, method: str, data: dict[str, np.ndarray], batch: int, out: str
) -> None:
    from modelopt.onnx.quantization import quantize

    shapes = ",".join(f"{k}:{'x'.join(map(str, (batch, *v.shape[1:])))}" for k, v in data.items())
    quantize(
        model, "int8", data, method,
        calibration_shapes=shapes, calibration_eps=["cpu"], output_path=out, log_level="WARNING",
    )  # fmt: skip


if __name__ == "__main__":
    tool, chosen, folder, output = sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4]
    with tempfile.TemporaryDirectory() as scratch:  # ModelOpt rewrites its input in place
        copy = shutil.copyfile(folder / "model.onnx", f"{scratch}/model.onnx")
        arrays = dict(np.load(folder / "calib.npz"))
        rows = 2 if folder.name == "unet" else 8
        {"ort": with_ort, "modelopt": with_modelopt}[tool](copy, chosen, arrays, rows, output)
