"""The report's account of the engine that was kept."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from trtq.engine import compiling, staleness
from trtq.engine.attempts import Shipped
from trtq.engine.tensorrt.compat import Backend
from trtq.engine.tensorrt.cuda import gpu_name
from trtq.pipeline import describe, float_engine
from trtq.pipeline.model import Model
from trtq.pipeline.request import Request
from trtq.results import EngineInfo, Report, Tuning
from trtq.targets.format_support import RTX_CARDS, RTX_DEFAULT_CARDS
from trtq.targets.releases import spelled


def as_shipped(
    usual: Report, model: Model, request: Request, shipped: Shipped, tuning: Tuning | None
) -> Report:
    """`usual` is of the model before any fallback or tuning."""
    report = describe.describe(model, request, shipped.prepared)
    calibration, fingerprint = report.calibration, usual.fingerprint
    if calibration and usual.calibration:
        calibration = replace(
            calibration,
            cache_entry=usual.calibration.cache_entry,
            cache_entry_bytes=usual.calibration.cache_entry_bytes,
        )
    if tuning and tuning.changes_the_plan:
        fingerprint = fingerprint | {"kept": staleness.graph_digest(shipped.prepared.graph)}
    return replace(
        report,
        calibration=calibration,
        fallback=shipped.fallback,
        tuning=tuning,
        fingerprint=fingerprint,
    )


def with_the_engine(
    report: Report,
    shipped: Shipped,
    engine: Path,
    backend: Backend,
    *,
    precision: str,
    implicit: bool,
) -> Report:
    """`precision` is what was asked for."""
    compiled = shipped.compiled
    layers = compiling.as_compiled(report.layers, compiled)
    if implicit:
        layers = float_engine.as_implicit(layers, shipped.prepared)
    else:
        compiling.warn_of_overruled_layers(layers, backend)
    return replace(
        report,
        layers=layers,
        output_bytes=engine.stat().st_size,
        engine=EngineInfo(
            backend=backend.name,
            version=backend.version,
            gpu=gpu_name(),
            precision=report.tuning.winner.precision if report.tuning else precision,
            int8_mac_share=compiled.int8_mac_share,
            mac_share=compiled.mac_share,
            compute_capabilities=compiled.capabilities,
            cards=_cards(compiled.capabilities, backend),
            reformatted=compiled.reformatted,
            warnings=compiled.warnings,
        ),
        fingerprint=report.fingerprint | staleness.engine_keys(engine, report),
    )


def _cards(capabilities: tuple[str, ...], backend: Backend) -> str | None:
    """Mainline builds for the GPU that it runs on."""
    if capabilities:
        named = [
            f"{spelled(number)} ({cards})"
            for number, cards in RTX_CARDS.items()
            if spelled(number) in capabilities
        ]
        return f"compute capability {', '.join(named)}"
    return RTX_DEFAULT_CARDS if backend.name == "rtx" and gpu_name() is None else None
