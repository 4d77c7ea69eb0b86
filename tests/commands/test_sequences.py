"""Random sequences of commands on one folder, each checked against a run in a fresh folder.

`Player` keeps its own account of the folder: the model's weights, and which calibrations the cache
should hold. From that alone a fresh folder is made, which sees at most one `calibrate` and one
`build`, never with --if-stale. A failure lists the commands that led to it.

To play more sequences, set TRTQ_TEST_SEEDS to their number.
"""

import contextlib
import functools
import hashlib
import json
import os
import random
import shutil
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtq
from tests.nets import Net
from trtq.engine.tensorrt.build import builder
from trtq.store.report_file import to_json

SEEDS = range(int(os.environ.get("TRTQ_TEST_SEEDS", 3)))
ENGINE, BESIDE = "m.engine", "m.engine.json"
TRITON_PLAN, TRITON_CONFIG = "repo/model/1/model.plan", "repo/model/config.pbtxt"
SIDE = {"save_onnx": "s.onnx", "save_plan": "p.json", "report": "r.json", "triton_repo": "repo"}
WITHOUT_PLANNING = {name: SIDE[name] for name in ("report", "triton_repo")}
OUTPUTS = (ENGINE, BESIDE, "s.onnx", "p.json", "r.json", TRITON_PLAN, TRITON_CONFIG)
GO_BACK = "To go back: trtq cache use model.onnx "
DATA = {"quiet.npy": (1, 20), "loud.npy": (9, 6)}  # the size of the values, and their number
CHOICES = {
    "calib": (None, None, *DATA),
    "precision": ("int8", "int8", "int8", "fp16"),
    "fast": (False, False, True),
    "cache": (True, True, False),
    "exclude": ((), (), ("first",), ("fir*",)),
    "dims": (None, None, "batch=1:2:4"),
}


@dataclass(frozen=True)
class Flags:
    calib: str | None = None
    precision: str = "int8"
    fast: bool = False
    cache: bool = True
    exclude: tuple[str, ...] = ()
    dims: str | None = None

    def for_calibrate(self):
        return {name: value for name, value in asdict(self).items() if name != "precision"}

    def for_build(self):
        options = self.for_calibrate() | {self.precision: True, "skip_inference": True}
        return options if self.precision == "int8" else options | {"exclude": ()}

    def side_outputs(self):
        if self.precision == "int8":
            return SIDE
        return {name: path for name, path in SIDE.items() if name != "save_plan"}


@dataclass(frozen=True)
class Model:
    weights: int = 0
    export: int = 0  # another export of the same weights is the same model

    def save(self):
        net = Net(self.weights)
        x = net.input(shape=("batch", 16, 4, 4), data=net.normal(1, 16, 4, 4))
        model = net.model(net.conv(net.block(x, size=1, name="first"), size=1, name="second"))
        if self.export:
            onnx.helper.set_model_props(model, {"date": "2026-03-01"})
            model.producer_name = "another exporter"
            model.graph.initializer.reverse()
        onnx.save(model, "model.onnx")


def save_data():
    for name, (gain, count) in DATA.items():
        np.save(name, gain * Net(gain).normal(count, 16, 4, 4))


def digest(content):
    return hashlib.sha256(content).hexdigest()


def read_outputs():
    return {name: Path(name).read_bytes() for name in OUTPUTS if Path(name).exists()}


def differing(outputs, others):
    return [name for name in OUTPUTS if outputs.get(name) != others.get(name)]


@contextlib.contextmanager
def in_another_folder(copy_of=None):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        if copy_of:
            shutil.copytree(copy_of, folder, dirs_exist_ok=True)
        patch.chdir(folder)
        yield


