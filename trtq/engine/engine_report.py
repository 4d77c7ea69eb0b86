"""The report's account of the engine that was kept."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from trtq.engine import compiling, staleness
from trtq.engine.attempts import Built
from trtq.engine.tensorrt.compat import Backend
from trtq.engine.tensorrt.cuda import gpu_name
from trtq.pipeline import float_engine
from trtq.results import EngineInfo, Report
from trtq.targets.format_support import RTX_CARDS, RTX_DEFAULT_CARDS
from trtq.targets.releases import spelled


def with_the_engine(
    report: Report,
    built: Built,
    engine: Path,
    backend: Backend,
    *,
    precision: str,
    implicit: bool,
) -> Report:
    """`precision` is what was asked for."""
    compiled, report = built.compiled, replace(report, fallback=built.fallback)
    layers = compiling.as_compiled(report.layers, compiled)
    if implicit:
        layers = float_engine.as_implicit(layers, built.prepared)
    else:
        compiling.warn_of_overruled_layers(layers, backend)
    return replace(
        report,
        layers=layers,
        dla=replace(report.dla, refused=compiled.beyond_dla) if report.dla else None,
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
            tensors=compiled.tensors,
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
