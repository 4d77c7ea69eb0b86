"""Finding TensorRT, and what each of 8.5, 8.6, 10.x, 11.x and TensorRT-RTX can do.

Only this module and `api_differences` look at TensorRT's version.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import re
import sys
from dataclasses import dataclass, replace
from typing import Any

from trtq.engine.tensorrt import cuda, remedies
from trtq.engine.tensorrt.child import ChildDied, Send, call_in_child
from trtq.engine.tensorrt.messages import messages_of
from trtq.errors import InputError, MachineError
from trtq.options import BuildOptions, given_flags
from trtq.targets.target import Target, installed_target

MODULES = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
TITLES = {"tensorrt": "TensorRT", "rtx": "TensorRT-RTX"}


@dataclass(frozen=True)
class Backend:
    """An installed TensorRT. `name` is `tensorrt` for mainline, or `rtx`."""

    name: str
    version: str

    def __str__(self) -> str:
        return f"{TITLES[self.name]} {self.version}"

    @property
    def target(self) -> Target:
        return installed_target(self.version, rtx=self.name == "rtx")

    @property
    def strongly_typed(self) -> bool:
        """False where the graph stays FP32 and builder flags choose the precisions."""
        return not self.is_before(10)

    @property
    def has_calibrator(self) -> bool:
        return self.is_before(11)

    @property
    def has_precision_flags(self) -> bool:
        return self.is_before(11)

    @property
    def dla_is_strongly_typed(self) -> bool:
        """With no FP16 flag, DLA takes its precision from the graph's types."""
        return not self.has_precision_flags

    @property
    def has_timing_cache(self) -> bool:
        return self.name != "rtx"

    @property
    def has_int64(self) -> bool:
        """Without it the parser narrows INT64 inputs and outputs to INT32."""
        return not self.is_before(10)

    @property
    def has_progress_monitor(self) -> bool:
        return not self.is_before(10)

    @property
    def is_too_old(self) -> bool:
        return self.is_before(8, 5)

    @property
    def logs_its_layers(self) -> bool:
        """The layer list is in the builder's log, where reading it needs no GPU."""
        return self.name == "rtx"

    @property
    def compiles_at_run_time(self) -> bool:
        return self.name == "rtx"

    @property
    def returns_shape_values(self) -> bool:
        return not self.is_before(10)

    def lean_library(self, *, windows: bool) -> str:
        major = self.version.partition(".")[0]
        if windows:
            return "nvinfer_lean.dll" if self.is_before(10) else f"nvinfer_lean_{major}.dll"
        return f"libnvinfer_lean.so.{major}"

    def takes_types(self, *, on_dla: bool) -> bool:
        """Whether FP16 must be in the graph's types, rather than asked for with a flag."""
        return self.dla_is_strongly_typed if on_dla else self.strongly_typed

    def is_before(self, *release: int) -> bool:
        numbers = tuple(map(int, re.findall(r"\d+", self.version)))
        return self.name == "tensorrt" and numbers < release


_ANY_RTX = Backend("rtx", "")


def find_backend(choice: str = "auto", options: BuildOptions | None = None) -> Backend:
    """The backend that will build, or MachineError if it cannot build on this machine.

    With the build's `options`, the error offers only a backend that takes them.
    """
    options = options or BuildOptions()
    if options.implicit and not any(map(is_installed, MODULES)):
        raise MachineError(
            "TensorRT is not installed, and --implicit needs one from 8.5 to 10.x. To get it: "
            f"{remedies.install_calibrator(cuda.ask_driver())}"
        )
    name = choose(choice)
    driver = cuda.ask_driver()
    try:
        backend = supported(Backend(name, installed_version(name)))
    except MachineError as error:
        raise MachineError(f"{error}{_other_backend(name, options, driver)}") from None
    if name == "rtx":
        return backend
    if driver.problem:
        raise MachineError(
            f"{backend} builds on the GPU that the engine is for, and there is {driver.problem}. "
            f"{driver.remedy} Or {_build_with_rtx(options, driver)}, which builds with no GPU, "
            "or run `trtq quantize` and build its output elsewhere."
        )
    # Importing does not show a mismatch, and the build would only show it after calibrating.
    if remedies.mismatch(name, driver) and (said := builder_problem(name)):
        raise cannot_start(backend, said)
    return backend


