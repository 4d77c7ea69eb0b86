"""Building an engine in a child process, since TensorRT can crash on a valid model."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtq.engine.tensorrt import api_differences, compat, cuda, lean
from trtq.engine.tensorrt.build.capabilities import capabilities_to_name
from trtq.engine.tensorrt.build.kernels import mac_share
from trtq.engine.tensorrt.build.monitor import BUILDING
from trtq.engine.tensorrt.build.order import BuildOrder
from trtq.engine.tensorrt.child import ChildDied, call_in_child
from trtq.engine.tensorrt.compat import Backend
from trtq.engine.tensorrt.implicit.spool import write_spool
from trtq.errors import BuildError, InputError
from trtq.graph.signature import Profile, ShapeRange
from trtq.options import BuildOptions
from trtq.results import FLOAT_PRECISIONS, EngineTensor
from trtq.store.codec import from_data
from trtq.system.files import temporary_folder
from trtq.system.progress import Progress, log, track

if TYPE_CHECKING:
    from trtq.graph.source import ModelSource
    from trtq.samples.loading import Samples

# Warnings that every build gets, and that leave the user nothing to do.
_ROUTINE = re.compile(
    r"timing ?cache|CPU-only|cudaError 35|driver version is insufficient|INT64 (weights|binding)"
    r"|CUDA lazy loading|Calibrator is not being used|Calibrator won't be used"
    r"|Missing scale and zero-point for tensor (\(Unnamed|ONNXTRT)"
    r"|Converting \w+ (activation|weight) scales to fp32|Empty initializer .* non-empty data",
    re.IGNORECASE,
)
_UNNAMED = "(Unnamed Layer"
_MOST_WARNINGS = 5


@dataclass(frozen=True)
class ImplicitCalibration:
    """For TensorRT's own calibrator: samples of the float `model`, or its existing text cache."""

    model: ModelSource
    samples: Samples | None = None
    table: Path | None = None


@dataclass(frozen=True, kw_only=True)
class BuildRequest:
    onnx: Path
    output: Path  # written in place: staging it is the caller's part
    backend: Backend
    profiles: tuple[Profile, ...]  # of the dynamic inputs
    options: BuildOptions
    precision: str  # `fp16`, `fp32`, or a quantized format
    remainder: str = "fp16"  # the plan's
    formats: tuple[str, ...] = ()  # that the model's Q/DQ have
    fp32_nodes: tuple[str, ...] = ()  # pinned when the build is weakly typed
    fp16_nodes: tuple[str, ...] = ()  # likewise
    scales: Mapping[str, float] | None = None  # a table of trtq's own, for a float model
    calibration: ImplicitCalibration | None = None
    timing_cache: Path | None = None
    shape_values: Mapping[str, ShapeRange] = field(default_factory=dict)
    header: str = ""  # the JSON of --ultralytics
    # Multiply-accumulates that the parsed network does not tell: of each Einsum and recurrent layer
    # at the opt shape, where that decides them, and of every node on a sample.
    other_macs: Mapping[str, int | None] = field(default_factory=dict)
    sampled_macs: Mapping[str, int] = field(default_factory=dict)
    idle_nodes: frozenset[str] = frozenset()  # in a branch that no sample takes


@dataclass(frozen=True)
class Compiled:
    """What the compiler made of the model. Keys are ONNX node names.

    MACs are at the first profile's opt shapes. A layer is quantized if it is in any profile.
    """

    mac_share: dict[str, float] | None
    precisions: dict[str, str]
    macs: dict[str, int]
    reformatted: tuple[str, ...]
    warnings: tuple[str, ...]
    capabilities: tuple[str, ...] = ()  # that TensorRT-RTX was told to build for
    tensors: tuple[EngineTensor, ...] = ()  # the inputs and outputs of the parsed network
    beyond_dla: tuple[str, ...] = ()  # the nodes that TensorRT says DLA cannot run

    @property
    def int8_mac_share(self) -> float | None:
        return None if self.mac_share is None else self.mac_share.get("int8", 0.0)


def check_request(backend: Backend, options: BuildOptions) -> None:
    """Raise at once what would otherwise only stop the build."""
    for path in options.plugins:
        if not path.is_file():
            raise InputError(f"the plugin library {path} does not exist. Check the path.")
    if options.implicit:
        compat.require_calibrator(backend, on_dla=options.use_dla_core is not None)
    compat.require_options(backend, options)
    if options.version_compatible:
        lean.require_lean_runtime(backend)
    if options.use_dla_core is not None and not (options.int8 or options.fp16):
        int8 = " or --int8" if backend.has_calibrator else ""
        raise InputError(f"DLA does not run FP32. Add --fp16{int8}.")


