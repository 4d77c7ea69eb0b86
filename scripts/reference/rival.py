"""Quantize a reference model with a rival tool.

    python rival.py {ort,modelopt} {int8,fp8,int4} MODELS/<name> OUT.onnx

ModelOpt runs on its defaults, which are entropy and, for INT4, awq_clip. In FP8 the rest of its
graph stays FP32, since its FP16 makes MiniLM's outputs NaN. ONNX Runtime gets its best settings for
TensorRT: min-max, symmetric, per channel, compute operators only, float bias; and for INT4 plain
symmetric rounding. It has no FP8 here.
"""

from __future__ import annotations

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

COMPUTE = ["Conv", "ConvTranspose", "Gemm", "MatMul"]
BLOCK = 64  # as trtq's default


def with_ort(model: str, data: dict[str, np.ndarray], batch: int, out: str) -> None:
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

    q.quantize_static(
        model,
        out,
        Reader(),
        per_channel=True,
        op_types_to_quantize=COMPUTE,
        calibrate_method=q.CalibrationMethod.MinMax,
        extra_options={
            "ActivationSymmetric": True,
            "WeightSymmetric": True,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": COMPUTE,
        },
    )


def with_ort_int4(model: str, out: str) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(model, block_size=BLOCK, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, out)


def with_modelopt(
    model: str, format: str, data: dict[str, np.ndarray], batch: int, out: str
) -> None:
    from modelopt.onnx.quantization import quantize

    shapes = ",".join(f"{k}:{'x'.join(map(str, (batch, *v.shape[1:])))}" for k, v in data.items())
    quantize(
        model,
        format,
        data,
        "awq_clip" if format == "int4" else "entropy",
        block_size=BLOCK if format == "int4" else None,
        high_precision_dtype="fp32" if format == "fp8" else "fp16",
        calibration_shapes=shapes,
        calibration_eps=["cpu"],
        output_path=out,
        log_level="WARNING",
    )


def main(tool: str, format: str, folder: Path, output: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:  # ModelOpt rewrites its input in place
        copy = shutil.copyfile(folder / "model.onnx", f"{scratch}/model.onnx")
        if (tool, format) == ("ort", "int4"):
            return with_ort_int4(copy, output)
        arrays, batch = dict(np.load(folder / "calib.npz")), 2 if folder.name == "unet" else 8
        if tool == "ort":
            return with_ort(copy, arrays, batch, output)
        return with_modelopt(copy, format, arrays, batch, output)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4])
