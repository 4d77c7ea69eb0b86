"""Timing the candidates of `--tune` side by side, and telling a gain from noise."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from trtq.engine.on_gpu import bench_options
from trtq.engine.tensorrt.run.bench import time_engines
from trtq.options import BuildOptions
from trtq.results import Outcome, Timing

# Just above the 2.5% by which `bench` lets a stable engine's runs vary.
LEAST_NOISE = 0.03
_SHORTEST_MS = 1e-6  # a CUDA event can read 0 for an engine with no work


class Lead(NamedTuple):
    """Of one engine over another."""

    outcome: Outcome  # FASTER, WITHIN_NOISE or SLOWER
    speedup: float  # the geometric mean over the profiles
    noise: float


def require_runs(engine: Path, options: BuildOptions) -> None:
    """Run it briefly by itself, so that an engine that fails does not spoil the others' timing."""
    brief = replace(bench_options(options), warm_up=0, duration=0, iterations=1, layers=False)
    time_engines([engine], brief)


def race(engines: Sequence[Path], options: BuildOptions) -> dict[Path, list[Timing]]:
    """Each engine's timing in every profile, or in that of --useProfile."""
    timings = time_engines(engines, replace(bench_options(options), layers=False))
    return {path: [each for each in timings if each.engine == str(path)] for path in engines}


def lead_of(ours: Sequence[Timing], theirs: Sequence[Timing]) -> Lead:
    """An engine that is slower in any one profile is not faster."""
    noise = max(LEAST_NOISE, *(each.median_variation for each in (*ours, *theirs)))
    ratios = [
        max(other.median_ms, _SHORTEST_MS) / max(own.median_ms, _SHORTEST_MS)
        for own, other in zip(ours, theirs, strict=True)
    ]
    speedup = statistics.geometric_mean(ratios)
    if min(ratios) < 1 / (1 + noise):
        return Lead(Outcome.SLOWER, speedup, noise)
    return Lead(Outcome.FASTER if speedup > 1 + noise else Outcome.WITHIN_NOISE, speedup, noise)
