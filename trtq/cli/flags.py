"""The flags, in groups that commands share. Each `dest` is the name of a field in `options`."""

from __future__ import annotations

import argparse
from typing import Any

from trtq.cli import trtexec
from trtq.options import CHOICES

DATA_HELP = (
    "samples: a .npz, a .npy, a folder of those or of images, a .txt list of files, Polygraphy's "
    "inputs .json, or a .py with load_data()"
)


class _JoinShapes(argparse.Action):
    """A repeated shape flag adds inputs."""

    def __call__(self, _: Any, namespace: argparse.Namespace, value: Any, __: Any = None) -> None:
        earlier = getattr(namespace, self.dest, None)
        setattr(namespace, self.dest, f"{earlier},{value}" if earlier else value)


def _fraction(text: str) -> float:
    top, slash, bottom = text.partition("/")
    try:
        return float(top) / float(bottom) if slash else float(text)
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number such as 1 or 1/255") from None


def _device(text: str) -> str:
    if text.isdigit() and int(text):  # trtexec's --device is a GPU's number
        raise argparse.ArgumentTypeError(
            f"it says where calibration runs, cpu or cuda. For GPU {text}, set "
            f"CUDA_VISIBLE_DEVICES={text}"
        )
    return "cpu" if text.isdigit() else text


