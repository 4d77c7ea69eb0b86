"""What only a GPU can show. scripts/gpu-check runs these, in a scratch folder that they share.

Each returns what it measured, or raises `Lacking` if a part is missing or `Missed` if it fails.
"""

from __future__ import annotations

import math
import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import trtq
from trtq.engine.tensorrt import compat, cuda
from trtq.engine.tensorrt.doctor import find_trtexec
from trtq.engine.tensorrt.implicit.batches import BatchStream
from trtq.engine.tensorrt.run.cuda_memory import Buffer, Gpu
from trtq.graph.signature import Array, Feed
from trtq.graph.source import open_model
from trtq.options import DataOptions
from trtq.options.shapes import format_shapes
from trtq.report.tuning import tuning_rows
from trtq.results import Outcome
from trtq.samples.loading import open_samples
from trtq.store.report_file import read_report, report_beside
from trtq.store.table import read_table
from trtq.targets.format_support import SUPPORT

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
MODEL, IMAGES = EXAMPLES / "unet.onnx", EXAMPLES / "images"
ENGINE, QUANTIZED = Path("unet.engine"), Path("unet.int8.onnx")
# Wide 3x3 convolutions, so that the time goes to arithmetic and not to launches or memory.
_CHANNELS, _DEPTH = 256, 12


class Lacking(Exception):
    """The machine lacks something that the check needs."""


class Missed(Exception):
    """The check ran, and what it measured is wrong."""


def copies() -> str:
    _require_gpu()
    gpu, values = Gpu("this check"), _random(1 << 20)
    with gpu.current():
        stream, buffer = gpu.api.stream(), Buffer(gpu)
        buffer.reserve(values.nbytes)
        pinned = buffer.view(values.dtype, values.shape)
        pinned[:] = values
        buffer.upload(stream)
        stream.synchronize()
        pinned[:] = 0
        buffer.download(stream)
        stream.synchronize()
    differing = np.count_nonzero(pinned != values)
    return _judge(
        not differing, f"{differing} of {values.size} values changed, through {gpu.api.library}"
    )


def streaming() -> str:
    _require_pycuda()
    shape = (4, 3, 256, 256)
    feeds = [{"x": np.asfortranarray(_random(*shape, seed=seed))} for seed in range(8)]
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
    return _judge(ended and unchanged == len(feeds), f"{unchanged} of {len(feeds)} batches intact")


def calibrator() -> str:
    trt, backend = compat.load(_require_calibrator().name)
    logger = trt.Logger()
    builder = trt.Builder(logger)
    network = builder.create_network(compat.network_flags(trt, backend, strongly_typed=False))
    parser, config = trt.OnnxParser(network, logger), builder.create_builder_config()
    if not parser.parse_from_file(str(MODEL)):
        raise Missed(f"the example does not parse: {parser.get_error(0).desc()}")
    config.set_flag(trt.BuilderFlag.INT8)
    (spec,) = open_model(MODEL).inputs
    with open_samples(IMAGES, [spec], DataOptions(preprocess="unit")) as samples:
        shapes = {spec.name: samples[0][spec.name].shape}
    network.get_input(0).shape = shapes[spec.name]
    with trtq.EntropyCalibrator(MODEL, IMAGES, cache="unet.cache", shapes=shapes) as entropy:
        config.int8_calibrator = entropy
        if builder.build_serialized_network(network, config) is None:
            raise Missed("the example does not build with the calibrator")

    theirs, ours = read_table("unet.cache"), _entropy_clips("cpu")
    ratios = [127 * theirs[name] / ours[name] for name in ours.keys() & theirs.keys()]
    if len(ratios) < 3:
        raise Missed(f"TensorRT's cache has only {len(ratios)} of trtq's {len(ours)} tensors")
    # The histograms are binned differently, and trtq shares scales among some tensors.
    apart = math.expm1(np.median(np.abs(np.log(ratios))))
    return _judge(apart < 0.25, f"{len(ratios)} thresholds, a median {apart:.0%} from trtq's")


def implicit() -> str:
    _require_calibrator()
    report = trtq.build(MODEL, "implicit.engine", int8=True, implicit=True, calib=IMAGES)
    sqnr_db, share = _measured_sqnr(report), _share(report)
    return _judge(sqnr_db > 15 and share is not None, f"{sqnr_db:.1f} dB; {_in_int8(share)}")


