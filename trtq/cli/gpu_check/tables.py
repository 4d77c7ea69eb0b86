"""Checks of INT8 from a float model and its table, on the GPU and on DLA."""

from __future__ import annotations

from typing import Any

import trtq
from trtq.cli.gpu_check import models
from trtq.cli.gpu_check.arithmetic import UNTIMED, measured_sqnr
from trtq.cli.gpu_check.verdicts import Lacking, judge, needs_backend

_MOST_BELOW_DB = 3.0  # the simulation rounds every tensor that TensorRT may, so it should be lower


def on_the_gpu() -> str:
    return judge(*_against_its_simulation(_build(as_table=True), as_table=True))


def on_dla() -> str:
    """Also whether TensorRT leaves to the GPU the very nodes that trtq's rules do."""
    try:
        report = _build(use_dla_core=0, allow_gpu_fallback=True)
    except trtq.MachineError:
        raise Lacking("no DLA that this TensorRT can use") from None
    assert report.dla is not None
    agrees, figures = _against_its_simulation(report, dla=True)
    ours, its = sorted(report.dla.gpu_nodes), sorted(report.dla.refused or ())
    return judge(agrees and ours == its, f"{figures}; on the GPU by trtq {ours}, by TensorRT {its}")


def _build(**options: Any) -> trtq.Report:
    backend = needs_backend()
    if not backend.has_calibrator:
        raise Lacking(f"{backend} reads no table")
    model, samples = models.image_model(), models.images()
    return trtq.build(model, "table.engine", int8=True, calib=samples, **UNTIMED, **options)


def _against_its_simulation(built: trtq.Report, **options: Any) -> tuple[bool, str]:
    """The simulation's figure is in the cache."""
    simulated = trtq.quantize(built.model, "table.onnx", target=built.target, **options)
    expected_db, sqnr_db = simulated.accuracy.sqnr_db or 0.0, measured_sqnr(built)
    figures = f"{sqnr_db:.1f} dB against the float model, and {expected_db:.1f} as simulated"
    return sqnr_db > expected_db - _MOST_BELOW_DB, figures
