"""`build --tune`, on the doubles, with a clock that favours each candidate in turn."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtq
from tests.doubles.cards import install_gpu
from tests.doubles.clock import favour, quantized_nodes
from tests.doubles.plans import unpack
from tests.doubles.remote import EVERY, logged, on
from tests.encoders import encoder
from tests.nets import Net, quantize, small_cnn
from tests.pipeline.test_raw_images import IMAGENET, PIXELS, classifier, first_input
from tests.plan.test_attention_blocks import PRODUCTS, transformer
from trtq.cli.main import main
from trtq.engine import attempts, compiling
from trtq.engine.tensorrt.cuda import gpu_name
from trtq.engine.tensorrt.run.engine import Engine
from trtq.engine.tuning import tuner
from trtq.plan import by_target
from trtq.report.terminal import format_summary
from trtq.results import Outcome
from trtq.store.report_file import read_report, report_beside

LAYERS = {"stem", "expand", "depthwise", "up", "head"}
WORTH_IT = {"*": -0.3}  # so that FP16 loses


def mobile(shape=(1, 16, 8, 8)):
    """One layer of each kind but attention. For TensorRT-RTX, `depthwise` is float."""
    net = Net(runs=24, spread=3)
    x = net.block(net.input("x", shape, net.normal(24, 16, 8, 8)), name="stem")
    x = net.block(net.block(x, name="expand", size=1), name="depthwise", group=16)
    x = net.op("ConvTranspose", x, net.weight(16, 16, 3, 3, axis=1), strides=[2, 2], name="up")
    return net.save(net.conv(net.op("Relu", x), name="head", size=1))


def keep_up_float():
    """So that TensorRT-RTX has a second kind of layer to bring from float."""
    by_target.upsampling_factor = lambda layer: None


def tune(**options):
    usual = {"int8": True, "tune": True, "calib": "calib.npz", "duration": 0, "warm_up": 0}
    return trtq.build("model.onnx", **usual | options)


def outcomes(report):
    return {each.name: each.outcome for each in report.tuning.candidates}


def warnings_of(report):
    """The double's inspector calls every float layer FP32."""
    return [each for each in report.warnings if "otherwise than planned" not in each]


def row(report, name):
    return next(each for each in report.tuning.candidates if each.name == name)


def in_engine(path="model.int8.engine"):
    """The nodes that the file has quantized."""
    return quantized_nodes(unpack(Path(path).read_bytes())[1])


def count_builds():
    """A list that gains the precision of each engine that is built."""
    built, real = [], compiling.compile_engine

    def counting(*arguments, precision, **keywords):
        built.append(precision)
        return real(*arguments, precision=precision, **keywords)

    compiling.compile_engine = counting
    return built


def assert_describes_the_engine(report, quantized):
    assert in_engine() == quantized == quantized_nodes(onnx.load("kept.onnx"))
    assert {layer.name for layer in report.layers if layer.precision == "int8"} == quantized
    saved = json.loads(Path("plan.json").read_text())["layers"]
    assert {layer["name"] for layer in saved if layer["precision"] == "int8"} == quantized
    assert report.engine.precision == ("int8" if quantized else "fp16")


SAVING = {"save_onnx": "kept.onnx", "save_plan": "plan.json"}


@on("10.16")
def test_each_candidate_wins_in_turn():
    mobile()
    figures = set()
    for layer, name in {"stem": "stem", "depthwise": "depthwise", "up": "ConvTranspose"}.items():
        favour(WORTH_IT | {layer: 0.2})
        report = tune(cache=False, **SAVING)
        assert report.tuning.kept == f"{name} in float" and warnings_of(report) == []
        assert_describes_the_engine(report, LAYERS - {layer})
        assert report.timing.median_ms == pytest.approx(0.7, abs=1e-3)
        assert report.tuning.winner.speedup == pytest.approx(0.9 / 0.7, abs=1e-3)
        assert report.accuracy.measured_with == "engine" and report.accuracy.held_out
        assert report.accuracy.sqnr_db == report.tuning.winner.sqnr_db
        assert report.engine.int8_mac_share == pytest.approx(report.planned_mac_share)
        figures.add(report.accuracy.sqnr_db)
    assert len(figures) == 3 and not Path("calib_cache").exists()