def engine() -> str:
    report = _build_example()
    with open_samples(IMAGES, open_model(MODEL).inputs, DataOptions(preprocess="unit")) as samples:
        agreement_db = _agreement_db(ENGINE, QUANTIZED, samples)
    share = _share(report)
    return _judge(
        agreement_db > 25
        and (share or 0) > 0.5,  # a value on a rounding boundary may go either way
        f"{agreement_db:.1f} dB against its simulation, {_measured_sqnr(report):.1f} dB against "
        f"the float model; {_in_int8(share)}",
    )


def fp8() -> str:
    """The example has convolutions, whose FP8 engines have been known to build and then crash."""
    backend = _require_format("fp8")
    with open_samples(IMAGES, open_model(MODEL).inputs, DataOptions(preprocess="unit")) as samples:
        return _against_its_simulation("fp8", MODEL, IMAGES, samples, backend)


def int4() -> str:
    backend, samples = _require_format("int4"), _random(64, 8, _CHANNELS)
    onnx.save(_two_products(), "products.onnx")
    feeds = [{"x": sample[None]} for sample in samples]
    return _against_its_simulation("int4", Path("products.onnx"), samples, feeds, backend)


def _against_its_simulation(
    name: str, model: Path, calib: object, feeds: Iterable[Feed], backend: compat.Backend
) -> str:
    quantized, built = Path(f"{name}.onnx"), Path(f"{name}.engine")
    options = {"calib": calib, "min_sqnr": 10, "cache": False, "backend": backend.name}
    report = trtq.build(model, built, save_onnx=quantized, **{name: True}, **options)
    agreement_db = _agreement_db(built, quantized, feeds)
    shares = report.engine.mac_share if report.engine else None
    share = (shares or {}).get(name, 0)
    return _judge(
        agreement_db > 25 and share > 0.5,
        f"{agreement_db:.1f} dB against its simulation, {_measured_sqnr(report):.1f} dB against "
        "the float model; "
        + (f"{share:.1%} of MACs in {name.upper()}" if shares is not None else "share unknown"),
    )