class Compiler:
    """Notes what each engine was built from, since TensorRT need not give the same bytes twice.

    A real build takes half a second, so unless it `is_real` each engine is only a serial number.
    """

    def __init__(self, *, is_real):
        self.is_real, self.sources, self._call = is_real, {}, builder._call

    def __call__(self, function, order, on_event):
        assert function == "run_build"
        graph = onnx.load(order.onnx).graph
        parts = [*graph.input, *graph.output, *graph.node]
        parts += sorted(graph.initializer, key=lambda tensor: tensor.name)
        if self.is_real:
            self._call(function, order, on_event)
        else:
            Path(order.output).write_text(f"engine {len(self.sources):6}")
            layers = [node.name for node in graph.node if node.op_type == "Conv"]
            on_event("built", ["a warning of the builder's"])
            on_event("macs", dict.fromkeys(layers, 4096))
            on_event("layers", [dict.fromkeys(layers, "int8"), layers[:1]])
        content = digest(b"".join(part.SerializeToString() for part in parts))
        source = replace(order, onnx=content, output="", timing_cache=None)
        self.sources[digest(Path(order.output).read_bytes())] = source

    def source_of(self, engine):
        return self.sources.get(digest(engine))


@functools.cache
def compiler_for(is_real):
    return Compiler(is_real=is_real)


@functools.cache
def fresh_cache(model, calibration):
    with in_another_folder():
        model.save()
        save_data()
        trtq.calibrate("model.onnx", **calibration.for_calibrate())
        return {path: path.read_bytes() for path in Path("calib_cache").iterdir()}


@functools.cache
def fresh_build(compiler, model, calibration, flags):
    """Every output. Each compiler has its own."""
    cache = fresh_cache(model, calibration) if calibration else {}
    with in_another_folder():
        model.save()
        save_data()
        for path, content in cache.items():
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)
        trtq.build("model.onnx", ENGINE, **flags.for_build(), **flags.side_outputs())
        return read_outputs()


def account(content):
    """A report without what tells of the folder's past."""
    report = json.loads(content)
    del report["stale"], report["up_to_date"], report["triton_plan"]
    del report["fingerprint"]["engine"], report["fingerprint"]["cache"]
    report["warnings"] = [each for each in report["warnings"] if GO_BACK not in each]
    return report


def is_measured(content):
    return json.loads(content)["accuracy"]["sqnr_db"] is not None


