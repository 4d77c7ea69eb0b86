"""Checks that an engine computes what trtq simulates, and of what TensorRT takes on this card."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import trtq
from trtq.cli.gpu_check import models
from trtq.cli.gpu_check.verdicts import Lacking, Missed, judge, needs_backend, needs_format
from trtq.engine.tensorrt import compat, lean
from trtq.engine.tensorrt.build.builder import BuildRequest, Compiled, build_engine
from trtq.graph.signature import Array

UNTIMED: dict[str, Any] = {"warm_up": 0, "duration": 0, "iterations": 1}
# Less than exact, since a value on a rounding boundary may go either way.
_LEAST_AGREEMENT_DB = 25
# NVIDIA's guide fuses 32 to 256 in steps of 16, and TensorRT-RTX any size up to 256.
_HEAD_SIZES, _SURE_HEAD_SIZE = (16, 40, 64, 72), 64
_ENGINE = Path("checked.engine")


def int8() -> str:
    needs_backend()
    return _against_its_simulation("int8", models.image_model(), models.images())


def fp8() -> str:
    """FP8 has no kernel for this stem or ConvTranspose, so they must get what the card takes."""
    needs_format("fp8")
    return _against_its_simulation("fp8", models.image_model(), models.images())


def int4() -> str:
    needs_format("int4")
    return _against_its_simulation("int4", models.two_products(), models.noise(64, 8, 256))


def clamp() -> str:
    """After a shift, a Q's clamp at -128 stands for a Relu. One at -127 would cost a few dB, and
    still agree with its simulation, so this is exact."""
    backend = needs_backend()
    compiled = build_as_written(models.clamps(in_fp16=backend.strongly_typed), backend, "int8")
    values = np.resize(np.arange(-200, 201), (256, 32))
    image = values.reshape(1, 32, 16, 16)
    with trtq.Engine(_ENGINE) as engine:
        outputs = engine({"x": image, "v": values})
    unclamped = {"from_input": image, "from_conv": 2 * image, "from_gemm": 2 * values}
    wrong = sum(
        np.count_nonzero(outputs[name] != np.clip(each, -128, 127))
        for name, each in unclamped.items()
    )
    ends = [f"{outputs[name].min():g} to {outputs[name].max():g}" for name in unclamped]
    return judge(
        not wrong,
        f"codes run from {ends[0]} at an input, {ends[1]} after a Conv and {ends[2]} after a Gemm; "
        f"{wrong} values are wrong; {share_of(compiled.mac_share, 'int8')}",
    )


def fp8_with_int8() -> str:
    """Whether they may share a network depends on the card, so a refusal is not a failure."""
    backend = needs_format("fp8")
    model = models.quantized_convolutions(["int8", "fp8"])
    try:
        compiled = build_as_written(model, backend, "fp8")
    except trtq.BuildError as error:
        return f"refused: {error.problem}"
    return _as_simulated(model, compiled, "fp8", "int8")


def dla_with_pairs() -> str:
    """Whether DLA takes pairs where trtq puts them for a GPU. A refusal is not a failure."""
    backend = needs_backend()
    if backend.name == "rtx" or not backend.dla_is_strongly_typed:
        raise Lacking(f"{backend} has no Q/DQ on DLA")
    model = models.quantized_convolutions(["int8", "int8"])
    try:
        compiled = build_as_written(model, backend, "int8", fp16=True, use_dla_core=0)
    except trtq.MachineError:
        raise Lacking(f"no DLA that {backend} can use") from None
    except trtq.BuildError as error:
        return f"refused: {error.problem}"
    return _as_simulated(model, compiled, "int8")


def fp8_attention() -> str:
    """A block is fused if one of the engine's layers holds both of its products."""
    build_as_written(models.fp8_attention(_HEAD_SIZES), needs_format("fp8"), "fp8")
    (timing,) = trtq.benchmark(_ENGINE, layers=True, **UNTIMED)
    fused = [
        size
        for size in _HEAD_SIZES
        if any({f"scores{size}", f"mix{size}"} <= set(layer.nodes) for layer in timing.layers)
    ]
    return judge(
        _SURE_HEAD_SIZE in fused,
        f"of the head sizes {list(_HEAD_SIZES)}, {fused} fuse, at {models.ATTENTION_TOKENS} tokens",
    )


def version_compatible() -> str:
    backend = needs_backend()
    if backend.name == "rtx" or backend.is_before(8, 6):
        raise Lacking(f"{backend} has no version-compatible engines")
    if lean.lean_runtime_problem():
        raise Lacking("no lean runtime")
    options: dict[str, Any] = {"calib": models.images(), "version_compatible": True, **UNTIMED}
    sqnr_db = measured_sqnr(trtq.build(models.image_model(), _ENGINE, fp16=True, **options))
    return judge(sqnr_db > _LEAST_AGREEMENT_DB, f"{sqnr_db:.1f} dB against the float model")


def build_as_written(model: Path, backend: compat.Backend, format: str, **options: Any) -> Compiled:
    """Past trtq's checks, rewrites and fallbacks, since the question is for TensorRT itself."""
    request = BuildRequest(
        onnx=model,
        output=_ENGINE,
        backend=backend,
        profiles=(),
        options=trtq.BuildOptions(**options),
        precision=format,
        formats=(format,),
    )
    return build_engine(request)


def measured_sqnr(report: trtq.Report) -> float:
    if report.accuracy.measured_with != "engine" or report.accuracy.sqnr_db is None:
        raise Missed("\n".join(["the build did not run its engine", *report.warnings]))
    return report.accuracy.sqnr_db


def shares_in(report: trtq.Report) -> dict[str, float] | None:
    return report.engine.mac_share if report.engine else None


def share_of(shares: dict[str, float] | None, format: str) -> str:
    if shares is None:
        return f"the {format.upper()} share is unknown"
    return f"{shares.get(format, 0):.1%} of MACs in {format.upper()}"


def _against_its_simulation(format: str, model: Path, samples: Array) -> str:
    written = Path(f"{format}.onnx")
    options: dict[str, Any] = {format: True, "calib": samples, "min_sqnr": 10, **UNTIMED}
    report = trtq.build(model, _ENGINE, save_onnx=written, **options)
    agreement_db, shares = _agreement_db(written, samples), shares_in(report)
    fallback = f"\nTensorRT took it only with {report.fallback}" if report.fallback else ""
    return judge(
        agreement_db > _LEAST_AGREEMENT_DB and (shares or {}).get(format, 0) > 0.5,
        f"{agreement_db:.1f} dB against its simulation, {measured_sqnr(report):.1f} dB against "
        f"the float model; {share_of(shares, format)}{fallback}",
    )


def _as_simulated(model: Path, compiled: Compiled, *formats: str) -> str:
    agreement_db = _agreement_db(model, models.images())
    shares = ", ".join(share_of(compiled.mac_share, format) for format in formats)
    return judge(
        agreement_db > _LEAST_AGREEMENT_DB,
        f"builds; {agreement_db:.1f} dB against its simulation; {shares}",
    )


def _agreement_db(model: Path, samples: Array) -> float:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    signal = noise = 0.0
    with trtq.Engine(_ENGINE) as engine:
        for sample in samples:
            (simulated,) = session.run(None, {"x": sample[None]})
            signal += np.square(simulated, dtype=np.float64).sum()
            noise += np.square(engine({"x": sample[None]})["y"] - simulated, dtype=np.float64).sum()
    return 10 * math.log10(signal / noise) if noise else math.inf