def _agreement_db(built: Path, quantized: Path, feeds: Iterable[Feed]) -> float:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(quantized, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    signal = noise = 0.0
    with trtq.Engine(built) as loaded:
        for feed in feeds:
            outputs = loaded(feed)
            for name, simulated in zip(names, session.run(None, feed), strict=True):
                signal += np.square(simulated, dtype=np.float64).sum()
                noise += np.square(outputs[name] - simulated, dtype=np.float64).sum()
    return 10 * math.log10(signal / noise) if noise else math.inf


def data_dependent_shapes() -> str:
    backend = _require_backend()
    if backend.name == "rtx":
        raise Lacking(f"{backend} does not read NonZero")
    finder = _model(
        [helper.make_node("NonZero", ["x"], ["where"], "find")],
        helper.make_tensor_value_info("x", TensorProto.FLOAT, [2, 3]),
        helper.make_tensor_value_info("where", TensorProto.INT64, [2, "found"]),
    )
    trtq.build(finder, "finder.engine", skip_inference=True)
    inputs = (np.eye(2, 3), np.ones((2, 3)), np.zeros((2, 3)))
    with trtq.Engine("finder.engine") as loaded:
        right = sum(np.array_equal(loaded({"x": x})["where"], np.nonzero(x)) for x in inputs)
    return _judge(right == len(inputs), f"NonZero is right on {right} of {len(inputs)} inputs")


def bench() -> str:
    backend, trtexec = _require_backend(), find_trtexec()
    if not trtexec:
        raise Lacking("no trtexec")
    report = _build_example()
    (ours,) = trtq.benchmark(ENGINE, backend=backend.name)
    command = [trtexec, f"--loadEngine={ENGINE}", "--noDataTransfers", "--useSpinWait"]
    if ours.cuda_graph:
        command.append("--useCudaGraph")
    elif not backend.has_precision_flags:
        command.append("--noCudaGraph")
    if report.profile:
        command.append(f"--shapes={format_shapes(ours.shapes)}")
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode and "deserializ" in (done.stdout + done.stderr).lower():
        raise Lacking(f"{trtexec} is from another TensorRT than the Python package")
    found = re.search(r"GPU Compute Time: .*median = ([\d.e-]+) ms", done.stdout)
    if not found:
        raise Missed(f"trtexec printed no time:\n{done.stdout}{done.stderr}")
    theirs = float(found[1])
    return _judge(
        abs(ours.median_ms - theirs) <= max(0.2 * theirs, 0.02),
        f"trtq measures {ours.median_ms:.3f} ms, and trtexec {theirs:.3f} ms",
    )


def layers() -> str:
    """The profiler slows a small engine, so its sum is only held to the latency's magnitude."""
    backend, report = _require_backend(), _build_example()
    (timing,) = trtq.benchmark(ENGINE, backend=backend.name, layers=True, cuda_graph=False)
    total = sum(layer.median_ms for layer in timing.layers)
    timed = {node for layer in timing.layers for node in layer.nodes}
    missing = [layer.name for layer in report.layers if layer.name not in timed]
    return _judge(
        not missing and timing.median_ms / 2 <= total <= timing.median_ms * 5,
        f"{len(timing.layers)} layers take {total:.3f} ms, and the engine {timing.median_ms:.3f} "
        f"ms; they name {len(report.layers) - len(missing)} of the model's {len(report.layers)}"
        + (f"\nnot named: {', '.join(missing)}" if missing else ""),
    )


def tune() -> str:
    """Which candidate wins depends on the card, so that is reported and not judged."""
    options = {"int8": True, "tune": True, "calib": IMAGES, "backend": _require_backend().name}
    options |= {"cache_dir": "tune-cache", "duration": 0.5}
    report = trtq.build(MODEL, "tuned.engine", **options)
    if report.tuning is None:
        raise Missed("\n".join(["the candidates were not timed", *report.warnings]))
    candidates, again = report.tuning.candidates, trtq.build(MODEL, "tuned.engine", **options)
    timed = sum(bool(each.median_ms) for each in candidates)
    has_failed = any(each.outcome is Outcome.FAILED for each in candidates)
    is_reused = again.tuning is not None and again.tuning.reused
    table = ["; ".join(row) for row in tuning_rows(report.tuning)]
    return _judge(
        timed > 1 and not has_failed and is_reused,
        f"{timed} of {len(candidates)} candidates timed; kept {report.tuning.kept}, at "
        f"{_measured_sqnr(report):.1f} dB; {'reused' if is_reused else 'not reused'} next time\n"
        + "\n".join(table),
    )


def device_cuda() -> str:
    if cuda.gpu_name() is None:
        raise Lacking("no GPU")
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise Lacking("no onnxruntime-gpu")
    on_cpu, on_gpu = _entropy_clips("cpu"), _entropy_clips("cuda")
    apart = max(abs(on_gpu[name] / clip - 1) for name, clip in on_cpu.items())
    return _judge(apart <= 0.02, f"{len(on_cpu)} ranges, at most {apart:.1%} from the CPU's")


def int8_against_fp16(size: Sequence[int]) -> str:
    """The gain depends on the card, so it is reported and not judged."""
    backend = _require_backend()
    batch, height, width = size
    shape = (batch, 3, height, width)
    report = build_wide_network(shape, backend.name, baseline=True)
    if report.timing is None or report.baseline is None:
        raise Missed("\n".join(["the engines were not timed", *report.warnings]))
    int8, fp16, share = report.timing, report.baseline, _share(report)
    macs = sum(layer.macs or 0 for layer in report.layers)
    steady = "steady" if int8.stable and fp16.stable else "unsteady"
    return _judge(
        (share or 0) > 0.5,
        f"INT8 {int8.median_ms:.3f} ms, FP16 {fp16.median_ms:.3f} ms: "
        f"{fp16.median_ms / int8.median_ms:.2f}x\n"
        f"{_DEPTH} convolutions of {_CHANNELS} channels on {'x'.join(map(str, shape))}, "
        f"{macs / 1e9:.1f} GMAC; {_in_int8(share)}\n"
        f"medians of {int8.iterations} and {fp16.iterations} runs, {steady}, "
        f"{'with' if int8.cuda_graph else 'without'} a CUDA graph",
    )


def build_wide_network(shape: tuple[int, ...], backend: str, *, baseline: bool) -> trtq.Report:
    """It is calibrated on small inputs, which keeps the CPU's part short, and built for `shape`."""
    onnx.save(_wide_network(), "wide.onnx")
    trtq.calibrate("wide.onnx", calib=_random(16, 3, 8, 8), fast=True)
    return trtq.build(
        "wide.onnx",
        "wide.engine",
        int8=True,
        baseline=baseline,
        shapes={"x": shape},
        backend=backend,
    )


def _wide_network() -> onnx.ModelProto:
    nodes, weights, tensor = [], [], "x"
    for index in range(_DEPTH + 1):
        inputs = _CHANNELS if index else 3
        gain = math.sqrt(2 / (9 * inputs))  # He's initialization keeps the activations' size
        values = gain * _random(_CHANNELS, inputs, 3, 3, seed=index)
        weights.append(numpy_helper.from_array(values, f"w{index}"))
        conv, relu = f"conv{index}", f"relu{index}"
        nodes.append(helper.make_node("Conv", [tensor, f"w{index}"], [conv], conv, pads=[1] * 4))
        nodes.append(helper.make_node("Relu", [conv], [relu], relu))
        tensor = relu
    nodes.append(helper.make_node("GlobalAveragePool", [tensor], ["y"], "pool"))
    return _model(
        nodes,
        helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 3, "height", "width"]),
        helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", _CHANNELS, 1, 1]),
        weights,
    )