class Player:
    def __init__(self, seed, compiler):
        self.random, self.compiler = random.Random(seed), compiler
        self.model, self.flags = Model(), Flags(calib="quiet.npy")
        self.entries = {}  # by weights: the id of each calibration, with the current one last
        self.built = None  # the engine and its report, as the last build left them
        self.history = []
        self.model.save()
        save_data()

    def play(self, steps=None):
        """The moves are shuffled, not drawn, so that a whole sequence has every kind."""
        moves = 10 * [self.build] + 2 * [self.calibrate, self.spoil_an_output]
        moves += [self.overwrite_the_engine, self.export_again, self.retrain]
        moves += [self.use, self.prune, self.lose_the_cache]
        self.random.shuffle(moves)
        try:
            for move in [self.build, *moves[:steps]]:
                move()
        except Exception as error:
            raise AssertionError("after:\n  " + "\n  ".join(self.history)) from error

    @property
    def kept(self):
        return self.entries.setdefault(self.model.weights, {})

    @property
    def current(self):
        return next(reversed(self.kept), None)

    def build(self):
        """Mostly the last build again, or nearly, since that is where --if-stale can go wrong."""
        for name in self.random.sample(list(CHOICES), self.random.choice((0, 1, 1, 1))):
            others = [each for each in CHOICES[name] if each != getattr(self.flags, name)]
            self.flags = replace(self.flags, **{name: self.random.choice(others)})
        possible = self.flags.side_outputs()
        side = {name: path for name, path in possible.items() if self.random.random() < 0.35}
        if_stale = self.random.random() < 0.85
        self.history.append(f"build {self.flags} {list(side)} {if_stale=}")
        report = self.check_build(self.flags, side, if_stale)
        if report is None:
            return
        self.built = Path(ENGINE).read_bytes(), Path(BESIDE).read_bytes()
        if self.flags.calib and self.flags.cache and self.flags.precision == "int8":
            self.note_calibration(self.flags, report)
        self.check_cache()
        self.check_on_a_copy(self.flags, WITHOUT_PLANNING)

    def calibrate(self):
        chosen = {name: self.random.choice(values) for name, values in CHOICES.items()}
        flags = Flags(**chosen | {"calib": self.random.choice(list(DATA)), "precision": "int8"})
        with self.no_build(f"calibrate {flags}"):
            report = trtq.calibrate("model.onnx", **flags.for_calibrate())
            if flags.cache:
                self.note_calibration(flags, report)

    def spoil_an_output(self):
        """Triton's config is only ever deleted, since an edited one is the user's to keep."""
        outputs = read_outputs()
        name = self.random.choice(list(outputs) or [ENGINE])
        if name not in outputs or name == TRITON_CONFIG or self.random.random() < 0.5:
            verb = "delete"
            Path(name).unlink(missing_ok=True)
        else:
            verb = "edit"
            Path(name).write_bytes(outputs[name][:-1] + b"?")
        self.history.append(f"{verb} {name}")
        self.check_next_start()

    def overwrite_the_engine(self):
        self.history.append(f"overwrite {ENGINE}")
        Path(ENGINE).write_bytes(b"another tool's engine")
        self.check_next_start()

    def export_again(self):
        with self.no_build("export again"):
            self.model = replace(self.model, export=1 - self.model.export)
            self.model.save()

    def retrain(self):
        with self.no_build("retrain"):
            self.model = replace(self.model, weights=self.model.weights + 1)
            self.model.save()

    def use(self):
        while len(self.kept) < 2:
            self.calibrate()
        chosen = self.random.choice(list(self.kept)[:-1])
        with self.no_build(f"cache use {chosen}"):
            trtq.cache_use("model.onnx", self.kept[chosen])
            self.kept[chosen] = self.kept.pop(chosen)

    def prune(self):
        model = self.random.choice(["model.onnx", None])
        with self.no_build(f"cache prune {model}"):
            trtq.cache_prune(model)
            for kept in [self.kept] if model else self.entries.values():
                for calibration in list(kept)[:-1]:
                    del kept[calibration]

    def lose_the_cache(self):
        with self.no_build("delete calib_cache"):
            shutil.rmtree("calib_cache", ignore_errors=True)
            self.entries.clear()

    def note_calibration(self, flags, report):
        self.kept.pop(flags, None)
        self.kept[flags] = Path(report.calibration.cache_entry).name[-16:-8]

    @contextlib.contextmanager
    def no_build(self, command):
        """For a command that must leave the outputs alone."""
        self.history.append(command)
        before = read_outputs()
        yield
        assert differing(read_outputs(), before) == []
        self.check_cache()
        self.check_next_start()

    def check_next_start(self):
        flags, side = self.flags, WITHOUT_PLANNING
        if self.current and self.random.random() < 0.3:
            flags = replace(flags, calib=None)
        if self.random.random() < 0.3:
            side = flags.side_outputs()
        self.check_on_a_copy(flags, side)

    def check_on_a_copy(self, flags, side):
        """So that changes still pile up between the folder's own builds."""
        self.history.append(f"(on a copy: build {flags} {list(side)} if_stale=True)")
        with in_another_folder(copy_of=Path.cwd()):
            self.check_build(flags, side, if_stale=True)

    def check_cache(self):
        listed = trtq.cache_list()
        kept = [list(each.values()) for each in self.entries.values() if each]
        assert sorted(each.id for each in listed) == sorted(id for ids in kept for id in ids)
        assert {each.id for each in listed if each.current} == {ids[-1] for ids in kept}

    def check_build(self, flags, side, if_stale):
        before = read_outputs()
        options = flags.for_build() | side | {"if_stale": if_stale}
        if flags.precision == "int8" and not flags.calib and not self.current:
            with pytest.raises(trtq.InputError, match="no calibration"):
                trtq.build("model.onnx", ENGINE, **options)
            assert differing(read_outputs(), before) == []
            return None
        report = trtq.build("model.onnx", ENGINE, **options)
        found, calibration = read_outputs(), None if flags.calib else self.current
        fresh = fresh_build(self.compiler, self.model, calibration, flags)

        source = self.compiler.source_of(fresh[ENGINE])
        assert self.compiler.source_of(found[ENGINE]) == source
        holds = if_stale and self.holds(before, source, flags)
        assert report.up_to_date == holds

        wanted = account(fresh[BESIDE])
        if holds and not is_measured(fresh[BESIDE]):  # an engine keeps its earlier figure
            wanted["accuracy"] = account(before[BESIDE])["accuracy"]
        assert account(to_json(report)) == wanted
        assert account(found[BESIDE]) == wanted
        assert report.triton_plan == (TRITON_PLAN if "triton_repo" in side else None)
        offered = {each.partition(GO_BACK)[2] for each in report.warnings if GO_BACK in each}
        assert offered <= set(self.kept.values())

        expected = before | {BESIDE: found[BESIDE]}
        if not holds:
            expected[ENGINE] = found[ENGINE]
        for name in side.keys() & {"save_onnx", "save_plan"}:
            expected[SIDE[name]] = fresh[SIDE[name]]
        if "report" in side:
            expected[SIDE["report"]] = f"{to_json(report)}\n".encode()
        if "triton_repo" in side:
            expected |= {TRITON_PLAN: found[ENGINE], TRITON_CONFIG: fresh[TRITON_CONFIG]}
        assert differing(found, expected) == []
        return report

    def holds(self, outputs, source, flags):
        """Whether --if-stale has no reason to build."""
        if (outputs.get(ENGINE), outputs.get(BESIDE)) != self.built:
            return False
        if flags.calib and not flags.fast and not is_measured(outputs[BESIDE]):
            return False
        return self.compiler.source_of(outputs[ENGINE]) == source


