"""How to get a TensorRT that works on this machine.

Each function returns steps that can follow a colon. None of them leads to a wheel that the driver
cannot run, or to pip for the TensorRT of a Jetson.
"""

from __future__ import annotations

from trtq.engine.tensorrt import cuda, jetson, wheels
from trtq.targets.releases import Release, spelled

_FROM_JETPACK = (
    "sudo apt install python3-libnvinfer, and make the environment with the system's "
    "python3 -m venv --system-site-packages"
)


def install(backend: str, driver: cuda.Driver, versions: str = "") -> str:
    """For a backend that is missing. With a GPU, what runs its engines comes too."""
    if _comes_with_jetpack(backend):
        return _FROM_JETPACK
    requirements = [wheels.requirement(backend, driver.cuda_major, versions)]
    if driver.gpu and not cuda.installed_version("cuda-bindings"):
        requirements.append(wheels.bindings_requirement(driver.cuda_major))
    return wheels.driver_first(driver.cuda_major) + wheels.install(backend, *requirements)


def reinstall(backend: str, driver: cuda.Driver) -> str:
    """For a backend that is broken, or built for a later CUDA. TensorRT 10 stays 10, so that its
    calibrator does.
    """
    if _comes_with_jetpack(backend):
        return _FROM_JETPACK.replace("install", "install --reinstall")
    was_10 = any(wheel.version.startswith("10.") for wheel in wheels.installed(backend))
    return install(backend, driver, "<11" if was_10 else "")


def upgrade(driver: cuda.Driver, least: Release | None = None) -> str:
    """For a mainline TensorRT that is too old for trtq, or for what takes the release `least`."""
    if jetson.is_jetson() and least:
        return f"flash a JetPack that has TensorRT {spelled(least)} or later"
    if jetson.is_jetson():
        return "flash JetPack 6 or later"
    return install("tensorrt", driver, f">={spelled(least)}" if least else ">=10")


def install_calibrator(driver: cuda.Driver) -> str:
    """For a machine with no TensorRT that has a calibrator."""
    if jetson.is_jetson():
        return f"use a JetPack that has TensorRT 8.5 to 10.x, then {_FROM_JETPACK}"
    if driver.gpu is None:  # this machine's driver and packages say nothing about that one's
        return f'on a machine with a GPU, pip install "tensorrt<11" pycuda  # {cuda.PYCUDA_NEEDS}'
    steps = install("tensorrt", driver, "<11")
    if cuda.installed_version("pycuda"):
        return steps
    # Apart, since a pycuda that does not compile would take the rest of its command with it.
    return f"{steps} && pip install pycuda  # {cuda.PYCUDA_NEEDS}"


def install_lean_runtime(version: str) -> str:
    """It must be of the very version that builds, and from the same source."""
    built_for = wheels.built_for("tensorrt")
    if built_for is None:
        major = version.partition(".")[0]
        return (
            f"install libnvinfer-lean{major} {version} from where TensorRT came, such as NVIDIA's "
            "apt repository"
        )
    return f'pip install "tensorrt-lean-cu{built_for}-libs=={version}.*"'


def mismatch(backend: str, driver: cuda.Driver) -> str | None:
    """Says so if the backend's wheel is for a later CUDA than the driver supports."""
    built_for = wheels.built_for(backend)
    if not wheels.is_too_new(built_for, driver.cuda_major):
        return None
    return f"its wheel is for CUDA {built_for}, and the driver supports CUDA {driver.cuda_version}"


def start(backend: str, driver: cuda.Driver) -> str:
    """For a backend that loads, and cannot make a Builder or a Runtime."""
    if driver.gpu is None and backend == "tensorrt":
        return driver.remedy
    if mismatch(backend, driver) or _comes_with_jetpack(backend):
        return reinstall(backend, driver)
    if wheels.built_for(backend) is None:  # from a container, an archive or a system package
        return f"use a build for the driver's CUDA, such as: {reinstall(backend, driver)}"
    return (
        "the wheel fits the driver, so check with nvidia-smi that the GPU has free memory, that "
        "this release still supports the GPU, and that LD_LIBRARY_PATH holds no other TensorRT"
    )


def _comes_with_jetpack(backend: str) -> bool:
    return backend == "tensorrt" and jetson.is_jetson()
