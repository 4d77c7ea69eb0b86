"""Quantize a reference model with a rival tool.

    python rival.py {ort,modelopt,nncf} {int8,fp8,int4} MODELS/<name> OUT.onnx [SETTING ...]

Every result is in a form that TensorRT takes: symmetric, with weights by channel and a float bias.

| Tool | With no setting | Settings |
|---|---|---|
| ort | Min-max, on compute operators only; for INT4 plain rounding | `percentile` |
| modelopt | Entropy; for INT4 awq_clip | `max`; `layers` only; an `fp32` remainder |
| nncf | With SmoothQuant for a transformer | `minmax`; `full` bias correction; `alpha=X` |

Any tool may get the model with its constants `folded`. NNCF's `alpha=-1` turns SmoothQuant off.
In FP8 ModelOpt's remainder is always FP32, since its FP16 makes MiniLM's outputs NaN.
"""

from __future__ import annotations

import copy
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

COMPUTE = ["Conv", "ConvTranspose", "Gemm", "MatMul"]
FLOAT_IN_TRANSFORMERS = [
    "Add",
    "Mul",
    "Div",
    "Sub",
    "ReduceMean",
    "Pow",
    "Sqrt",
    "Softmax",
    "Gather",
    "Erf",
]
FLOAT_IN_CONVNETS = ["GlobalAveragePool", "AveragePool", "ReduceMean"]
TRANSFORMERS = ("vit", "minilm", "distilgpt2")
BLOCK = 64  # as trtq's default


def feeds_of(data: dict[str, np.ndarray], batch: int) -> list[dict[str, np.ndarray]]:
    starts = range(0, len(next(iter(data.values()))) - batch + 1, batch)
    return [{name: values[i : i + batch] for name, values in data.items()} for i in starts]


def raise_opset(model: str) -> None:
    """The tools would write an invalid model below opset 13."""
    proto = onnx.load(model)
    if proto.opset_import[0].version < 13:
        onnx.save(onnx.version_converter.convert_version(proto, 17), model)


def fold_constants(model: str) -> None:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = f"{model}.folded.onnx"
    ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    os.replace(options.optimized_model_filepath, model)


def with_ort(
    model: str, feeds: list[dict[str, np.ndarray]], out: str, settings: Sequence[str]
) -> None:
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        left = iter(feeds)

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.left, None)

        def __len__(self) -> int:
            return len(feeds)

        def set_range(self, start_index: int, end_index: int) -> None:
            self.left = iter(feeds[start_index:end_index])

    options: dict[str, Any] = {
        "ActivationSymmetric": True,
        "WeightSymmetric": True,
        "QuantizeBias": False,
        "OpTypesToExcludeOutputQuantization": COMPUTE,
    }
    method = q.CalibrationMethod.MinMax
    if "percentile" in settings:  # a batch at a time, or it keeps every activation in memory
        method, options["CalibStridedMinMax"] = q.CalibrationMethod.Percentile, 1
    raise_opset(model)
    q.quantize_static(
        model,
        out,
        Reader(),
        per_channel=True,
        op_types_to_quantize=COMPUTE,
        calibrate_method=method,
        extra_options=options,
    )


def with_ort_int4(model: str, out: str) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(model, block_size=BLOCK, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, out)


def with_modelopt(
    model: str,
    format: str,
    data: dict[str, np.ndarray],
    batch: int,
    out: str,
    settings: Sequence[str],
) -> None:
    from modelopt.onnx.quantization import quantize

    shapes = ",".join(f"{k}:{'x'.join(map(str, (batch, *v.shape[1:])))}" for k, v in data.items())
    quantize(
        model,
        format,
        data,
        "awq_clip" if format == "int4" else "max" if "max" in settings else "entropy",
        block_size=BLOCK if format == "int4" else None,
        high_precision_dtype="fp32" if format == "fp8" or "fp32" in settings else "fp16",
        op_types_to_quantize=COMPUTE if "layers" in settings else None,
        calibration_shapes=shapes,
        calibration_eps=["cpu"],
        output_path=out,
        log_level="WARNING",
    )


def with_nncf(
    model: str,
    feeds: list[dict[str, np.ndarray]],
    out: str,
    settings: Sequence[str],
    is_transformer: bool,
) -> None:
    os.environ["NNCF_CI"] = "1"  # no telemetry
    import nncf
    from nncf.quantization import advanced_parameters as advanced
    from nncf.quantization import fake_quantize
    from nncf.quantization.range_estimator import RangeEstimatorParametersSet

    usual_range = fake_quantize.symmetric_range

    def signed_range(
        low: Any, high: Any, levels: int, config: Any, *rest: Any, **named: Any
    ) -> Any:
        """TensorRT takes no UINT8, and NNCF refuses that option for activations."""
        config = copy.copy(config)
        config.signedness_to_force = True
        return usual_range(low, high, levels, config, *rest, **named)

    fake_quantize.symmetric_range = signed_range
    alphas = [float(each[6:]) for each in settings if each.startswith("alpha=")]
    parameters = nncf.AdvancedQuantizationParameters(
        overflow_fix=nncf.OverflowFix.DISABLE,
        activations_quantization_params=advanced.QuantizationParameters(
            mode="symmetric", per_channel=False
        ),
        weights_quantization_params=advanced.QuantizationParameters(
            mode="symmetric", per_channel=True
        ),
        smooth_quant_alphas=advanced.AdvancedSmoothQuantParameters(matmul=(*alphas, 0.95)[0]),
    )
    if "minmax" in settings:
        parameters.activations_range_estimator_params = RangeEstimatorParametersSet.MINMAX
    floats = FLOAT_IN_TRANSFORMERS if is_transformer else FLOAT_IN_CONVNETS
    raise_opset(model)
    result = nncf.quantize(
        onnx.load(model),
        nncf.Dataset(feeds),
        preset=nncf.QuantizationPreset.PERFORMANCE,
        subset_size=len(feeds),
        fast_bias_correction="full" not in settings,
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
        ignored_scope=nncf.IgnoredScope(types=floats, validate=False),
        advanced_parameters=parameters,
    )
    onnx.save(result, out)


def main(tool: str, format: str, folder: Path, output: str, settings: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:  # ModelOpt rewrites its input in place
        model = shutil.copyfile(folder / "model.onnx", f"{scratch}/model.onnx")
        if "folded" in settings:
            fold_constants(model)
        if (tool, format) == ("ort", "int4"):
            return with_ort_int4(model, output)
        arrays = dict(np.load(folder / "calib.npz"))
        batch = {"unet": 2, "distilgpt2": 9}.get(folder.name, 8)
        if tool == "ort":
            return with_ort(model, feeds_of(arrays, batch), output, settings)
        if tool == "nncf":
            feeds = feeds_of(arrays, 2 if folder.name == "unet" else 1)
            return with_nncf(model, feeds, output, settings, folder.name in TRANSFORMERS)
        return with_modelopt(model, format, arrays, batch, output, settings)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4], sys.argv[5:])