def choose(choice: str) -> str:
    """Resolve `auto`, and refuse a backend that is not installed."""
    if choice != "auto" and choice not in MODULES:
        raise InputError(f"--backend {choice!r} is not one of auto, {', '.join(MODULES)}.")
    for name in MODULES:
        if choice in ("auto", name) and is_installed(name):
            return name
    driver = cuda.ask_driver()
    if choice == "rtx":
        raise MachineError(
            f"TensorRT-RTX is not installed. To get it: {remedies.install('rtx', driver)}"
        )
    steps = remedies.install("tensorrt", driver)
    if driver.gpu:
        raise MachineError(
            f"TensorRT is not installed. `trtq quantize` needs none. To get it: {steps}"
        )
    rtx = "" if choice == "auto" else "drop --backend"
    if not is_installed("rtx"):
        rtx = " and ".join(filter(None, [rtx, f"run `{remedies.install('rtx', driver)}`"]))
    raise MachineError(
        f"TensorRT is not installed, and there is {driver.problem}. For TensorRT-RTX, which builds "
        f"without one, {rtx}. `trtq quantize` needs neither. On a machine with a GPU: {steps}"
    )


def is_installed(name: str) -> bool:
    return _origin(name) is not None


def installed_version(name: str) -> str:
    """Import the backend in a child, where a broken one does no harm, and read its version."""
    if (loaded := sys.modules.get(MODULES[name])) and hasattr(loaded, "__version__"):
        return str(loaded.__version__)
    return _probe(name, _origin(name))


def mainline_version() -> str | None:
    """The version of mainline TensorRT, if one is installed and loads. Needs no GPU."""
    if not is_installed("tensorrt"):
        return None
    try:
        return installed_version("tensorrt")
    except MachineError:
        return None


def load(name: str) -> tuple[Any, Backend]:
    """Import the backend's module into this process."""
    try:
        trt = importlib.import_module(MODULES[name])
        backend = Backend(name, str(trt.__version__))
    except Exception as error:
        raise _cannot_load(name, f"{type(error).__name__}: {error}") from None
    return trt, supported(backend)


def supported(backend: Backend) -> Backend:
    if backend.is_too_old:
        raise MachineError(
            f"{backend} is too old: trtq needs 8.5 or later. Run `trtq quantize --target trt8` "
            f"and build its output with trtexec, or upgrade: {remedies.upgrade(cuda.ask_driver())}"
        )
    return backend


def builder_problem(name: str, timeout_s: float | None = None) -> str | None:
    """Make a Builder in a child, and return why that failed, if it did."""
    try:
        problem: str | None = call_in_child(f"{__name__}:_try_builder", name, timeout_s=timeout_s)
    except ChildDied as death:
        return f"the process that made a Builder {death.how}"
    return problem


def cannot_start(backend: Backend, said: str) -> MachineError:
    """The error for a null Builder or Runtime."""
    driver = cuda.ask_driver()
    mismatch = remedies.mismatch(backend.name, driver)
    cause = f", since {mismatch}" if mismatch else ""
    return MachineError(
        f"{backend} cannot start{cause}: {said or 'it gave no reason'}\n"
        f"To mend it: {remedies.start(backend.name, driver)}"
    )


def require_calibrator(backend: Backend, *, on_dla: bool = False) -> None:
    """Refuse what cannot run TensorRT's own calibration."""
    if on_dla and backend.has_calibrator:
        instead = "Or drop --implicit, and trtq calibrates on the CPU."
    elif on_dla:  # with no table to give it, dropping --implicit alone would be refused too
        instead = (
            "Drop --int8 and --implicit, and pass --fp16; or drop --implicit and --useDLACore."
        )
    else:
        instead = (
            "Dropping --implicit does the job: `trtq build --int8` and trtq.build(int8=True) "
            "calibrate on their own and give TensorRT a Q/DQ model."
        )
    if not backend.has_calibrator:
        raise MachineError(
            f"{backend} has no INT8 calibrator, which --implicit and trtq.EntropyCalibrator need. "
            f"{instead} {_way_to_a_calibrator(backend, on_dla)}"
        )
    try:
        cuda.require_pycuda("TensorRT's own calibration")
    except MachineError as error:
        other = instead if on_dla else "Or drop --implicit, and trtq calibrates on the CPU."
        raise MachineError(f"{error} {other}") from None


def require_options(backend: Backend, options: BuildOptions) -> None:
    """Refuse the builder options that `backend` lacks, or would ignore."""
    for flag, needed in _lacking(backend, options).items():
        where = ""
        if backend.name == "rtx":
            where = ", with --backend tensorrt" if cuda.gpu_name() else ", on a machine with a GPU"
        raise MachineError(
            f"{backend} does not support {flag}. Drop it, or use mainline TensorRT {needed}{where}."
        )


def how_to_load_a_plan_of(built_by: Backend) -> str | None:
    """The steps that install that very version, or None if there is no wheel of it to name."""
    if built_by.is_before(10):
        return None
    driver = cuda.ask_driver()
    has_only_cuda_12 = built_by.is_before(10, 13, 2)
    if has_only_cuda_12 and (driver.cuda_major or 12) >= 12:
        driver = replace(driver, cuda_version="12.0")  # a driver also runs earlier versions
    return remedies.install(built_by.name, driver, f"=={built_by.version}.*")