@on(*EVERY)
def test_every_version_tunes(version):
    small_cnn(runs=24)
    stem = quantize().layers[0].name
    favour(WORTH_IT | {stem: 0.2})
    report = tune()
    assert outcomes(report) == {
        "default": Outcome.SLOWER,
        "stem in float": Outcome.KEPT,
        "FP16": Outcome.SLOWER,
    }
    assert in_engine() and stem not in in_engine()


@on("rtx")
def test_what_the_target_keeps_in_float_is_tried_quantized_and_winners_are_combined():
    keep_up_float()
    mobile()
    favour(WORTH_IT | {"depthwise": -0.1, "up": -0.2})
    report = tune(**SAVING)
    assert outcomes(report) == {
        "default": Outcome.SLOWER,
        "depthwise in INT8": Outcome.FASTER,
        "stem in float": Outcome.WITHIN_NOISE,
        "ConvTranspose in INT8": Outcome.FASTER,
        "FP16": Outcome.SLOWER,
        "ConvTranspose in INT8, depthwise in INT8": Outcome.KEPT,
    }
    assert_describes_the_engine(report, LAYERS)
    assert report.accuracy.sqnr_db < row(report, "default").sqnr_db

    favour(WORTH_IT | {"depthwise": -0.1, "up": -0.2, "up depthwise": 0.25})
    Path(report.tuning.file).unlink()
    assert tune().tuning.kept == "ConvTranspose in INT8"


@on("10.16")
def test_attention_moves_by_whole_blocks_each_way():
    transformer()
    favour(WORTH_IT | {"mix": 0.2})
    assert tune().tuning.kept == "attention in float"
    assert not PRODUCTS & in_engine() and "projection" in in_engine()

    transformer(sharpness=8)
    favour(WORTH_IT | {"mix": -0.2})
    assert tune(min_sqnr=1).tuning.kept == "attention in INT8"
    assert in_engine() >= {*PRODUCTS, "projection"}
    assert list(outcomes(tune(min_sqnr=1, exclude="projection"))) == ["default", "FP16"]


@on("8.6", "10.16")
def test_if_fp16_wins_all_describes_that_engine_and_says_so():
    mobile()
    favour({"*": 0.5})
    built = count_builds()
    report = tune(baseline=True, report="report.html", triton_repo="repo", **SAVING)
    assert built.count("fp16") == 1
    assert_describes_the_engine(report, set())
    assert warnings_of(report) == [
        "FP16 is the fastest on this GPU, so model.int8.engine holds an FP16 engine."
    ]
    assert report.accuracy.sqnr_db > 50 and report.calibration is None and report.ranges == ()
    assert not report.engine.int8_mac_share and report.tuning.fp16_is_faster
    assert report.timing.median_ms == pytest.approx(1, abs=1e-3)
    assert in_engine(report.triton_plan) == set()
    summary = format_summary(report)
    assert "INT8" not in summary
    for text in (summary, Path("report.html").read_text()):
        assert "FP16 wins, 1.50x as fast as the default plan" in text and "stem in float" in text
    assert read_report(report_beside(Path(report.output))).tuning == report.tuning
    assert quantize(calib=None, plan="plan.json").planned_mac_share == 0
    assert quantize(calib=None).planned_mac_share == 1


@on("10.16")
def test_a_difference_within_the_noise_changes_nothing():
    mobile()
    plain = Path(tune(tune=False, output="plain.engine").output)
    for costs, jitter in (({"stem": 0.02}, 0), ({"stem": 0.1}, 0.2)):
        favour(costs, jitter, spell=14)
        report = tune(cache=False, iterations=40, cuda_graph=False)  # a graph repeats one time
        assert report.tuning.kept == "default" and warnings_of(report) == []
        assert row(report, "stem in float").outcome is Outcome.WITHIN_NOISE
        assert unpack(Path(report.output).read_bytes())[1] == unpack(plain.read_bytes())[1]
    assert "within the noise of " in format_summary(report)