def play(monkeypatch, seed, *, is_real, steps=None):
    compiler = compiler_for(is_real)
    monkeypatch.setattr(builder, "_call", compiler)
    Player(seed, compiler).play(steps)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_folder_with_any_past_gives_what_a_fresh_one_does(seed, monkeypatch):
    play(monkeypatch, seed, is_real=False)


def test_so_it_does_with_tensorrt_itself(monkeypatch):
    play(monkeypatch, seed=0, steps=2, is_real=True)


def test_a_report_does_not_offer_an_entry_that_was_pruned():
    Model().save()
    save_data()
    options = {"int8": True, "calib": "quiet.npy", "if_stale": True, "skip_inference": True}
    trtq.calibrate("model.onnx", calib="loud.npy", fast=True)
    assert GO_BACK in "".join(trtq.build("model.onnx", ENGINE, **options).warnings)
    trtq.cache_prune()
    report = trtq.build("model.onnx", ENGINE, **options)
    assert report.up_to_date and GO_BACK not in "".join(report.warnings)


def test_a_report_warns_of_two_current_entries_only_while_there_are_two():
    def is_warned():
        report = trtq.build("model.onnx", ENGINE, int8=True, if_stale=True, skip_inference=True)
        return "more than one current" in "".join(report.warnings)

    Model().save()
    save_data()
    trtq.calibrate("model.onnx", calib="quiet.npy", fast=True)
    trtq.calibrate("model.onnx", calib="loud.npy", fast=True, cache_dir="other_branch")
    (entry,) = trtq.cache_list()
    assert not is_warned()
    shutil.copytree("other_branch", "calib_cache", dirs_exist_ok=True)
    assert is_warned()
    trtq.cache_use("model.onnx", entry.id)
    assert not is_warned()