def build_engine(request: BuildRequest) -> Compiled:
    """Write the plan to `request.output`."""
    check_request(request.backend, request.options)
    order = _build_order(request)
    with contextlib.ExitStack() as stack:
        warnings: list[str] = []
        if request.calibration is not None:
            compat.require_calibrator(request.backend)
            order, warnings = _with_calibration(order, request.calibration, stack)
        events = stack.enter_context(contextlib.closing(_Events()))
        try:
            _call("run_build", order, events)
        except ChildDied as death:
            if "built" not in events.seen:
                raise _crash(request.backend, death) from None
            events.seen["unreadable"] = f"the process that read it {death.how}"
    if beyond_dla := events.seen.get("not on DLA", []):
        warnings.append(f"{request.backend} says that DLA cannot run {_some(beyond_dla)}.")
    return replace(_compiled(request, events.seen, warnings), beyond_dla=tuple(beyond_dla))


def parses(onnx: Path, backend: Backend, options: BuildOptions) -> str | None:
    """The parser's complaint about `onnx`, or None if it takes the model."""
    try:
        complaint: str | None = _call("run_parse", _parse_order(onnx, backend, options), _log_only)
    except ChildDied as death:
        return f"the parser {death.how}"
    return complaint


def _call(function: str, order: BuildOrder, on_event: Any) -> Any:
    environment = api_differences.polygraphy_environment(order.backend)
    return call_in_child(
        f"trtq.engine.tensorrt.build.worker:{function}", asdict(order), on_event, environment
    )


def _parse_order(onnx: Path, backend: Backend, options: BuildOptions) -> BuildOrder:
    on_dla = options.use_dla_core is not None
    return BuildOrder(
        backend=backend,
        onnx=os.path.abspath(onnx),
        plugins=tuple(map(str, options.plugins)),
        strongly_typed=backend.takes_types(on_dla=on_dla) and not options.implicit,
        version_compatible=options.version_compatible,
        hardware_compatibility_level=options.hardware_compatibility_level,
        verbose=log.isEnabledFor(logging.DEBUG),
    )


def _build_order(request: BuildRequest) -> BuildOrder:
    options, precision = request.options, request.precision
    order = _parse_order(request.onnx, request.backend, options)
    weak = not order.strongly_typed or request.calibration is not None or request.scales is not None
    is_quantized = precision not in FLOAT_PRECISIONS
    half = precision == "fp16" or (is_quantized and request.remainder != "fp32")
    capabilities = []
    if request.backend.name == "rtx":
        capabilities = capabilities_to_name(request.formats, cuda.ask_driver().capability)
    cached = request.timing_cache is not None and request.backend.has_timing_cache
    return replace(
        order,
        output=os.path.abspath(request.output),
        header=request.header,
        profiles=tuple(map(_plain, request.profiles)),
        shape_values=_plain(request.shape_values),
        strongly_typed=not weak,
        int8_flag=weak and is_quantized,  # the other formats are always strongly typed
        fp16_flag=weak and half,
        sparse_weights=options.sparsity == "enable",
        fp32_nodes=request.fp32_nodes if weak and precision != "fp32" else (),
        fp16_nodes=request.fp16_nodes,
        scales=dict(request.scales or {}),
        workspace_bytes=None if options.workspace is None else int(options.workspace * 2**20),
        optimization_level=options.builder_optimization_level,
        capabilities=tuple(capabilities),
        dla_core=options.use_dla_core,
        gpu_fallback=options.allow_gpu_fallback,
        timing_cache=str(request.timing_cache) if cached else None,
    )


def _plain(ranges: Mapping[str, ShapeRange]) -> Profile:
    """NumPy's integers are not JSON."""
    return {
        name: ShapeRange(*(tuple(map(int, bound)) for bound in bounds))
        for name, bounds in ranges.items()
    }


def _with_calibration(
    order: BuildOrder, calibration: ImplicitCalibration, stack: contextlib.ExitStack
) -> tuple[BuildOrder, list[str]]:
    if calibration.table is not None:
        from trtq.engine.tensorrt.implicit.calibrator_cache import table_for

        text = table_for(calibration.table, calibration.model, order.backend)
        return replace(order, table=text), []
    if calibration.samples is None:
        raise InputError("--implicit needs samples or a calibration cache. Pass --calib.")
    folder = stack.enter_context(temporary_folder())
    feeds = track(calibration.samples, "Reading the samples", len(calibration.samples))
    return replace(order, spool=str(folder)), write_spool(folder, feeds)