@on("10.16")
def test_a_gain_counts_though_single_runs_scatter_by_more():
    mobile()
    favour(WORTH_IT | {"stem": 0.1}, jitter=0.2)
    assert tune(iterations=60, cuda_graph=False).tuning.kept == "stem in float"


@on("10.16")
def test_a_gpu_that_gathers_speed_favours_no_candidate():
    mobile()
    favour({}, drift=0.998)
    report = tune(iterations=40, cuda_graph=False)
    assert report.tuning.kept == "default" and row(report, "default").median_ms[0] < 0.8
    assert [x.speedup for x in report.tuning.candidates] == pytest.approx([1] * 5, abs=0.03)


@on("8.6", "10.16", "rtx")
def test_every_candidate_has_the_interface_that_was_asked_for():
    classifier()
    stem = quantize().layers[0].name
    flags = {"raw_images": True, "io": "fp16", "baseline": True, "if_stale": True, **IMAGENET}
    for costs, kept in ((WORTH_IT | {stem: 0.2}, "stem in float"), ({"*": 0.5}, "FP16")):
        favour(costs)
        report = tune(save_onnx="kept.onnx", **flags)
        assert report.tuning.kept == kept and all(x.median_ms for x in report.tuning.candidates)
        assert report.accuracy.measured_with == "engine" and report.accuracy.sqnr_db > 30
        assert report.timing.shapes == report.baseline.shapes == {"x": (1, 8, 12, 3)}
        assert first_input("kept.onnx") == ("uint8", ["n", 8, 12, 3])
        with Engine(report.output) as engine:
            assert engine({"x": PIXELS[:1]})["y"].dtype == np.float16
        again = tune(calib=None, save_onnx="again.onnx", **flags)
        assert again.up_to_date and again.interface == report.interface
        assert Path("again.onnx").read_bytes() == Path("kept.onnx").read_bytes()
        assert not tune(output="plain.engine").tuning.reused
        shutil.rmtree("calib_cache/tuning")
        Path(report.output).unlink()


@on("rtx")
def test_no_candidate_has_a_figure_that_missed_the_rounding_of_an_fp16_input():
    net = Net(runs=24)
    x = net.op("Sub", net.input("x", data=100 + net.normal(24, 16, 8, 8) / 4), 100.0)
    net.save(net.conv(net.block(net.block(x), name="depthwise", group=16)))
    quantize()
    favour(WORTH_IT | {"depthwise": -0.2})
    assert tune(calib=None).tuning.kept == "depthwise in INT8"
    report = tune(calib=None, io="fp16")
    assert outcomes(report)["depthwise in INT8"] is Outcome.UNMEASURED

    favour({"*": 0.5})
    measured = tune(io="fp16", min_sqnr=10)
    stored = json.loads(Path(measured.tuning.file).read_text())["accuracy"]
    assert measured.tuning.kept == "FP16"
    assert stored["sqnr_db"] == pytest.approx(measured.accuracy.sqnr_db, abs=1)


@on("10.16")
def test_fp8_and_int4_plans_are_tuned_too():
    install_gpu((12, 0))
    mobile()
    favour(WORTH_IT | {"stem": 0.2})
    report = tune(int8=False, fp8=True, min_sqnr=5)
    assert report.tuning.kept == "stem in float" and in_engine(report.output) == LAYERS - {"stem"}
    assert {layer.precision for layer in report.layers} == {"fp16", "fp8", "int8"}

    transformer(head=64)
    report = tune(int8=False, int4=True, min_sqnr=1)
    assert outcomes(report) == {"default": Outcome.KEPT, "FP16": Outcome.PINNED}


