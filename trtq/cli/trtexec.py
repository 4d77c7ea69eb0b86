"""trtexec's flags that trtq has no twin for: which are harmless, and what replaces the rest.

They include those of `tensorrt_rtx`, which is TensorRT-RTX's trtexec.
"""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trtq.errors import InputError
from trtq.graph.signature import TensorSpec
from trtq.options.option_types import parse_mebibytes

# They change neither the engine nor what trtq prints.
HARMLESS = (
    *("--useCudaGraph", "--noDataTransfers", "--includeDataTransfers", "--useSpinWait"),
    *("--noSpinWait", "--stronglyTyped", "--explicitBatch", "--avgRuns", "--percentile"),
    *("--separateProfileRun", "--profilingVerbosity", "--nvtxMode", "--threads", "--monitorMemory"),
    *("--noBuilderCache", "--noCompilationCache", "--avgTiming", "--minTiming"),
    *("--explicitPrecision", "--asyncFileReader", "--tempdir"),
)
# They say the same as leaving the flag out: trtexec's own defaults, and how trtq times an engine.
DEFAULTS = {
    *("--precisionConstraints=none", "--useRuntime=full", "--device=0"),
    *("--runtimePlatform=SameAsBuild", "--allocationStrategy=static"),
    *("--maxAuxStreams=-1", "--maxTactics=-1", "--l2LimitForTiling=-1", "--calibProfile=0"),
    *("--tilingOptimizationLevel=0", "--weightStreamingBudget=-2", "--persistentCacheRatio=0"),
    *("--rtxCudaGraphStrategy=wholeGraph", "--specializeStrategyDS=eager"),
    *("--streams=1", "--infStreams=1", "--sleepTime=0", "--idleTime=0"),
}
# Other words for a flag of trtq's.
SPELLINGS = {"--rtxCudaGraphStrategy=disable": "--noCudaGraph"}
# Options of trtq's for which trtexec writes "not set" as -1.
UNSET_AS_MINUS_ONE = ("use_dla_core", "builder_optimization_level")
IO_FORMATS = ("--inputIOFormats", "--outputIOFormats")
# A built engine has these fixed already, so `bench` passes over them as trtexec does.
HARMLESS_IN_BENCH = (
    *("--int8", "--fp16", "--best", "--calib", "--workspace", "--memPoolSize", "--minShapes"),
    *("--maxShapes", "--allowGPUFallback", "--timingCacheFile", "--builderOptimizationLevel"),
    *IO_FORMATS,
    *("--bf16", "--fp8", "--int4", "--noTF32", "--sparsity", "--directIO", "--tacticSources"),
    *("--precisionConstraints", "--layerPrecisions", "--layerOutputTypes", "--maxAuxStreams"),
    *("--hardwareCompatibilityLevel", "--versionCompatible", "--vc", "--profile"),
    *("--useGpu", "--computeCapabilities", "--cpuOnly"),
)
# They leave the engine as it is, but the user would miss their effect, so each gets a warning.
IGNORED = {
    **dict.fromkeys(
        ("--dumpLayerInfo", "--exportLayerInfo", "--dumpRefit"),
        "build's --report lists each layer's precision",
    ),
    "--exportProfile": "--layers with --report FILE.json writes each layer's time",
    "--exportTimes": "--json prints the timings",
    **dict.fromkeys(
        ("--dumpOutput", "--exportOutput", "--loadInputs", "--dumpRawBindingsToFile"),
        "trtq compare runs an engine on your data",
    ),
    **dict.fromkeys(
        ("--streams", "--infStreams", "--exposeDMA", "--sleepTime", "--idleTime"),
        "engines are timed on one stream, back to back",
    ),
    "--useManagedMemory": "engines are timed with device memory",
    "--persistentCacheRatio": "engines are timed with no persistent L2 cache",
    **dict.fromkeys(("--timeDeserialize", "--timeRefit"), "only inference is timed"),
    "--dumpOptimizationProfile": "build prints the engine's shapes",
    **dict.fromkeys(
        (
            "--loadRefOutputs",
            "--refPair",
            "--atol",
            "--rtol",
            "--accuracyAlgorithm",
            "--accuracyThreshold",
        ),
        "trtq compare measures an engine against the float model",
    ),
    **dict.fromkeys(
        ("--saveDebugTensors", "--saveAllDebugTensors"),
        "trtq compare ranks the layers by the error that they cause",
    ),
    "--getPlanVersionOnly": "the report beside an engine has the version that built it",
    "--rtxCudaGraphStrategy": "engines are timed as one CUDA graph, or with --noCudaGraph without",
    "--specializeStrategyDS": "engines are timed on the kernels that are compiled for their shapes",
    "--runtimeCacheFile": "TensorRT-RTX's kernels are compiled anew for each command",
    "--useGpu": "TensorRT-RTX builds for this machine's GPU among others",
}
_ELSEWHERE = "run trtq quantize, and pass the flag to trtexec with the model that it writes"
_PLAIN_IO = (
    "inputs and outputs keep the model's types and layouts, but for fp16:chw (--io fp16) and UINT8 "
    f"NHWC images (--raw-images); for anything else, {_ELSEWHERE}"
)
_BY_LAYER = "use --exclude GLOB or --plan FILE to keep layers in float, and --remainder fp32"
UNSUPPORTED = {
    **dict.fromkeys(
        ("--layerPrecisions", "--layerOutputTypes", "--precisionConstraints"), _BY_LAYER
    ),
    "--strictTypes": _BY_LAYER,
    "--bf16": "use --fp16",
    "--noTF32": f"use --remainder fp32 to avoid FP16, or {_ELSEWHERE}",
    **dict.fromkeys((*IO_FORMATS, "--directIO"), _PLAIN_IO),
    **dict.fromkeys(
        ("--minShapesCalib", "--optShapesCalib", "--maxShapesCalib", "--calibProfile"),
        "calibration uses the shapes of the samples in --calib; --optShapes sets their batch",
    ),
    **dict.fromkeys(("--batch", "--maxBatch"), "use --dims, --shapes, or --maxShapes"),
    **dict.fromkeys(("--dynamicPlugins", "--setPluginsToSerialize"), "use --plugins LIB.so"),
    **dict.fromkeys(("--layerDeviceTypes", "--buildDLAStandalone"), "use --useDLACore"),
    **dict.fromkeys(("--heuristic", "--maxTactics"), "use --builderOptimizationLevel"),
    **dict.fromkeys(("--uff", "--deploy", "--model"), "give an ONNX model, as --onnx=MODEL.onnx"),
    **dict.fromkeys(
        (
            *("--refit", "--stripWeights", "--stripAllWeights", "--weightless"),
            *("--tacticSources", "--preview", "--safe", "--consistency", "--restricted"),
            *("--maxAuxStreams", "--allowWeightStreaming", "--weightStreamingBudget"),
            *("--excludeLeanRuntime", "--useRuntime", "--pluginInstanceNorm", "--markDebug"),
            *("--runtimePlatform", "--tilingOptimizationLevel", "--l2LimitForTiling"),
            *("--errorOnTimingCacheMiss", "--allocationStrategy", "--tempfileControls"),
            *("--pi", "--ni", "--nativeInstanceNorm", "--leanDLLPath", "--enablePluginOverride"),
            *("--distributiveIndependence", "--decomposableAttentions", "--adjustForDLA"),
            *("--reportCapabilityDLA", "--uint8AsymmetricQuantizationDLA", "--refitFromOnnx"),
            *("--markUnfusedTensorsAsDebugTensors", "--ignoreParsedPluginLibs", "--dumpKernelText"),
            *("--cpuOnly", "--remoteAutoTuningConfig", "--safetyPlugins"),
        ),
        _ELSEWHERE,
    ),
    **dict.fromkeys(
        (
            *("--tuneBuildRoutes", "--tuneBuildRouteFile", "--setBuildRoute", "--helpBuildRoute"),
            *("--tuningCacheFile", "--tuningResultFile", "--tuningSearch", "--tuningTimeOut"),
            *("--saveAllEngines", "--dryRun", "--continue"),
        ),
        f"use --tune to time several plans, or {_ELSEWHERE}",
    ),
    "--computeCapabilities": f"trtq chooses them from the formats and this GPU; or {_ELSEWHERE}",
    "--loadEngine": "use trtq bench --loadEngine=FILE",
    **dict.fromkeys(("--onnx", "--saveEngine"), "use trtq build --onnx=FILE --saveEngine=FILE"),
}
_DLA_POOLS = ("dlaSRAM", "dlaLocalDRAM", "dlaGlobalDRAM")
_POOLS = ("workspace", *_DLA_POOLS, "tacticSharedMem")
_IO_TYPES = {
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    **{name: name for name in ("bool", "int8", "uint8", "int32", "int64")},
}


