"""Following every remedy that `build` offers, on each kind of machine, until the build can start.

The machine is a record, and a remedy is read from the message as a user would read it.
"""

import itertools
import re
import shlex
from dataclasses import dataclass, replace
from importlib import metadata

import pytest

import trtq
from tests.doubles.layout import REPOSITORY
from trtq.engine.tensorrt import compat, cuda, jetson, lean, remedies, wheels
from trtq.engine.tensorrt.build.builder import check_request

FLAGS = {
    "--int8": {"int8": True},
    "--fp16": {"fp16": True},
    "--implicit": {"implicit": True},
    "--baseline": {"baseline": True},
    "--versionCompatible": {"version_compatible": True},
    "--useDLACore": {"use_dla_core": 0},
}
REQUESTS = (
    "--int8",
    "--int8 --implicit",
    "--int8 --baseline",
    "--int8 --versionCompatible",
    "--int8 --implicit --versionCompatible",
    "--int8 --implicit --useDLACore",
    "--useDLACore",
)


@dataclass(frozen=True)
class Machine:
    driver: int | None = None  # its CUDA; None with no GPU
    tensorrt: tuple[str, int] | None = None  # the version, and the wheel's CUDA
    rtx: int | None = None
    bindings: int | None = None
    pycuda: bool = False
    backend: str = "auto"
    flags: frozenset[str] = frozenset()
    lean: bool = False


def enter(machine, patch):
    def installed(backend):
        version, built_for = machine.tensorrt or (None, None)
        if backend == "rtx":
            version, built_for = "1.7.1", machine.rtx
        name = f"{wheels.PROJECTS[backend]}-cu{built_for}"
        return [wheels.Wheel(name, version, built_for)] if built_for else []

    versions = {
        "cuda-bindings": machine.bindings and f"{machine.bindings}.9.0",
        "pycuda": "2026.1" if machine.pycuda else None,
    }
    driver = cuda.NO_DRIVER
    if machine.driver:
        driver = cuda.Driver(gpu="A10", cuda_version=f"{machine.driver}.4")
    patch.setattr(cuda, "ask_driver", lambda: driver)
    patch.setattr(cuda, "installed_version", versions.get)
    patch.setattr(cuda, "_import_problem", lambda name, _: None if versions[name] else f"no {name}")
    patch.setattr(jetson, "is_jetson", lambda: False)
    patch.setattr(wheels, "installed", installed)
    patch.setattr(compat, "is_installed", lambda name: bool(installed(name)))
    patch.setattr(compat, "installed_version", lambda name: installed(name)[0].version)
    patch.setattr(compat, "builder_problem", lambda name: "error 35")
    patch.setattr(lean, "lean_runtime_problem", lambda: None if machine.lean else "no such file")


def refusal(machine):
    """What `build` says before it starts work, or None."""
    keywords = {key: value for flag in machine.flags for key, value in FLAGS[flag].items()}
    with pytest.MonkeyPatch.context() as patch:
        enter(machine, patch)
        try:
            options = trtq.BuildOptions(backend=machine.backend, **keywords)
            check_request(compat.find_backend(options.backend, options), options)
            if options.baseline:
                cuda.require_gpu("--baseline")
        except trtq.TrtqError as error:
            return str(error)
    return None


def after_pip(machine, commands):
    for command in commands.split(" && "):
        _, verb, *words = shlex.split(command)
        for word in words:
            built_for = 12 if "cu12" in word or "<13" in word else 13
            if word.startswith("tensorrt-rtx"):
                assert verb == "uninstall" or not machine.rtx, "installed over another wheel"
                machine = replace(machine, rtx=built_for if verb == "install" else None)
            elif word.startswith("tensorrt-lean"):
                assert word == "tensorrt-lean-cu{1}-libs=={0}.*".format(*machine.tensorrt)
                machine = replace(machine, lean=True)
            elif word.startswith("tensorrt"):
                assert verb == "uninstall" or not machine.tensorrt, "installed over another wheel"
                wheel = ("10.16.1" if "<11" in word else "11.4.1", built_for)
                machine = replace(machine, tensorrt=wheel if verb == "install" else None)
            elif word.startswith("cuda-bindings"):
                machine = replace(machine, bindings=built_for)
            elif word == "pycuda":
                machine = replace(machine, pycuda=True)
    return machine


def ways_out(machine, message):
    """The machine and the command after each alternative in `message`."""
    for offer in re.split(r"(?<=[a-z`.])\. (?=[A-Z`])|\n|[,;] or (?!from)", message):
        after = machine
        if "on a machine with" in offer.lower():
            after = replace(after, driver=13)
            if "pip install" in offer:  # a fresh one
                after = Machine(13, backend=after.backend, flags=after.flags)
        if "update the NVIDIA driver" in offer:
            after = replace(after, driver=12)
        if commands := re.search(r"pip (un)?install[^`#]*", offer):
            after = after_pip(after, commands[0])
        if re.search("(drop|no) --backend", offer):
            after = replace(after, backend="auto")
        elif chosen := re.search(r"--backend (\w+)", offer):
            after = replace(after, backend=chosen[1])
        if "use mainline TensorRT up to 10.7" in offer:
            after = replace(after, tensorrt=("10.7.0", 12), backend="auto")
        for verb, listed in re.findall(r"(?i)(drop|add|pass)\w*((?: (?:and )?--\w+)+)", offer):
            named = set(listed.split()) & FLAGS.keys()
            flags = after.flags - named if verb.lower() == "drop" else after.flags | named
            after = replace(after, flags=flags)
        if "Drop it" in offer:
            after = replace(after, flags=after.flags - {re.search(r"support (--\w+)", message)[1]})
        if "use mainline TensorRT 8.6" in offer:
            after = replace(after, backend="tensorrt")
        if after != machine:
            yield after


