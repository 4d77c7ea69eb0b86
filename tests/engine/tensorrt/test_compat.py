"""Finding a backend, and what each version is allowed to be asked."""

import sys

import pytest

import trtq
from trtq.engine.tensorrt import compat, cuda, lean
from trtq.engine.tensorrt.build.builder import check_request
from trtq.engine.tensorrt.compat import Backend

RTX = Backend("rtx", "1.7.1")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a `tensorrt` with the given source, on a machine with no GPU."""
    monkeypatch.setattr(cuda, "ask_driver", lambda: cuda.Driver(problem="no GPU"))
    monkeypatch.delitem(sys.modules, "tensorrt", raising=False)

    def write(source):
        (tmp_path / "site").mkdir()
        (tmp_path / "site" / "tensorrt.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / "site")

    return write


@pytest.mark.parametrize(
    ("backend", "target", "strongly_typed", "has_calibrator"),
    [
        (Backend("tensorrt", "8.5.2.2"), "trt8", False, True),
        (Backend("tensorrt", "10.7.0.post1"), "trt10", True, True),
        (Backend("tensorrt", "11.0.0.114"), "trt10", True, False),
        (RTX, "trt10", True, False),
    ],
)
def test_what_each_version_is(backend, target, strongly_typed, has_calibrator):
    assert backend.target.name == target
    assert (backend.strongly_typed, backend.has_calibrator) == (strongly_typed, has_calibrator)


@pytest.mark.parametrize(
    ("options", "refused", "accepted"),
    [
        ({"builder_optimization_level": 0}, ["8.5.2"], ["8.6.1", "rtx"]),
        ({"version_compatible": True}, ["8.5.2", "rtx"], ["8.6.1"]),
        ({"hardware_compatibility_level": "ampere+"}, ["8.5.2", "rtx"], ["8.6.1"]),
        ({"hardware_compatibility_level": "sameComputeCapability"}, ["10.8.0", "rtx"], ["10.9.0"]),
        ({"fp16": True, "use_dla_core": 0}, ["10.16.1", "11.4.0", "rtx"], ["10.7.0", "11.4.1"]),
        ({"int8": True, "implicit": True}, ["11.0.0", "rtx"], []),
    ],
)
def test_options_that_a_version_lacks_are_refused(options, refused, accepted, monkeypatch):
    monkeypatch.setattr(lean, "lean_runtime_problem", lambda: None)

    def check(version):
        backend = RTX if version == "rtx" else Backend("tensorrt", version)
        check_request(backend, trtq.BuildOptions(**options))

    for version in accepted:
        check(version)
    for version in refused:
        with pytest.raises(trtq.MachineError, match="Drop"):
            check(version)


def test_mistaken_requests_are_input_errors():
    with pytest.raises(trtq.InputError, match=r"missing\.so does not exist"):
        check_request(RTX, trtq.BuildOptions(plugins="missing.so"))
    with pytest.raises(trtq.InputError, match="DLA does not run FP32"):
        check_request(Backend("tensorrt", "10.3.0"), trtq.BuildOptions(use_dla_core=0))


def test_nothing_installed_gives_the_install_command(monkeypatch):
    for module in compat.MODULES.values():
        monkeypatch.setitem(sys.modules, module, None)
    for choice, command in (("auto", "tensorrt"), ("rtx", "tensorrt-rtx")):
        with pytest.raises(trtq.MachineError, match=f"pip install {command}"):
            compat.find_backend(choice)
    assert compat.mainline_version() is None


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise ImportError('libnvinfer.so.10: not found')", "does not load.*libnvinfer.so.10"),
        ("import os; os.abort()", "does not load.*SIGABRT"),
        ("__version__ = '8.2.1'", "too old"),
    ],
)
def test_a_broken_tensorrt_is_found_without_harm(install, source, message):
    install(source)
    with pytest.raises(trtq.MachineError, match=message):
        compat.find_backend()
    assert compat.mainline_version() is None


def test_mainline_with_no_gpu_has_a_version_and_cannot_build(install):
    install("print('noise'); __version__ = '10.3.0'")
    assert compat.mainline_version() == "10.3.0"
    with pytest.raises(trtq.MachineError, match=r"there is no GPU.*--backend rtx"):
        compat.find_backend()
    with pytest.raises(trtq.MachineError, match=r"needs a GPU.*drop --implicit"):
        compat.require_calibrator(Backend("tensorrt", "10.3.0"))
