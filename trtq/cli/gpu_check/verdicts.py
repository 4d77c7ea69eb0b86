"""How a check ends. It returns what it measured, or raises `Lacking` or `Missed`."""

from __future__ import annotations

from trtq.engine.tensorrt import compat, cuda
from trtq.targets.format_support import SUPPORT


class Lacking(Exception):
    """The machine lacks something that the check needs."""


class Missed(Exception):
    """The check ran, and what it measured is wrong."""


def judge(passed: bool, measured: str) -> str:
    if not passed:
        raise Missed(measured)
    return measured


def needs_gpu() -> None:
    if reason := cuda.why_cannot_run():
        raise Lacking(reason)


def needs_pycuda() -> None:
    needs_gpu()
    if reason := cuda.pycuda_problem():
        raise Lacking(reason)


def needs_backend() -> compat.Backend:
    """A TensorRT that is installed and does not work is a failure, and not a lack."""
    needs_gpu()
    if not any(map(compat.is_installed, compat.MODULES)):
        raise Lacking("no TensorRT")
    return compat.find_backend()


def needs_format(name: str) -> compat.Backend:
    backend, driver = needs_backend(), cuda.ask_driver()
    if name not in backend.target.formats:
        raise Lacking(f"{backend} has no {name.upper()}")
    if driver.capability and not SUPPORT[name].runs_on(driver.capability):
        raise Lacking(f"{driver.gpu} has no {name.upper()}")
    return backend


def needs_calibrator() -> compat.Backend:
    backend = needs_backend()
    if not backend.has_calibrator:
        raise Lacking(f"{backend} has no calibrator")
    needs_pycuda()
    return backend
