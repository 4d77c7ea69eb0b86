"""Checks that time engines. They have the GPU to themselves, and share one folder."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import trtq
from trtq.cli.gpu_check import models
from trtq.cli.gpu_check.arithmetic import measured_sqnr, share_of, shares_in
from trtq.cli.gpu_check.verdicts import Lacking, Missed, judge, needs_backend
from trtq.engine.tensorrt.doctor import find_trtexec
from trtq.engine.tuning.race import lead_of
from trtq.results import Outcome

_BRIEF: dict[str, Any] = {"duration": 1}
_BATCH = 16
_LAYERS = ("stem", "first", "second", "up")


def int8_against_fp16(size: Sequence[int]) -> str:
    """The gain depends on the card, so it is reported and not judged."""
    needs_backend()
    batch, height, width = size
    shape = (batch, 3, height, width)
    report = build_wide_network(shape, baseline=True)
    if report.timing is None or report.baseline is None:
        raise Missed("\n".join(["the engines were not timed", *report.warnings]))
    int8, fp16, shares = report.timing, report.baseline, shares_in(report)
    macs = sum(layer.macs or 0 for layer in report.layers)
    steady = "steady" if int8.stable and fp16.stable else "unsteady"
    return judge(
        (shares or {}).get("int8", 0) > 0.5,
        f"INT8 {int8.median_ms:.3f} ms, FP16 {fp16.median_ms:.3f} ms: "
        f"{fp16.median_ms / int8.median_ms:.2f}x\n"
        f"{models.WIDE_DEPTH} convolutions of {models.WIDE_CHANNELS} channels on "
        f"{'x'.join(map(str, shape))}, {macs / 1e9:.1f} GMAC; {share_of(shares, 'int8')}\n"
        f"medians of {int8.iterations} and {fp16.iterations} runs, {steady}, "
        f"{'with' if int8.cuda_graph else 'without'} a CUDA graph",
    )


def build_wide_network(shape: tuple[int, ...], *, baseline: bool) -> trtq.Report:
    """It is calibrated on small inputs, which keeps the CPU's part short, and built for `shape`."""
    model = models.wide_network()
    trtq.calibrate(model, calib=models.noise(16, 3, 8, 8), fast=True)
    options: dict[str, Any] = {"baseline": baseline, "shapes": {"x": shape}, **_BRIEF}
    return trtq.build(model, "wide.engine", int8=True, **options)


def per_token_scales() -> str:
    """Their cost depends on the card, so it is reported. They must run in INT8, and gain."""
    needs_backend()
    model, samples = models.feed_forward(), models.noise(16, 16, models.TOKEN_WIDTH) ** 3
    options: dict[str, Any] = {"calib": samples, "dims": "tokens=16:1024:1024", "include": "MatMul"}
    options |= {"int8": True, "min_sqnr": 0, "cache": False, **_BRIEF}
    ours = trtq.build(model, "per-token.engine", baseline=True, **options)
    static = trtq.build(model, "static.engine", static_scales=True, **options)
    if ours.timing is None or ours.baseline is None or static.timing is None:
        raise Missed("\n".join(["the engines were not timed", *ours.warnings]))
    shares, ours_db, static_db = shares_in(ours), measured_sqnr(ours), measured_sqnr(static)
    return judge(
        (shares is None or shares.get("int8", 0) > 0.9) and ours_db > static_db,
        f"per token and rotated {ours.timing.median_ms:.3f} ms at {ours_db:.1f} dB, static "
        f"{static.timing.median_ms:.3f} ms at {static_db:.1f} dB, FP16 "
        f"{ours.baseline.median_ms:.3f} ms; {share_of(shares, 'int8')}",
    )


def settled_kernels() -> str:
    """A CUDA graph keeps the kernels of the first run. TensorRT-RTX must not have faster ones by
    the end of a long warm-up."""
    engine = _dynamic_engine()
    (early,) = trtq.benchmark(engine, warm_up=0, **_BRIEF)
    (late,) = trtq.benchmark(engine, warm_up=3000, cuda_graph=False, **_BRIEF)
    return judge(
        early.median_ms <= late.median_ms or _are_alike(early.median_ms, late.median_ms),
        f"a dynamic engine takes {early.median_ms:.3f} ms at once, "
        f"{'with' if early.cuda_graph else 'without'} a CUDA graph, and {late.median_ms:.3f} ms "
        "after 3 s without one",
    )