def _origin(name: str) -> str | None:
    """A mere folder of that name, which Python takes for a namespace package, has no origin."""
    try:
        spec = importlib.util.find_spec(MODULES[name])
    except ValueError:
        return "already imported"
    return spec.origin if spec else None


@functools.cache
def _probe(name: str, origin: str | None) -> str:
    try:
        return str(call_in_child(f"{__name__}:_report_version", name))
    except ChildDied as death:
        raise _cannot_load(name, f"the process that imported it {death.how}") from None


def _report_version(name: str, send: Send) -> str:
    return load(name)[1].version


def _try_builder(name: str, send: Send) -> str | None:
    trt, _ = load(name)
    try:
        messages = messages_of(trt)
        try:
            trt.Builder(messages.logger)
        except TypeError:  # how the bindings report a null builder
            return messages.take_errors() or "it gave no reason"
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _lacking(backend: Backend, options: BuildOptions) -> dict[str, str]:
    """The flags given that `backend` lacks, each with the mainline versions that have it."""
    rtx, level = backend.name == "rtx", options.hardware_compatibility_level
    lacking = {}
    if options.builder_optimization_level is not None and backend.is_before(8, 6):
        lacking["--builderOptimizationLevel"] = "8.6 or later"
    if options.version_compatible and (rtx or backend.is_before(8, 6)):
        lacking["--versionCompatible"] = "8.6 or later"
    if level == "ampere+" and (rtx or backend.is_before(8, 6)):
        lacking[f"--hardwareCompatibilityLevel={level}"] = "8.6 or later"
    if level == "sameComputeCapability" and (rtx or backend.is_before(10, 9)):
        needed = "10.9 to 10.x" if options.implicit else "10.9 or later"
        lacking[f"--hardwareCompatibilityLevel={level}"] = needed
    if options.sparsity != "disable" and rtx:  # it takes the flag, and writes the same plan
        needed = "8.5 to 10.x" if options.implicit else "8.5 or later"
        lacking[f"--sparsity={options.sparsity}"] = needed
    has_dla = backend.is_before(10, 8) or not (rtx or backend.is_before(11, 4, 1))
    if options.use_dla_core is not None and not has_dla:
        lacking["--useDLACore"] = "up to 10.7" if options.implicit else "up to 10.7, or from 11.4.1"
    return lacking


def _build_with_rtx(options: BuildOptions, driver: cuda.Driver) -> str:
    """How to turn a build for mainline TensorRT into one that TensorRT-RTX takes."""
    refused = [*given_flags(options, "implicit"), *_lacking(_ANY_RTX, options)]
    if options.baseline and driver.problem:
        refused.append("--baseline")
    if options.allow_gpu_fallback:
        refused.append("--allowGPUFallback")
    drop = f"drop {' and '.join(refused)} and " if refused else ""
    install = "" if is_installed("rtx") else f" after `{remedies.install('rtx', driver)}`"
    return f"{drop}pass --backend rtx{install}"


def _other_backend(broken: str, options: BuildOptions, driver: cuda.Driver) -> str:
    """A line that offers the other backend, if that one loads and can build here."""
    other = "tensorrt" if broken == "rtx" else "rtx"
    if not is_installed(other) or (other == "tensorrt" and driver.problem):
        return ""
    try:
        installed_version(other)
    except MachineError:
        return ""
    if other == "tensorrt":
        return "\nOr pass --backend tensorrt."
    return f"\nOr {_build_with_rtx(options, driver)}."


def _way_to_a_calibrator(backend: Backend, on_dla: bool) -> str:
    if on_dla:
        return "INT8 on DLA needs TensorRT 8.5 to 10.7, as in JetPack 6."
    driver = cuda.ask_driver()
    version = mainline_version() if backend.name == "rtx" else None
    if version and Backend("tensorrt", version).has_calibrator:
        where = "" if driver.gpu else " on a machine with a GPU"
        return f"For the calibrator itself, pass --backend tensorrt{where}."
    flag = ", and no --backend rtx" if backend.name == "rtx" else ""
    steps = remedies.install_calibrator(driver)
    return f"For the calibrator itself, use TensorRT 8.5 to 10.x{flag}: {steps}"


def _cannot_load(name: str, reason: str) -> MachineError:
    return MachineError(
        f"{TITLES[name]} is installed but does not load ({reason}). Reinstall it: "
        f"{remedies.reinstall(name, cuda.ask_driver())}"
    )