def follow(machine, trail, settled):
    if machine in settled:
        return
    message = refusal(machine)
    if message is not None:
        story = "\n\n".join([*(said for _, said in trail), message, str(machine)])
        assert machine not in [earlier for earlier, _ in trail], f"a circle:\n{story}"
        ways = list(ways_out(machine, message))
        assert ways, f"no way out:\n{story}"
        for after in ways:
            follow(after, [*trail, (machine, message)], settled)
    settled.add(machine)


@pytest.mark.parametrize("flags", REQUESTS)
@pytest.mark.parametrize("driver", [None, 11, 12, 13])
def test_every_remedy_leads_to_a_build(driver, flags):
    mainlines = (None, ("8.2.1", 11), ("10.16.1", 12), ("10.16.1", 13), ("11.4.1", 13))
    settled = set()
    for tensorrt, rtx, bindings, backend in itertools.product(
        mainlines, (None, 13), (None, 13), ("auto", "tensorrt", "rtx")
    ):
        machine = Machine(driver, tensorrt, rtx, bindings, False, backend, frozenset(flags.split()))
        follow(machine, [], settled)
    assert any(refusal(machine) is None for machine in settled)


def test_implicit_with_no_gpu_is_not_sent_to_a_backend_that_refuses_it():
    flags = frozenset({"--int8", "--implicit"})
    said = refusal(Machine(None, ("10.16.1", 13), 13, flags=flags))
    assert "drop --implicit and pass --backend rtx" in said
    said = refusal(Machine(13, ("10.16.1", 13), 13, backend="rtx", flags=flags))
    assert "pass --backend tensorrt" in said and "pip install" not in said


def test_a_wheel_that_is_too_new_is_replaced_before_any_work():
    said = refusal(Machine(12, ("10.16.1", 13), bindings=12))
    assert "its wheel is for CUDA 13, and the driver supports CUDA 12.4" in said
    assert said.endswith('pip uninstall -y tensorrt-cu13 && pip install "tensorrt-cu12<11"')


def test_a_jetson_is_never_sent_to_pip_for_tensorrt(monkeypatch):
    monkeypatch.setattr(jetson, "is_jetson", lambda: True)
    driver = cuda.Driver(gpu="Orin", cuda_version="12.6")
    advice = [step("tensorrt", driver) for step in (remedies.install, remedies.reinstall)]
    advice += [remedies.start("tensorrt", driver), remedies.upgrade(driver)]
    advice.append(remedies.install_calibrator(driver))
    assert [steps for steps in advice if "pip " in steps] == []
    assert "pycuda" in cuda.install_library(replace(driver, cuda_version="11.4"))


@pytest.mark.parametrize(
    ("version", "wheel"), [("10.3.0", "tensorrt-cu12==10.3.0.*"), ("11.4.0", "cu13==11.4.0.*")]
)
def test_a_foreign_plan_names_the_version_that_loads_it(version, wheel, monkeypatch):
    enter(Machine(13, rtx=13), monkeypatch)
    assert wheel in compat.how_to_load_a_plan_of(compat.Backend("tensorrt", version))


def test_wheels_are_read_from_their_metadata(tmp_path, monkeypatch):
    for name in ("tensorrt", "tensorrt_cu13_libs", "tensorrt_rtx_cu12", "tensorrt_llm"):
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: 1.0")
    listed = list(metadata.distributions(path=[str(tmp_path)]))
    monkeypatch.setattr(metadata, "distributions", lambda: listed)
    assert (wheels.built_for("tensorrt"), wheels.built_for("rtx")) == (13, 12)
    assert wheels.install("tensorrt", "x") == (
        "pip uninstall -y tensorrt tensorrt-cu13-libs && pip install x"
    )


def test_only_the_calibrators_extras_compile_and_each_extra_is_in_the_readme():
    project = (REPOSITORY / "pyproject.toml").read_text()
    section = project.split("[project.optional-dependencies]")[1].split("\n\n")[0]
    extras = dict(re.findall(r"^([\w-]+) = (.*)", section, re.MULTILINE))
    assert {"tensorrt", "implicit", "rtx", "cuda", "dev"} <= extras.keys()
    compiling = {name for name, needs in extras.items() if "pycuda" in needs}
    assert compiling == {"implicit", "implicit-cu12", "pycuda"}
    assert all("<13" in needs for name, needs in extras.items() if name.endswith("cu12"))
    manual = (REPOSITORY / "docs/install.md").read_text()
    assert [name for name in extras.keys() - {"dev"} if f'".[{name}]"' not in manual] == []
