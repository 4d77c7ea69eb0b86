"""What this machine has, what it lacks, and the command that mends each lack.

Every native library is imported in a child process, so that a broken one is a finding.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import platform
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from trtq.engine.tensorrt import compat, cuda, jetson, remedies, wheels
from trtq.engine.tensorrt.child import ChildDied, Send, call_in_child
from trtq.errors import MachineError, TrtqError

_CUDA_PROVIDER = "CUDAExecutionProvider"
_USE_GPU_BUILD = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
_ALL_CORES_ON = "sudo nvpmodel -m N, with a mode that /etc/nvpmodel.conf lists with every core on"
_CUDA_CALLS = "CUDA calls"
_MOST_SECONDS = 60  # for one child, in which a driver or a library can hang
_TRTEXEC_FOLDERS = ("/usr/src/tensorrt/bin", "/opt/tensorrt/bin")


@dataclass(frozen=True)
class Diagnosis:
    name: str
    ok: bool
    detail: str
    remedy: str | None = None


def diagnose() -> list[Diagnosis]:
    """The pieces first, then the commands that they allow. Never raises."""
    driver = _driver()
    checks: dict[str, Callable[[str], Diagnosis]] = {
        "Python": lambda name: Diagnosis(name, True, platform.python_version()),
        "onnx": lambda name: _package(name, "onnx", "pip install onnx"),
        "ONNX Runtime": _onnx_runtime,
        "ONNX Runtime on CUDA": lambda name: _cuda_provider(name, driver),
        "GPU": lambda name: _gpu(name, driver),
    }
    if jetson.is_jetson():
        checks["Jetson"] = _jetson
    for backend, title in compat.TITLES.items():
        checks[title] = partial(_backend, backend=backend, driver=driver)
    checks["pycuda"] = lambda name: _pycuda(name, driver)
    checks["cuda-bindings"] = lambda name: _cuda_bindings(name, driver)
    checks["trtexec"] = _trtexec
    pieces = _run_all(checks)

    # What loads is then put to use, since importing shows no mismatch with the driver.
    trials: dict[str, Callable[[str], Diagnosis]] = {}
    for backend, title in compat.TITLES.items():
        if pieces[title].ok:
            trials[_builder_of(title)] = partial(_builder, backend=backend, driver=driver)
    if driver.gpu and (pieces["pycuda"].ok or pieces["cuda-bindings"].ok):
        trials[_CUDA_CALLS] = _cuda_calls
    pieces |= _run_all(trials)
    return [*pieces.values(), *_commands(pieces, driver)]


def find_trtexec() -> str | None:
    return shutil.which("trtexec") or shutil.which(
        "trtexec", path=os.pathsep.join(_TRTEXEC_FOLDERS)
    )


def _run_all(checks: Mapping[str, Callable[[str], Diagnosis]]) -> dict[str, Diagnosis]:
    with ThreadPoolExecutor(4) as pool:
        return {found.name: found for found in pool.map(_guarded, checks, checks.values())}


def _guarded(name: str, check: Callable[[str], Diagnosis]) -> Diagnosis:
    try:
        return check(name)
    except Exception as error:
        return Diagnosis(name, False, f"could not be checked: {_first_line(error)}")


def _builder_of(title: str) -> str:
    return f"{title}'s Builder"


def _commands(pieces: Mapping[str, Diagnosis], driver: cuda.Driver) -> list[Diagnosis]:
    def command(name: str, detail: str, *needs: Diagnosis) -> Diagnosis:
        if missing := [need for need in needs if not need.ok]:
            names = " and ".join(need.name for need in missing)
            return Diagnosis(name, False, f"needs {names}", missing[0].remedy)
        return Diagnosis(name, True, detail)

    base, gpu = (pieces["onnx"], pieces["ONNX Runtime"]), pieces["GPU"]
    mainline, rtx = (
        pieces.get(_builder_of(title), pieces[title]) for title in ("TensorRT", "TensorRT-RTX")
    )
    has_mainline = compat.is_installed("tensorrt")
    if gpu.ok and (mainline.ok or not rtx.ok) and (has_mainline or not compat.is_installed("rtx")):
        backend, title = mainline, "TensorRT"
    else:
        backend, title = rtx, "TensorRT-RTX"
    flag = ", given --backend rtx" if has_mainline and backend is rtx else ""

    version = pieces["TensorRT"].detail
    if pieces["TensorRT"].ok and compat.Backend("tensorrt", version).has_calibrator:
        calibrator = mainline
    else:
        steps = remedies.install_calibrator(driver)
        calibrator = Diagnosis("TensorRT 8.5 to 10.x", False, "", steps)

    library = pieces["pycuda"] if pieces["pycuda"].ok else pieces["cuda-bindings"]
    calls = pieces.get(_CUDA_CALLS, library)
    return [
        command("trtq quantize, calibrate, check, compare, qdq-to-dq", "on the CPU", *base),
        command("trtq build", f"with {title}{flag}", *base, backend),
        command("trtq build --implicit", "with TensorRT", *base, gpu, calibrator, pieces["pycuda"]),
        command("trtq bench, and running engines", f"with {title}", gpu, backend, calls),
    ]


def _package(name: str, module: str, install: str) -> Diagnosis:
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        return Diagnosis(name, False, "not installed", install)
    try:
        version = _in_child("_import", module) or cuda.installed_version(name)
        return Diagnosis(name, True, version or "loads")
    except MachineError as error:
        again = install.replace("install", "install --force-reinstall", 1)
        return Diagnosis(name, False, f"installed, but does not load: {error}", again)


def _onnx_runtime(name: str) -> Diagnosis:
    found = _package(name, "onnxruntime", "pip install onnxruntime")
    is_broken = not found.ok and importlib.util.find_spec("onnxruntime") is not None
    if is_broken and jetson.is_jetson() and jetson.offline_cores():
        return replace(found, remedy=_ALL_CORES_ON)
    return found


def _jetson(name: str) -> Diagnosis:
    if cores := jetson.offline_cores():
        listed = ", ".join(map(str, cores))
        detail = f"CPU cores {listed} are offline, which can make ONNX Runtime abort"
        return Diagnosis(name, False, detail, _ALL_CORES_ON)
    return Diagnosis(name, True, "all CPU cores are online")


def _backend(name: str, backend: str, driver: cuda.Driver) -> Diagnosis:
    if not compat.is_installed(backend):
        steps = remedies.install(backend, driver)
        if backend == "tensorrt" and driver.gpu is None:
            steps = f"on a machine with a GPU, {steps}"
        return Diagnosis(name, False, "not installed", steps)
    try:
        version = _in_child("_import", compat.MODULES[backend])
        if version is None:
            raise MachineError("the module has no version")
    except MachineError as error:
        detail = f"installed, but does not load: {error}"
        return Diagnosis(name, False, detail, remedies.reinstall(backend, driver))
    if compat.Backend(backend, version).is_too_old:
        return Diagnosis(name, False, f"{version} is older than 8.5", remedies.upgrade(driver))
    return Diagnosis(name, True, version)


def _builder(name: str, backend: str, driver: cuda.Driver) -> Diagnosis:
    problem = compat.builder_problem(backend, _MOST_SECONDS)
    mismatch = remedies.mismatch(backend, driver)
    if problem or mismatch:
        findings = [f"does not start: {problem.splitlines()[0]}" if problem else None, mismatch]
        detail = "; ".join(filter(None, findings))
        return Diagnosis(name, False, detail, remedies.start(backend, driver))
    built_for = wheels.built_for(backend)
    if built_for and driver.cuda_version:
        detail = f"starts; its wheel is for CUDA {built_for}, which the driver runs"
        return Diagnosis(name, True, detail)
    return Diagnosis(name, True, "starts")


def _driver() -> cuda.Driver:
    try:
        return cuda.Driver(**_in_child("_ask_driver", None))
    except Exception as error:
        return cuda.Driver(problem=f"no GPU (asking the driver failed: {_first_line(error)})")


def _gpu(name: str, driver: cuda.Driver) -> Diagnosis:
    if driver.gpu:
        return Diagnosis(name, True, f"{driver.gpu}, with a driver for CUDA {driver.cuda_version}")
    detail = "no NVIDIA driver was found" if driver == cuda.NO_DRIVER else str(driver.problem)
    return Diagnosis(name, False, detail, driver.remedy)


def _pycuda(name: str, driver: cuda.Driver) -> Diagnosis:
    if importlib.util.find_spec("pycuda") is None:
        detail = f"not installed (optional: --implicit; {cuda.PYCUDA_NEEDS})"
        return Diagnosis(name, False, detail, cuda.install_pycuda())
    found = _package(name, "pycuda.driver", "pip install pycuda")
    if found.ok:
        return found
    if driver.cuda_version is None:
        return Diagnosis(name, False, "installed, but there is no driver", cuda.GET_A_GPU)
    return replace(found, remedy=cuda.install_pycuda())


def _cuda_bindings(name: str, driver: cuda.Driver) -> Diagnosis:
    steps, version = cuda.install_library(driver), cuda.installed_version(name)
    if version is None:
        detail = "not installed (runs engines where there is no pycuda; CUDA graphs in bench)"
        return Diagnosis(name, False, detail, steps)
    if cuda.bindings_are_too_new(driver):
        detail = f"{version} is for a later CUDA than the driver's {driver.cuda_version}"
        return Diagnosis(name, False, detail, steps)
    found = _package(name, "cuda.bindings.driver", "pip install cuda-bindings")
    return found if found.ok else replace(found, remedy=steps)


def _cuda_calls(name: str) -> Diagnosis:
    try:
        return Diagnosis(name, True, f"work, through {_in_child('_try_cuda_calls', None)}")
    except MachineError as error:
        remedy = "Check with nvidia-smi that the GPU has free memory and is not held exclusively."
        return Diagnosis(name, False, f"fail: {error}", remedy)


def _cuda_provider(name: str, driver: cuda.Driver) -> Diagnosis:
    """Both builds install one folder, so the later replaces the other while pip lists both."""
    try:
        state = _in_child("_try_cuda_provider", None)
    except MachineError as error:
        state = str(error)
    if state == "works":
        return Diagnosis(name, True, "--device cuda works")
    if state != "absent":
        remedy = 'pip install "onnxruntime-gpu[cuda,cudnn]"' if driver.gpu else driver.remedy
        return Diagnosis(name, False, f"does not start: {state}", remedy)
    if cuda.installed_version("onnxruntime-gpu") is None:
        steps = _USE_GPU_BUILD if driver.gpu else f"on a machine with a GPU, {_USE_GPU_BUILD}"
        return Diagnosis(name, False, "not installed (optional: --device cuda)", steps)
    detail = "onnxruntime was installed over onnxruntime-gpu, and replaced its CUDA provider"
    return Diagnosis(name, False, detail, _USE_GPU_BUILD)


def _trtexec(name: str) -> Diagnosis:
    if path := find_trtexec():
        return Diagnosis(name, True, path)
    remedy = "apt install libnvinfer-bin, from NVIDIA's repository (the pip packages lack it)"
    return Diagnosis(name, False, "not found (optional: trtq does not call it)", remedy)


def _in_child(function: str, argument: Any) -> Any:
    try:
        return call_in_child(f"{__name__}:{function}", argument, timeout_s=_MOST_SECONDS)
    except ChildDied as death:
        raise MachineError(f"the process that loaded it {death.how}") from None


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).split("\n")[0][:300]


# The functions below run in the child.


def _import(module: str, send: Send) -> str | None:
    try:
        return getattr(importlib.import_module(module), "__version__", None)
    except Exception as error:
        raise MachineError(_first_line(error)) from None


def _ask_driver(_: None, send: Send) -> dict[str, Any]:
    return asdict(cuda.ask_driver())


def _try_cuda_calls(_: None, send: Send) -> str:
    """What an engine needs: a context, both kinds of memory, a copy and a pair of events."""
    from trtq.engine.tensorrt.run.cuda_memory import Buffer, Gpu

    try:
        gpu = Gpu("trtq doctor")
        with gpu.current():
            stream, start, end = gpu.api.stream(), gpu.api.event(), gpu.api.event()
            buffer = Buffer(gpu)
            buffer.reserve(1024)
            start.record(stream)
            buffer.upload(stream)
            end.record(stream)
            stream.synchronize()
            start.time_till(end)
    except TrtqError as error:  # its own advice would be to run doctor
        raise MachineError(_first_line(error.__context__ or error)) from None
    return gpu.api.library


def _try_cuda_provider(_: None, send: Send) -> str:
    """A listed provider may still lack its libraries, and then falls back in silence."""
    try:
        import onnxruntime
        from onnx import TensorProto, helper

        if _CUDA_PROVIDER not in onnxruntime.get_available_providers():
            return "absent"
        if hasattr(onnxruntime, "preload_dlls"):
            onnxruntime.preload_dlls()
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
        graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "probe", [x], [y])
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), providers=[_CUDA_PROVIDER]
        )
        return "works" if _CUDA_PROVIDER in session.get_providers() else "it fell back to the CPU"
    except Exception as error:
        return _first_line(error)