@on("10.16")
def test_pinned_layers_never_move():
    mobile()
    favour({"stem": 0.3, "depthwise": 0.3, "up": -0.2})
    report = tune(include="stem", exclude="up", save_plan="plan.json", save_onnx="own.onnx")
    assert outcomes(report) == {
        "default": Outcome.SLOWER,
        "depthwise in float": Outcome.KEPT,
        "FP16": Outcome.PINNED,
    }
    assert in_engine() == {"stem", "expand", "head"}
    assert any(w.startswith("FP16 is faster on this GPU than model.int8") for w in report.warnings)

    only_compared = {"default": Outcome.KEPT, "FP16": Outcome.PINNED}
    assert outcomes(tune(plan="plan.json")) == only_compared
    assert outcomes(tune(remainder="fp32"))["FP16"] is Outcome.PINNED
    quantize(output="own.onnx", calib="calib.npz")
    Path("own.onnx").replace("model.onnx")
    assert outcomes(tune()) == only_compared and in_engine() == LAYERS


@on("rtx")
def test_a_candidate_that_fails_the_guard_or_the_build_is_listed_with_its_reason():
    keep_up_float()
    transformer(sharpness=8)
    floor = quantize(min_sqnr=1, cache=False).accuracy.sqnr_low_db - 0.15
    favour(WORTH_IT | {"up": -0.2, "depthwise": -0.2, "mix": -0.2})
    built = count_builds()
    report = tune(min_sqnr=floor)
    failed = row(report, "attention in INT8")
    assert failed.outcome is Outcome.INACCURATE and "below --min-sqnr" in failed.reason
    assert failed.median_ms == () and not PRODUCTS & in_engine()
    assert len(built) == sum(bool(each.median_ms) for each in report.tuning.candidates)

    mobile()
    os.environ["DOUBLE_REFUSES"] = "layer up"
    report = tune()
    assert report.tuning.kept == "depthwise in INT8" and warnings_of(report) == []
    assert "failed: " in format_summary(report)
    assert row(report, "ConvTranspose in INT8").reason.endswith(" + up + PWN(activation).")


@on("10.16")
def test_each_engine_is_held_to_the_users_metric():
    real = Engine.__call__

    def wrong_with_a_float_stem(self, feed):
        gain = 1 if "stem" in in_engine(self._execution.path) else -1
        return {name: gain * values for name, values in real(self, feed).items()}

    mobile()
    favour(WORTH_IT | {"stem": 0.2})
    Engine.__call__ = wrong_with_a_float_stem
    report = tune(metric="cosine", max_drop=0.05)
    assert outcomes(report)["stem in float"] is Outcome.INACCURATE
    assert report.tuning.kept == "default" and report.accuracy.metric > 0.95


@on("rtx")
def test_without_samples_a_figure_is_calibrations_own_or_none():
    keep_up_float()
    mobile()
    quantize()
    favour(WORTH_IT | {"stem": 0.1, "up": -0.2})
    report = tune(calib=None, cache=False)
    assert outcomes(report)["ConvTranspose in INT8"] is Outcome.UNMEASURED
    assert report.tuning.kept == "stem in float" and report.accuracy.sqnr_db is None
    assert any("no figure for this very model" in warning for warning in report.warnings)

    quantize(min_sqnr=21)
    report = tune(calib=None, cache=False)
    assert report.tuning.kept == "default" and report.accuracy.measured_with == "cache"
    assert outcomes(report)["FP16"] is Outcome.UNMEASURED and row(report, "FP16").median_ms

    mainline = quantize(exclude="up")
    favour(WORTH_IT | {"depthwise": -0.2})
    report = tune(calib=None)
    assert report.tuning.kept == "depthwise in INT8"
    assert report.accuracy.sqnr_db == mainline.accuracy.sqnr_db


