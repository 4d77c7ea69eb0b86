"""Whether this machine has a GPU, asked of the driver library so that it needs no package."""

from __future__ import annotations

import ctypes
import importlib
import sys
from dataclasses import dataclass

from trtq.engine.tensorrt import jetson, wheels
from trtq.errors import MachineError

PYCUDA_NEEDS = "it compiles on install, with g++ and the CUDA toolkit on PATH"
GET_A_GPU = "Run it on a machine with an NVIDIA GPU (in Docker, pass --gpus all)."

_NO_DEVICE = 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


@dataclass(frozen=True)
class Driver:
    """What the driver library says. Exactly one of `gpu` and `problem` is set."""

    gpu: str | None = None
    problem: str | None = None
    cuda_version: str | None = None
    capability: tuple[int, int] | None = None  # the GPU's

    @property
    def cuda_major(self) -> int | None:
        return int(self.cuda_version.partition(".")[0]) if self.cuda_version else None

    @property
    def remedy(self) -> str:
        """For `problem`. Where there is a driver, the user is already on a machine with a GPU."""
        if self.cuda_version:
            return "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        return GET_A_GPU


NO_DRIVER = Driver(problem="no GPU")


def ask_driver() -> Driver:
    """Describe the calling thread's GPU, else the first. Creates no CUDA context."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return NO_DRIVER
    number = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(number))
    version = f"{number.value // 1000}.{number.value % 1000 // 10}" if number.value else None
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    status = library.cuInit(0)
    if not status and library.cuCtxGetDevice(ctypes.byref(device)):
        status = library.cuDeviceGet(ctypes.byref(device), 0)
    status = (
        status
        or library.cuDeviceGetName(name, len(name), device)
        or library.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        or library.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    )
    if status:
        why = "sees no device" if status == _NO_DEVICE else f"fails with CUDA error {status}"
        return Driver(problem=f"no GPU (the driver {why})", cuda_version=version)
    gpu = f"{name.value.decode(errors='replace')} (sm_{major.value}{minor.value})"
    return Driver(gpu=gpu, cuda_version=version, capability=(major.value, minor.value))


def gpu_name() -> str | None:
    """The GPU's name and compute capability, as in `NVIDIA A10 (sm_86)`."""
    return ask_driver().gpu


def why_cannot_run() -> str | None:
    """None when engines can be run here, else a few words on what is missing."""
    driver = ask_driver()
    return driver.problem or _library_problem(driver)


def require_gpu(purpose: str) -> str:
    """Return the GPU's name, or raise because `purpose` needs it and cuda-bindings or pycuda."""
    driver = ask_driver()
    if driver.gpu is None:
        raise _no_gpu(purpose, driver)
    if problem := _library_problem(driver):
        raise MachineError(
            f"{purpose} needs cuda-bindings or pycuda, and there is {problem}. "
            f"To get one: {install_library(driver)}"
        )
    return driver.gpu


def require_pycuda(purpose: str) -> None:
    """Raise because `purpose` needs a GPU and pycuda itself."""
    driver = ask_driver()
    if driver.gpu is None:
        raise _no_gpu(purpose, driver)
    if problem := pycuda_problem():
        raise MachineError(
            f"{purpose} needs pycuda, and there is {problem}. Run `{install_pycuda()}`: "
            f"{PYCUDA_NEEDS}."
        )


def pycuda_problem() -> str | None:
    return _import_problem("pycuda", "pycuda.driver")


def install_pycuda() -> str:
    """pip would take a broken one for installed, or reuse the wheel that it compiled before."""
    if installed_version("pycuda"):
        return "pip install --force-reinstall --no-deps --no-cache-dir pycuda"
    return "pip install pycuda"


def install_library(driver: Driver) -> str:
    """The steps that let engines run, where neither library does."""
    if jetson.is_jetson() and wheels.is_too_new(wheels.OLDEST_CUDA, driver.cuda_major):
        return f"{install_pycuda()}  # {PYCUDA_NEEDS}"  # its driver is part of JetPack
    return wheels.driver_first(driver.cuda_major) + _install_bindings(driver)


def bindings_are_too_new(driver: Driver) -> bool:
    """cuda-bindings has the version of the CUDA that it was built for."""
    version = installed_version("cuda-bindings")
    built_for = int(version.partition(".")[0]) if version else None
    return wheels.is_too_new(built_for, driver.cuda_major)


def installed_version(distribution: str) -> str | None:
    from importlib import metadata  # slow, and a build's child process does not need it

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _install_bindings(driver: Driver) -> str:
    again = "--force-reinstall " if installed_version("cuda-bindings") else ""
    return f"pip install {again}{wheels.bindings_requirement(driver.cuda_major)}"


def _no_gpu(purpose: str, driver: Driver) -> MachineError:
    return MachineError(f"{purpose} needs a GPU, and there is {driver.problem}. {driver.remedy}")


def _library_problem(driver: Driver) -> str | None:
    pycuda = pycuda_problem()
    if pycuda is None:
        return None
    bindings = _import_problem("cuda-bindings", "cuda.bindings.driver")
    if bindings is None and bindings_are_too_new(driver):
        bindings = f"no cuda-bindings for the driver's CUDA {driver.cuda_version}"
    return None if bindings is None else f"{bindings} and {pycuda}"


def _import_problem(library: str, module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            return f"no {library}"
        return f"no {library} that loads ({error})"
    return None