def _two_products() -> onnx.ModelProto:
    shape = [1, 8, _CHANNELS]
    weights = (_random(_CHANNELS, _CHANNELS, seed=seed) / 16 for seed in (1, 2))
    return _model(
        [
            helper.make_node("MatMul", ["x", "w0"], ["first"], "first"),
            helper.make_node("Relu", ["first"], ["relu"], "relu"),
            helper.make_node("MatMul", ["relu", "w1"], ["y"], "second"),
        ],
        helper.make_tensor_value_info("x", TensorProto.FLOAT, shape),
        helper.make_tensor_value_info("y", TensorProto.FLOAT, shape),
        [numpy_helper.from_array(each, f"w{index}") for index, each in enumerate(weights)],
    )


def _model(
    nodes: Sequence[onnx.NodeProto],
    source: onnx.ValueInfoProto,
    result: onnx.ValueInfoProto,
    weights: Sequence[onnx.TensorProto] = (),
) -> onnx.ModelProto:
    graph = helper.make_graph(nodes, "gpu-check", [source], [result], weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def _build_example() -> trtq.Report:
    backend = _require_backend()
    if report_beside(ENGINE).exists():
        return read_report(report_beside(ENGINE))
    options = {"calib": IMAGES, "save_onnx": QUANTIZED, "backend": backend.name}
    return trtq.build(MODEL, ENGINE, int8=True, **options)


def _entropy_clips(device: str) -> dict[str, float]:
    options = {"method": "entropy", "fast": True, "device": device, "cache_dir": f"{device}-cache"}
    report = trtq.quantize(MODEL, f"{device}.onnx", calib=IMAGES, **options)
    return {each.tensor: each.clip for each in report.ranges}


def _measured_sqnr(report: trtq.Report) -> float:
    if report.accuracy.measured_with != "engine" or report.accuracy.sqnr_db is None:
        raise Missed("\n".join(["the build did not run its engine", *report.warnings]))
    return report.accuracy.sqnr_db


def _share(report: trtq.Report) -> float | None:
    return report.engine.int8_mac_share if report.engine else None


def _in_int8(share: float | None) -> str:
    return "the INT8 share is unknown" if share is None else f"{share:.1%} of MACs in INT8"


def _judge(passed: bool, measured: str) -> str:
    if not passed:
        raise Missed(measured)
    return measured


def _random(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _require_gpu() -> None:
    if reason := cuda.why_cannot_run():
        raise Lacking(reason)


def _require_pycuda() -> None:
    _require_gpu()
    if reason := cuda.pycuda_problem():
        raise Lacking(reason)


def _require_backend() -> compat.Backend:
    """A TensorRT that is installed and does not work is a failure, and not a lack."""
    _require_gpu()
    if not any(map(compat.is_installed, compat.MODULES)):
        raise Lacking("no TensorRT")
    return compat.find_backend()


def _require_format(name: str) -> compat.Backend:
    backend, driver = _require_backend(), cuda.ask_driver()
    if name not in backend.target.formats:
        raise Lacking(f"{backend} has no {name.upper()}")
    if driver.capability and not SUPPORT[name].runs_on(driver.capability):
        raise Lacking(f"{driver.gpu} has no {name.upper()}")
    return backend


def _require_calibrator() -> compat.Backend:
    backend = _require_backend()
    if not backend.has_calibrator:
        raise Lacking(f"{backend} has no calibrator")
    _require_pycuda()
    return backend
