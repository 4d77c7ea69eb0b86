"""Which of NVIDIA's wheels are installed, and the pip command that gets those that a driver runs.

A wheel is built for one major version of CUDA, and runs on a driver for that version or a later
one. The plain names `tensorrt` and `tensorrt-rtx` stand for the CUDA 13 wheels. The wheels for
different versions write to the same folders, so one must be removed before another is installed.

`driver_cuda` is the major version of CUDA that the driver supports, or None with no driver.
"""

from __future__ import annotations

import importlib.metadata
import re
from dataclasses import dataclass

PROJECTS = {"tensorrt": "tensorrt", "rtx": "tensorrt-rtx"}
OLDEST_DRIVER = {12: "r525", 13: "r580"}
OLDEST_CUDA, NEWEST_CUDA = min(OLDEST_DRIVER), max(OLDEST_DRIVER)
_BINDINGS = {12: '"cuda-bindings>=12.8,<13"', 13: '"cuda-bindings>=13,<14"'}


@dataclass(frozen=True)
class Wheel:
    name: str
    version: str
    cuda: int | None  # None if the name does not say


def installed(backend: str) -> list[Wheel]:
    """The backend's wheels. There are none where it came with JetPack or from a system package."""
    pattern = re.compile(rf"{PROJECTS[backend]}(?:-cu(\d+))?(?:-libs|-bindings)?")
    found = {}
    for distribution in importlib.metadata.distributions():
        name = (distribution.metadata["Name"] or "").lower().replace("_", "-")
        match = pattern.fullmatch(name)
        if match and name not in found:
            cuda = int(match[1]) if match[1] else None
            found[name] = Wheel(name, distribution.version, cuda)
    return [found[name] for name in sorted(found)]


def built_for(backend: str) -> int | None:
    """The CUDA of the backend's wheels. If several are installed over each other, the newest."""
    return max((wheel.cuda for wheel in installed(backend) if wheel.cuda), default=None)


def is_too_new(cuda: int | None, driver_cuda: int | None) -> bool:
    return cuda is not None and driver_cuda is not None and cuda > driver_cuda


def requirement(backend: str, driver_cuda: int | None, versions: str = "") -> str:
    """The backend's wheel for this driver, quoted for a shell. `versions` is as in `<11`."""
    name = PROJECTS[backend]
    if driver_cuda is not None:
        name += f"-cu{_wheel_cuda(driver_cuda)}"
    return f'"{name}{versions}"' if versions else name


def bindings_requirement(driver_cuda: int | None) -> str:
    return "cuda-bindings" if driver_cuda is None else _BINDINGS[_wheel_cuda(driver_cuda)]


def install(backend: str, *requirements: str) -> str:
    """The command that puts `requirements` in place of whatever wheels the backend has."""
    command = f"pip install {' '.join(requirements)}"
    present = [wheel.name for wheel in installed(backend)]
    if present:
        return f"pip uninstall -y {' '.join(present)} && {command}"
    return command


def driver_first(driver_cuda: int | None) -> str:
    """What must come before any install command where no wheel fits the driver, else nothing."""
    if is_too_new(OLDEST_CUDA, driver_cuda):
        return f"update the NVIDIA driver to {OLDEST_DRIVER[OLDEST_CUDA]} or later, then "
    return ""


def _wheel_cuda(driver_cuda: int) -> int:
    return min(max(driver_cuda, OLDEST_CUDA), NEWEST_CUDA)