@on("rtx")
def test_a_later_build_reuses_the_choice_and_its_figure():
    keep_up_float()
    mobile()
    favour(WORTH_IT | {"up": -0.2})
    first = tune()
    favour({})
    built = count_builds()
    again, from_cache = tune(), tune(calib=None)
    assert built == ["int8", "int8"] and "up" in in_engine()
    assert again.tuning.reused and again.tuning.candidates == first.tuning.candidates
    assert again.accuracy == first.accuracy
    assert f"to tune again, delete {first.tuning.file}" in format_summary(again)
    assert from_cache.accuracy.measured_with == "cache"
    assert from_cache.accuracy.sqnr_db == pytest.approx(first.accuracy.sqnr_db, abs=1)
    assert tune(tune=False).tuning is None and "up" not in in_engine()

    os.environ["DOUBLE_REFUSES"] = "layer up"
    assert tune().tuning.kept == "default"
    Path(first.tuning.file).write_text("{")
    assert any("is not used" in warning for warning in tune().warnings)


@on("10.16")
def test_the_choice_holds_for_one_gpu_version_plan_shape_and_setting():
    mobile(("n", 16, 8, 8))
    assert not tune().tuning.reused and tune(baseline=True, output="other.engine").tuning.reused
    for change in ({"dims": "n=1:2:4"}, {"workspace": 64}, {"exclude": "head"}, {"min_sqnr": 19}):
        assert not tune(**change).tuning.reused, change
    assert tune().tuning.reused
    stored = json.loads(Path(tune().tuning.file).read_text())["key"]
    assert "10.16" in stored["tensorrt"] and stored["gpu"].startswith("Host Memory")
    attempts.gpu_name = lambda: "Another"
    assert not tune().tuning.reused


@on("10.16")
def test_samples_overrule_a_choice_made_without_and_prune_removes_it_with_its_entry():
    small_cnn(runs=24)
    quantize()
    assert not tune(calib=None).tuning.reused
    old = tune()
    assert not old.tuning.reused
    np.savez("more.npz", x=2 * np.load("calib.npz")["x"])
    new = tune(calib="more.npz")
    folder = Path(new.tuning.file).parent
    (folder / "damaged.json").write_text("[]")
    (folder / "newer.json").write_text('{"format": 99}')
    assert len(trtq.cache_prune()) == 1
    assert {path.name for path in folder.iterdir()} == {Path(new.tuning.file).name, "newer.json"}


@on("10.16")
def test_if_stale_keeps_a_tuned_engine_and_describes_it():
    mobile()
    built = count_builds()
    for costs, quantized in ((WORTH_IT | {"stem": 0.2}, LAYERS - {"stem"}), ({"*": 0.5}, set())):
        favour(costs)
        tune(tune=False)
        first = tune(if_stale=True)
        assert first.stale == "the options changed"
        built.clear()
        assert tune(if_stale=True).up_to_date
        for calib in ("calib.npz", None):
            report = tune(if_stale=True, calib=calib, **SAVING)
            assert report.up_to_date and report.tuning == first.tuning
            assert report.accuracy.sqnr_db == first.accuracy.sqnr_db
            assert_describes_the_engine(report, quantized)
        assert built == []
        Path(first.tuning.file).unlink()

    assert tune(if_stale=True, include="stem").stale and "stem" in in_engine()
    beside = Path("model.int8.engine.json")
    edited = json.loads(beside.read_text())
    edited["tuning"]["kept"] = "FP16"
    beside.write_text(json.dumps(edited))
    assert "not the one that its report describes" in tune(if_stale=True, include="stem").stale


@on("10.16")
def test_candidates_have_the_fallback_that_the_default_needed():
    mobile()
    os.environ["DOUBLE_REFUSES"] = "int8 constants,layer depthwise"
    favour(WORTH_IT | {"stem": 0.2})
    first = tune(**SAVING)
    assert first.fallback.qdq_weights and first.fallback.float_nodes == ("depthwise",)
    assert not any("depthwise" in name for name in outcomes(first))
    for report in (first, tune(**SAVING), tune(if_stale=True, **SAVING)):
        assert report.tuning.kept == "stem in float" and report.fallback == first.fallback
        assert any("refused the usual model" in warning for warning in report.warnings)
        assert_describes_the_engine(report, LAYERS - {"stem", "depthwise"})
    assert report.up_to_date and report.tuning.reused

    del os.environ["DOUBLE_REFUSES"]
    next(Path("calib_cache/fallbacks").iterdir()).unlink()
    assert tune().fallback is None and "depthwise" in in_engine()