def add_calib(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("scales").add_argument
    add(
        "--calib",
        metavar="DATA",
        help=f"{DATA_HELP}; or a TensorRT text cache; or the word synthetic "
        "(default: the model's entry in calib_cache/)",
    )
    add("--cache-dir", metavar="DIR", help="where calibrations are kept (default: calib_cache)")
    add("--method", choices=CHOICES["method"], help="how ranges are chosen (default: auto)")
    add("--fast", action="store_true", help="one pass: no accuracy recovery and no guard")


def add_data(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("samples").add_argument
    add("--samples", type=int, metavar="N", help="use the first N samples only")
    add(
        "--device",
        type=_device,
        choices=CHOICES["device"],
        help="where ONNX Runtime runs the model (default: cpu)",
    )
    add = parser.add_argument_group(
        "images", "Images become (pixel * pixel-scale - mean) / std, in the model's layout."
    ).add_argument
    add("--pixel-scale", type=_fraction, metavar="X", help="default: 1/255; 1 for an integer input")
    add("--mean", metavar="R,G,B", help="one number, or one per channel (default: 0)")
    add("--std", metavar="R,G,B", help="one number, or one per channel (default: 1)")
    add("--bgr", action="store_true", help="BGR, not RGB; --mean and --std are then BGR too")
    add("--size", metavar="HxW", help="for a dynamic input (default: opt shape, or first image's)")
    add("--resize", choices=CHOICES["resize"], help="default: stretch")
    add("--pad-value", type=float, metavar="PIXEL", help="letterboxing's padding (default: 114)")


def add_shapes(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "shapes",
        "For dynamic inputs, as in x:1x3x224x224,mask:1x64. Default: batch 1, and the sizes seen "
        "in the samples.",
    ).add_argument
    add("--shapes", action=_JoinShapes, metavar="SPEC", help="one shape for min, opt and max")
    for end, text in (("min", "smallest"), ("opt", "usual"), ("max", "largest")):
        names = f"--{end}-shapes", f"--{end}Shapes"
        add(*names, action=_JoinShapes, metavar="SPEC", help=f"the {text} shapes")


def add_target(add: Any) -> None:
    add(
        "--target",
        choices=CHOICES["target"],
        help="whose rules apply: trt10, the default, also serves 11 and RTX",
    )


def add_placement(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("accuracy and placement").add_argument
    add("--min-sqnr", type=float, metavar="DB", help="the floor on every output (default: 15)")
    add("--metric", metavar="FILE.py", help="guard your own evaluate(run) -> float instead")
    add("--max-drop", type=float, metavar="X", help="the absolute drop that --metric may take")
    add("--exclude", action="append", metavar="GLOB", help="keep nodes or operators out of INT8")
    add("--include", action="append", metavar="GLOB", help="put nodes or operators in INT8")
    add("--plan", metavar="FILE", help="follow this plan")
    add("--save-plan", metavar="FILE", help="write the plan as JSON, to edit")
    add("--remainder", choices=CHOICES["remainder"], help="what is not INT8 (default: fp16)")
    add_target(add)


def add_engine(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("engine").add_argument
    add("--int8", "--best", action="store_true", help="quantize to INT8")
    add("--fp16", action="store_true", help="without --int8: build an FP16 engine")
    add("--implicit", action="store_true", help="let TensorRT 8.5 to 10.x calibrate by itself")
    add("--baseline", action="store_true", help="build FP16 too, and print the speed-up")
    add("--if-stale", action="store_true", help="build only if something changed since last time")
    add("--save-onnx", metavar="FILE", help="keep the model that TensorRT was given")
    add("--triton-repo", metavar="DIR", help="write an entry in this Triton model repository")
    add("--workspace", type=trtexec.mebibytes, metavar="MIB", help="the builder's memory limit")
    add(
        "--memPoolSize",
        dest="workspace",
        type=trtexec.workspace_pool,
        metavar="workspace:MIB",
        help="the same as --workspace",
    )
    add("--timing-cache", "--timingCacheFile", metavar="FILE", help="TensorRT's timing cache")
    add(
        "--skip-inference",
        "--skipInference",
        "--buildOnly",
        action="store_true",
        help="do not run or time the engine",
    )
    add(
        "--builder-optimization-level",
        "--builderOptimizationLevel",
        type=int,
        metavar="0..5",
        help="higher builds longer, for a faster engine",
    )
    add(
        "--version-compatible",
        "--versionCompatible",
        "--vc",
        action="store_true",
        help="let later TensorRT versions load the engine",
    )
    add(
        "--hardware-compatibility-level",
        "--hardwareCompatibilityLevel",
        choices=CHOICES["hardware_compatibility_level"],
        metavar="LEVEL",
        help="let other GPUs load it: " + ", ".join(CHOICES["hardware_compatibility_level"]),
    )
    add(
        "--allow-gpu-fallback",
        "--allowGPUFallback",
        action="store_true",
        help="run on the GPU what DLA cannot",
    )


def add_runtime(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("TensorRT and timing").add_argument
    add("--backend", choices=CHOICES["backend"], help="auto: TensorRT, else TensorRT-RTX")
    add("--plugins", "--staticPlugins", action="append", metavar="LIB.so", help="load plugins")
    add("--use-dla-core", "--useDLACore", type=int, metavar="N", help="run on this DLA core")
    add("--warm-up", "--warmUp", type=float, metavar="MS", help="before timing (default: 200)")
    add("--duration", type=float, metavar="S", help="time for at least this long (default: 3)")
    add("--iterations", type=int, metavar="N", help="and for this many runs (default: 10)")
    add(
        "--no-cuda-graph",
        "--noCudaGraph",
        dest="cuda_graph",
        action="store_false",
        help="launch kernels one by one",
    )


def add_bench_shapes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shapes",
        "--optShapes",
        action=_JoinShapes,
        metavar="SPEC",
        help="the shapes to time, as in x:1x3x224x224 (default: each engine's opt shapes)",
    )


def add_printing(parser: argparse.ArgumentParser, *, report: bool) -> None:
    add = parser.add_argument_group("printing").add_argument
    if report:
        add("--report", action="append", metavar="FILE", help="write a .json or .html report")
    add("--json", action="store_true", help="print the result as JSON")
    add("-q", "--quiet", action="store_true", help="no progress; warnings and the result stay")
    add("-v", "--verbose", action="store_true", help="more detail, and tracebacks")
