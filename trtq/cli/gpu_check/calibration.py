"""Checks of calibrating on a GPU: with TensorRT's calibrator, and with ONNX Runtime's CUDA."""

from __future__ import annotations

import math
import struct
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import trtq
from trtq.cli.gpu_check import models
from trtq.cli.gpu_check.arithmetic import UNTIMED, measured_sqnr, share_of, shares_in
from trtq.cli.gpu_check.verdicts import Lacking, Missed, judge, needs_calibrator, needs_pycuda
from trtq.engine.tensorrt import api_differences, compat, cuda
from trtq.engine.tensorrt.implicit.batches import BatchStream
from trtq.engine.tensorrt.run.cuda_memory import Gpu
from trtq.system.threads import core_count

_TIMED_SAMPLES = 256, 3, 24, 24


def streaming() -> str:
    needs_pycuda()
    shape = (4, 3, 256, 256)
    feeds = [{"x": np.asfortranarray(models.noise(*shape, seed=seed))} for seed in range(8)]
    batches, gpu, unchanged = BatchStream(feeds, {"x": shape}, True), Gpu("this check"), 0
    for feed in feeds:
        (address,) = batches.next_batch(["x"]) or [0]
        with gpu.current():
            stream, seen = gpu.api.stream(), gpu.api.allocate_pinned(feed["x"].nbytes)
            gpu.api.download(seen, address, stream)
            stream.synchronize()
        unchanged += np.array_equal(seen.view(np.float32).reshape(shape), feed["x"])
    ended = batches.next_batch(["x"]) is None
    batches.close()
    return judge(ended and unchanged == len(feeds), f"{unchanged} of {len(feeds)} batches intact")


def calibrator() -> str:
    """As a user's own script would use it."""
    trt, backend = compat.load(needs_calibrator().name)
    model, logger = models.image_model(), trt.Logger()
    builder = trt.Builder(logger)
    network = builder.create_network(api_differences.network_flags(trt, backend, False))
    parser, config = trt.OnnxParser(network, logger), builder.create_builder_config()
    if not parser.parse_from_file(str(model)):
        raise Missed(f"the model does not parse: {parser.get_error(0).desc()}")
    config.set_flag(trt.BuilderFlag.INT8)
    with trtq.EntropyCalibrator(model, models.images(), cache="entropy.cache") as entropy:
        config.int8_calibrator = entropy
        if builder.build_serialized_network(network, config) is None:
            raise Missed("the model does not build with the calibrator")

    theirs, ours = _cached_clips(Path("entropy.cache")), _entropy_clips("cpu")
    ratios = [theirs[name] / ours[name] for name in ours.keys() & theirs.keys()]
    if len(ratios) < 3:
        raise Missed(f"TensorRT's cache has only {len(ratios)} of trtq's {len(ours)} tensors")
    # The histograms are binned differently, and trtq shares scales among some tensors.
    apart = math.expm1(np.median(np.abs(np.log(ratios))))
    return judge(apart < 0.25, f"{len(ratios)} thresholds, a median {apart:.0%} from trtq's")


def implicit() -> str:
    needs_calibrator()
    options: dict[str, Any] = {"implicit": True, "calib": models.images(), **UNTIMED}
    report = trtq.build(models.image_model(), "implicit.engine", int8=True, **options)
    sqnr_db, shares = measured_sqnr(report), shares_in(report)
    return judge(
        sqnr_db > 15 and shares is not None, f"{sqnr_db:.1f} dB; {share_of(shares, 'int8')}"
    )


def device_cuda() -> str:
    _needs_the_cuda_provider()
    on_cpu, on_gpu = _entropy_clips("cpu"), _entropy_clips("cuda")
    apart = max(abs(on_gpu[name] / clip - 1) for name, clip in on_cpu.items())
    return judge(apart <= 0.02, f"{len(on_cpu)} ranges, at most {apart:.1%} from the CPU's")


def device_speed() -> str:
    """A whole default run on each. So many samples that most give only their extremes."""
    _needs_the_cuda_provider()
    model, samples = models.wide_network(), models.noise(*_TIMED_SAMPLES)
    seconds, figures = {}, {}
    for device in "cuda", "cpu":  # so the GPU pays for any warming up
        start = time.perf_counter()
        options: dict[str, Any] = {"device": device, "cache": False}
        report = trtq.quantize(model, f"{device}.onnx", calib=samples, **options)
        seconds[device], figures[device] = time.perf_counter() - start, report.accuracy.sqnr_db or 0
    return judge(
        abs(figures["cuda"] - figures["cpu"]) <= 1,
        f"{seconds['cuda']:.1f} s for {figures['cuda']:.1f} dB; on {core_count()} cores "
        f"{seconds['cpu']:.1f} s for {figures['cpu']:.1f} dB",
    )


def _needs_the_cuda_provider() -> None:
    if cuda.gpu_name() is None:
        raise Lacking("no GPU")
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise Lacking("no onnxruntime-gpu")


def _cached_clips(table: Path) -> dict[str, float]:
    """After its header, each line of TensorRT's cache is a name and the bits of clip / 127."""
    entries = (line.rpartition(": ") for line in table.read_text().splitlines()[1:] if line)
    return {
        name: 127 * struct.unpack(">f", int(bits, 16).to_bytes(4, "big"))[0]
        for name, _, bits in entries
    }


def _entropy_clips(device: str) -> dict[str, float]:
    options: dict[str, Any] = {"method": "entropy", "fast": True, "device": device, "cache": False}
    report = trtq.quantize(models.image_model(), f"{device}.onnx", calib=models.images(), **options)
    return {each.tensor: each.clip for each in report.ranges}