@on("10.16")
def test_no_candidate_brings_back_attention_that_the_fallback_took():
    transformer()
    os.environ["DOUBLE_REFUSES"] = "layer mix"
    favour(WORTH_IT | {"scores": -0.2})
    assert not any("attention" in name for name in outcomes(tune())) and not PRODUCTS & in_engine()


@on("10.16")
def test_a_candidate_must_lose_in_no_profile():
    mobile(("n", 16, 8, 8))
    dims = ["n=1", "n=2:4:8"]
    favour(WORTH_IT | {"stem @0": 0.4, "stem @1": -0.1, "up @1": 0.1})
    report = tune(dims=dims)
    assert (report.tuning.kept, report.tuning.profiles) == ("ConvTranspose in float", (0, 1))
    assert "slower in one profile" in format_summary(report)
    assert "Profile 1 ms" in format_summary(report)
    only = tune(dims=dims, use_profile=0).tuning
    assert (only.kept, only.profiles) == ("stem in float", (0,))


@on("10.16")
def test_if_timing_fails_the_default_is_kept_and_nothing_is_stored():
    def run_out_of_memory(*_):
        raise MemoryError

    mobile()
    tuner.race = run_out_of_memory
    report = tune()
    assert report.tuning is None and in_engine() == LAYERS
    assert "the candidates were not timed, so the default is kept: MemoryError" in report.warnings
    assert not Path("calib_cache/tuning").exists()


@on("10.16")
def test_a_config_file_may_ask_for_it_and_fp16_overrules_that():
    small_cnn(runs=24)
    Path("trtq.toml").write_text("int8 = true\ntune = true\nduration = 0\nwarm-up = 0\n")
    with logged() as lines:
        assert main(["build", "model.onnx", "--config", "trtq.toml", "--calib", "calib.npz"]) == 0
    assert "Tuning: FP16" in lines
    assert json.loads(Path("model.int8.engine.json").read_text())["tuning"]["kept"] == "default"
    assert trtq.build("model.onnx", config="trtq.toml", fp16=True).tuning is None


def test_with_no_gpu_it_exits_3_before_calibrating(capsys):
    if gpu_name():
        pytest.skip("this machine has a GPU")
    small_cnn()
    assert main(["build", "model.onnx", "--int8", "--tune", "--calib", "calib.npz"]) == 3
    printed = capsys.readouterr()
    assert "--tune needs" in printed.err and " ms" not in printed.out + printed.err
    assert sorted(os.listdir()) == ["calib.npz", "model.onnx"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"int8": False}, "--tune needs --int8"),
        ({"implicit": True}, "--tune steers .* --implicit"),
        ({"skip_inference": True}, "--tune times engines, and --skip-inference"),
    ],
)
def test_conflicts_are_refused(options, words):
    with pytest.raises(trtq.InputError, match=words):
        tune(**options)


@on("rtx")
def test_a_choice_that_was_timed_on_fallback_kernels_is_made_anew():
    """Such a choice has a key that does not name the kernels."""
    digest_of = tuner.staleness.digest_of

    def as_before(value):
        if isinstance(value, list) and isinstance(value[-1], list):
            value = [*value[:-1], [each for each in value[-1] if each != "specialized kernels"]]
        return digest_of(value)

    for shape, is_reused in (((1, 16, 8, 8), True), (("N", 16, 8, 8), False)):
        mobile(shape)
        tuner.staleness.digest_of = as_before
        tune()
        tuner.staleness.digest_of = digest_of
        assert tune().tuning.reused == is_reused


@on("10.16")
def test_per_token_scales_are_timed_against_static_ones():
    encoder()
    favour(WORTH_IT)
    report = tune()
    assert {"no rotations", "static scales"} <= set(outcomes(report))
    figures = [row(report, name).sqnr_db for name in ("static scales", "no rotations", "default")]
    assert figures == sorted(figures) and report.tuning.kept == "default"
    assert "static scales" not in outcomes(tune(static_scales=True))