def timing_noise() -> str:
    """--tune must not prefer an engine to its own copy."""
    engine = _dynamic_engine()
    ours, twin = trtq.benchmark(engine, shutil.copy(engine, "twin.engine"), **_BRIEF)
    lead = lead_of([ours], [twin])
    return judge(
        lead.outcome is Outcome.WITHIN_NOISE,
        f"an engine and its copy differ by {abs(lead.speedup - 1):.1%}, and --tune allows "
        f"{lead.noise:.1%}; single runs vary by {ours.variation:.1%}, and their median by "
        f"{ours.median_variation:.1%}",
    )


def bench() -> str:
    """Without a CUDA graph the time is mostly that of launching, so it is not judged."""
    backend, trtexec = needs_backend(), find_trtexec()
    if not trtexec or backend.name == "rtx":
        raise Lacking("no trtexec")
    engine, times = _dynamic_engine(), []
    for cuda_graph in (True, False):
        (ours,) = trtq.benchmark(engine, cuda_graph=cuda_graph, **_BRIEF)
        command = [trtexec, f"--loadEngine={engine}", "--noDataTransfers", "--useSpinWait"]
        command += ["--duration=1", f"--shapes=x:{'x'.join(map(str, ours.shapes['x']))}"]
        if ours.cuda_graph:
            command.append("--useCudaGraph")
        elif not backend.has_precision_flags:
            command.append("--noCudaGraph")
        times.append((ours.median_ms, _trtexec_median(command)))
    return judge(
        _are_alike(*times[0]),
        "trtq measures {:.3f} ms, and trtexec {:.3f} ms; ".format(*times[0])
        + "with no CUDA graph, {:.3f} and {:.3f} ms".format(*times[1]),
    )


def layers() -> str:
    """The profiler slows a small engine, so its sum is only held to the latency's magnitude."""
    (timing,) = trtq.benchmark(_dynamic_engine(), layers=True, cuda_graph=False, **_BRIEF)
    total = sum(layer.median_ms for layer in timing.layers)
    timed = {node for layer in timing.layers for node in layer.nodes}
    missing = [name for name in _LAYERS if name not in timed]
    return judge(
        not missing and timing.median_ms / 2 <= total <= timing.median_ms * 5,
        f"{len(timing.layers)} layers take {total:.3f} ms, and the engine {timing.median_ms:.3f} "
        f"ms; they name {len(_LAYERS) - len(missing)} of the model's {len(_LAYERS)}"
        + (f"\nnot named: {', '.join(missing)}" if missing else ""),
    )


def tune() -> str:
    """Which candidate wins depends on the card, so that is reported and not judged."""
    needs_backend()
    model = models.image_model()
    options: dict[str, Any] = {"int8": True, "tune": True, "duration": 0.5}
    options |= {"calib": models.images(), "cache_dir": "tune-cache"}
    report = trtq.build(model, "tuned.engine", **options)
    if report.tuning is None:
        raise Missed("\n".join(["the candidates were not timed", *report.warnings]))
    candidates, again = report.tuning.candidates, trtq.build(model, "tuned.engine", **options)
    timed = [f"{each.name}: {each.median_ms[0]:.3f} ms" for each in candidates if each.median_ms]
    failed = [f"{x.name}: {x.reason}" for x in candidates if x.outcome is Outcome.FAILED]
    is_reused = again.tuning is not None and again.tuning.reused
    summary = (
        f"{len(timed)} of {len(candidates)} candidates timed; kept {report.tuning.kept}, at "
        f"{measured_sqnr(report):.1f} dB; {'reused' if is_reused else 'not reused'} next time"
    )
    return judge(len(timed) > 1 and not failed and is_reused, "\n".join([summary, *timed, *failed]))


def _dynamic_engine() -> Path:
    """Built by the first check that asks for it."""
    needs_backend()
    engine = Path("dynamic.engine")
    if not engine.exists():
        options: dict[str, Any] = {"calib": models.images(), "fast": True, "skip_inference": True}
        dims = f"n=1:{_BATCH}:{2 * _BATCH}"
        trtq.build(models.image_model("n"), engine, int8=True, dims=dims, **options)
    return engine


def _are_alike(ours_ms: float, theirs_ms: float) -> bool:
    return abs(ours_ms - theirs_ms) <= max(0.2 * theirs_ms, 0.02)


def _trtexec_median(command: Sequence[str]) -> float:
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=30)
    if done.returncode and "deserializ" in (done.stdout + done.stderr).lower():
        raise Lacking(f"{command[0]} is from another TensorRT than the Python package")
    found = re.search(r"GPU Compute Time: .*median = ([\d.e-]+) ms", done.stdout)
    if not found:
        raise Missed(f"trtexec printed no time:\n{done.stdout}{done.stderr}")
    return float(found[1])