def _log_only(kind: str, value: Any) -> None:
    log.debug("%s", value)


class _Events:
    """Draws the child's progress, and keeps the last value of every other kind of event."""

    def __init__(self) -> None:
        self.seen: dict[str, Any] = {}
        self._bars = contextlib.ExitStack()
        self._done = 0
        self._show(BUILDING, 100)

    def __call__(self, kind: str, value: Any) -> None:
        if kind == "log":
            _log_only(kind, value)
        elif kind == "progress":
            label, done, total = value
            if label != self._label:
                self._show(label, total)
            self._bar.advance(done - self._done)
            self._done = done
        else:
            self.seen[kind] = value

    def close(self) -> None:
        self._bars.close()

    def _show(self, label: str, total: int) -> None:
        self._bars.close()
        self._bar = self._bars.enter_context(Progress(label, total))
        self._label, self._done = label, 0


def _crash(backend: Backend, death: ChildDied) -> BuildError:
    if death.killed:
        return BuildError(
            f"the {backend} builder {death.how}, which usually means that memory ran out.",
            "Free memory, or lower --workspace or --max-shapes.",
        )
    last = "".join(f"\n  {line}" for line in death.output.splitlines()[-3:])
    return BuildError(
        f"{backend} crashed while building: its process {death.how}.{last}",
        "`trtq check` finds the Q/DQ patterns known to crash it; -v shows how far it got. "
        "Otherwise try --exclude on the layers involved, or another TensorRT version.",
    )


def _compiled(request: BuildRequest, seen: Mapping[str, Any], warnings: list[str]) -> Compiled:
    said = [" ".join(text.split())[:300] for text in seen["built"] if not _ROUTINE.search(text)]
    warnings += [f"TensorRT: {text}" for text in said[:_MOST_WARNINGS]]
    if len(said) > _MOST_WARNINGS:
        warnings.append(f"TensorRT gave {len(said) - _MOST_WARNINGS} more warnings; -v shows them.")
    warnings += seen.get("warnings", [])

    counted = {**seen.get("macs", {}), **request.other_macs}
    if request.other_macs:  # one step's products inside a recurrent layer, which has its own count
        counted = {node: count for node, count in counted.items() if not node.startswith(_UNNAMED)}
    counted |= dict.fromkeys(request.idle_nodes & counted.keys(), 0)
    macs = _completed(counted, request.sampled_macs)
    capabilities = tuple(seen.get("capabilities", ()))
    tensors = tuple(from_data(EngineTensor, each) for each in seen.get("tensors", ()))
    subject = "quantized" if request.precision in FLOAT_PRECISIONS else request.precision.upper()
    if "layers" not in seen:
        warnings.append(
            "the engine was built, but the compiler's layer list could not be read, so its "
            f"{subject} share is unknown: {seen['unreadable']}"
        )
        return Compiled(None, {}, macs, (), tuple(warnings), capabilities, tensors)
    precisions, reformatted = seen["layers"]
    macs = {  # the products inside an LSTM or a GRU belong to no layer of the model
        node: count
        for node, count in macs.items()
        if node in precisions or not node.startswith(_UNNAMED)
    }
    known = dict.fromkeys(request.other_macs, "fp32") | precisions  # no Q/DQ is planned on those
    share = mac_share(macs, known)
    if share is None and any(macs.values()):
        hidden = [node for node in macs if node not in known]
        warnings.append(
            f"the {subject} share is unknown: the compiler's layer list does not show "
            f"{_some(hidden)}."
        )
    elif uncounted := [node for node in counted if node not in macs]:
        warnings.append(
            f"the {subject} share leaves out {_some(uncounted)}, whose work is not known."
        )
    return Compiled(
        share, precisions, macs, tuple(reformatted), tuple(warnings), capabilities, tensors
    )


def _completed(counted: Mapping[str, int | None], sampled: Mapping[str, int]) -> dict[str, int]:
    """Where a size depends on the data, a node does its work on the sample, times what the opt
    shape makes of the others' work."""
    macs = {node: count for node, count in counted.items() if count is not None}
    both = [node for node in macs if sampled.get(node)]
    ratio = sum(macs[node] for node in both) / sum(sampled[node] for node in both) if both else 1
    unknown = [node for node in counted if node not in macs and node in sampled]
    return macs | {node: round(sampled[node] * ratio) for node in unknown}


def _some(nodes: list[str]) -> str:
    more = f" and {len(nodes) - 3} more" if len(nodes) > 3 else ""
    return ", ".join(map(repr, nodes[:3])) + more
