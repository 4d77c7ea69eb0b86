"""Running tests where a version's real bindings, the double and the test driver are installed.

A process can load one TensorRT, and must find the driver at start-up. So each version gets a
server, which forks for every test: a test there may change the environment, or crash.
"""

import contextlib
import functools
import importlib
import inspect
import json
import logging
import os
import runpy
import subprocess
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest

from tests.doubles import layout

CALIBRATING = ("8.6", "10.3", "10.16")
EVERY = (*layout.MAINLINE, "rtx")
WHEELS_ONLY = ("10.3+bindings12", "11.4+bindings13")
_CUDA_LIBRARIES = {
    "": (layout.PYCUDA, layout.CUDA_BINDINGS),
    "bindings12": (layout.CUDA_12_BINDINGS,),
    "bindings13": (layout.CUDA_BINDINGS,),
}
_PRELOADED = (
    "numpy.ma",
    "tests.nets",
    "trtq.commands.build",
    "trtq.commands.quantize",
    "trtq.engine.tensorrt.build.worker",
)


def on(*versions):
    """Run the test on each version. It may take `version` and `tmp_path`, its current folder.

    A machine has pycuda and cuda-bindings. One such as `10.3+bindings13` has only the latter.
    """

    def decorate(test):
        @pytest.mark.parametrize("version", versions)
        def remote(version, tmp_path):
            server, output = _server(version), tmp_path / "output.txt"
            release = version.partition("+")[0]
            request = [inspect.getfile(test), test.__name__, release, str(tmp_path), str(output)]
            print(json.dumps(request), file=server.stdin, flush=True)
            status = server.stdout.readline().strip()
            assert status, f"the server for {version} did not start"
            said = output.read_text()
            if status != "0" or "PyCUDA WARNING" in said or "Exception ignored" in said:
                pytest.fail(f"status {status}\n{said}", pytrace=False)

        remote.original, remote.__doc__ = test, test.__doc__
        return remote

    return decorate


@contextlib.contextmanager
def logged():
    """Collect what trtq logs."""
    lines, logger = [], logging.getLogger("trtq")
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)


def _environment(machine):
    version, _, only = machine.partition("+")
    cuda = _CUDA_LIBRARIES[only]
    rtx = version == "rtx"
    libraries = [layout.DRIVER]
    if not rtx:
        libraries.append(layout.bindings("8.6" if version == "8.5" else version))
    if version.startswith("8.") and sys.version_info >= (3, 12):
        pytest.skip("TensorRT 8.6 has no bindings for this Python")
    if not all(map(layout.is_installed, (*libraries, *cuda))):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("the real TensorRT bindings and pycuda are not set up: run scripts/setup-bindings")
    double = layout.DOUBLES / ("rtx" if rtx else "mainline")
    path = (double, *libraries, *cuda, layout.REPOSITORY)
    inherited = filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "LD_LIBRARY_PATH": os.pathsep.join([*map(str, libraries), *inherited]),
        "DOUBLE_BINDINGS": "tensorrt_rtx_bindings" if rtx else "tensorrt_bindings",
        "DOUBLE_VERSION": "8.5.2.2" if version == "8.5" else "",
        "OPENBLAS_NUM_THREADS": "1",
    }


@functools.cache
def _server(version):
    module = "tensorrt_rtx" if version.startswith("rtx") else "tensorrt"
    cuda = "cuda.bindings.driver" if "+" in version else "pycuda.driver"
    return subprocess.Popen(
        [sys.executable, "-m", __name__, module, cuda],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=_environment(version),
        cwd=layout.REPOSITORY,
    )


def _serve(module, cuda):
    # cuda-bindings prefers a driver that is already loaded to one in the system's folders.
    # What is imported here need not be again in each test's fork.
    for name in ("tests.doubles.driver", module, cuda, *_PRELOADED):
        importlib.import_module(name)
    # Polygraphy reads this when it is imported. Builds in real processes test that trtq sets it.
    with mock.patch.dict(os.environ, POLYGRAPHY_USE_TENSORRT_RTX=str(int("rtx" in module))):
        importlib.import_module("polygraphy.backend.trt")
    warm_builds = importlib.import_module("tests.doubles.warm_builds")
    sys.modules["trtq.engine.building"].require_parsed = lambda *_: None  # as conftest.py does
    for line in sys.stdin:
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        else:
            warm_builds.install()
            _run(*json.loads(line))


def _run(file, name, version, folder, output):
    status = 1
    try:
        descriptor = os.open(output, os.O_WRONLY | os.O_CREAT)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        os.chdir(folder)
        test = runpy.run_path(file)[name].original
        known = {"version": version, "tmp_path": Path(folder)}
        test(*(known[parameter] for parameter in inspect.signature(test).parameters))
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