def unsupported(command: str, flag: str) -> InputError:
    return InputError(
        f"trtq {command} does not support trtexec's {flag}. The nearest equivalent: "
        f"{UNSUPPORTED[flag.partition('=')[0]]}."
    )


def parse_pools(text: str) -> dict[str, float]:
    """The MiB of each pool in `--memPoolSize=workspace:1024,dlaSRAM:1`."""
    pools = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        name, _, size = entry.partition(":")
        if name not in _POOLS:
            raise argparse.ArgumentTypeError(
                f"the pool {name!r} is not one of {', '.join(_POOLS)}. Write "
                "--memPoolSize=workspace:1024"
            )
        pools[name] = parse_mebibytes(size)
    return pools


def pool_warnings(pools: Mapping[str, float], *, on_dla: bool) -> list[str]:
    """Only the workspace is passed on. DLA's pools change nothing in an engine for the GPU."""
    return [
        f"--memPoolSize's {name} is ignored: TensorRT's default limit applies."
        for name in pools
        if name != "workspace" and (on_dla or name not in _DLA_POOLS)
    ]


def io_options(words: Sequence[str], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What `--inputIOFormats=fp16:chw` and its like say, as options. `arguments` are the others."""
    asked = {word.partition("=")[0]: _io_types(word) for word in words}
    model, wants_fp16 = arguments["model"], any("float16" in each for each in asked.values())
    if not asked or not Path(model).is_file():  # the build says so; a pipe can be read only once
        if wants_fp16 and (Path(model).exists() or model.startswith("hf://")):
            raise InputError(f"{words[0]} needs the model as a file. Use --io fp16.")
        return {}
    from trtq.graph.source import open_model

    source, narrowed = open_model(model), []
    for flag, kinds in asked.items():
        tensors = source.inputs if flag == "--inputIOFormats" else source.outputs
        narrowed += _narrowed(flag, kinds, tensors, arguments)
    frozen = {each.rpartition("=")[0] for each in arguments.get("freeze", ())}
    narrowed = [name for name in narrowed if name not in frozen]
    if not narrowed:
        return {}
    return {"io": "fp16", "io_tensors": narrowed}


def _io_types(word: str) -> list[str | None]:
    """By NumPy's names. A layout alone leaves the type as it is."""
    kinds = []
    for entry in word.partition("=")[2].split(","):
        kind, _, layout = entry.rpartition(":")
        if layout != "chw" or (kind and kind not in _IO_TYPES):
            raise unsupported("build", word)
        kinds.append(_IO_TYPES.get(kind))
    return kinds


def _narrowed(
    flag: str, kinds: list[str | None], tensors: Sequence[TensorSpec], arguments: Mapping[str, Any]
) -> list[str]:
    """The FP32 tensors that `flag` asks for as FP16. Refuses any other change of type."""
    if any(kinds) and arguments.keys() & {"io", "io_tensors"}:
        raise InputError(f"{flag} and --io both set the types. Drop one.")
    if kinds == ["float16"]:  # as with --io, integers are left alone
        kinds = ["float16" if "float" in spec.dtype.name else None for spec in tensors]
    elif len(kinds) == 1:
        kinds = kinds * len(tensors)
    if len(kinds) != len(tensors):
        raise InputError(
            f"{flag} lists {len(kinds)} formats for {len(tensors)} tensors. Give one for each, or "
            "one for all."
        )
    raw = set()
    if arguments.get("raw_images") and flag == "--inputIOFormats":
        from trtq.samples.pixels import image_inputs

        raw = {image.name for image in image_inputs(tensors)}
    narrowed = []
    for wanted, spec in zip(kinds, tensors, strict=True):
        own = "uint8" if spec.name in raw else spec.dtype.name
        if (wanted, own) == ("float16", "float32"):
            narrowed.append(spec.name)
        elif wanted not in (None, own):
            raise InputError(
                f"{flag} asks for {spec.name!r} as {wanted}, and it is {own}. In trtq, {_PLAIN_IO}."
            )
    return narrowed
