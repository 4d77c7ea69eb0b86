"""FP8 and INT4 through `build`: real engines from TensorRT-RTX, and mainline's double."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import trtq
from tests.doubles.cards import install_gpu
from tests.doubles.clock import favour
from tests.doubles.remote import on
from tests.nets import Net, Result, small_cnn, small_mlp
from tests.written_out import needs_rtx
from trtq.cli.main import main
from trtq.cli.parser import parse
from trtq.engine.tensorrt import cuda
from trtq.errors import InputError, MachineError
from trtq.report.terminal import format_summary

QUICK = {"calib": "calib.npz", "fast": True}
NAMED = {"fp8": ("8.9", "12.0", "12.1"), "int4": ("8.0", "8.6", "8.9", "12.0", "12.1")}


@needs_rtx
@pytest.mark.parametrize("name", ["fp8", "int4"])
def test_a_real_engine_has_its_name_its_share_and_its_cards(name, capsys):
    small_mlp()
    command = ["build", "model.onnx", "--fp16", f"--{name}", "--calib", "calib.npz", "--fast"]
    assert main([*command, "--report", "page.html"]) == 0
    printed, page = capsys.readouterr().out, Path("page.html").read_text()
    report = json.loads(Path(f"model.{name}.engine.json").read_text())
    engine = report["engine"]
    assert (engine["precision"], engine["int8_mac_share"]) == (name, 0)
    assert engine["mac_share"] == {name: 1}
    assert {(x["precision"], x["compiled"]) for x in report["layers"]} == {(name, name)}
    assert tuple(engine["compute_capabilities"]) == NAMED[name]
    assert ("RTX 30" in engine["cards"]) == (name == "int4")
    entry = report["calibration"]
    assert entry["cache_entry_bytes"] == Path(entry["cache_entry"]).stat().st_size
    for text in printed, page:
        assert (
            engine["cards"] in text
            and f"3 of 3 {'layers ' * (text is page)}in {name.upper()}" in text
        )
        assert "INT8" not in text and ("x smaller" in text) == (name == "int4")
    assert f"{name.upper()} share" in printed
    assert f"100% of the multiply-accumulates compiled to {name.upper()}" in page


@needs_rtx
def test_an_fp8_engine_with_an_int8_layer_has_both_shares():
    net = Net()
    net.save(net.conv(net.block(net.input(), size=7, name="wide"), name="narrow"))
    report = trtq.build("model.onnx", fp8=True, int8=True, **QUICK)
    assert report.output == "model.fp8.engine" and report.calibration.format == "fp8+int8"
    assert report.engine.mac_share == pytest.approx({"int8": 49 / 58, "fp8": 9 / 58})
    assert "INT8 share  84.5%" in format_summary(report)
    assert "FP8 share   15.5%" in format_summary(report)


@needs_rtx
def test_one_row_by_int4_weights_counts():
    net = Net()
    net.save(net.linear(net.input(shape=(1, 256)), 256, 256))
    assert trtq.build("model.onnx", int4=True, **QUICK).engine.mac_share == {"int4": 1}


@needs_rtx
def test_another_format_or_block_size_is_stale():
    small_mlp()

    def build(**options):
        return trtq.build("model.onnx", "model.engine", if_stale=True, **QUICK, **options)

    first = build(int4=True)
    again = build(int4=True)
    assert again.up_to_date and again.engine == first.engine
    replanned = build(int4=True, save_onnx="kept.onnx")
    assert replanned.up_to_date and replanned.engine == first.engine
    assert build(int4=True, block_size=128).stale == "the options changed"
    assert build(fp8=True).engine.mac_share == {"fp8": 1}


@needs_rtx
def test_fp8_takes_raw_images_and_is_served():
    net = Net()
    pixels = net.rng.integers(0, 256, (8, 3, 16, 16)).astype(np.float32) / 255
    x = net.block(net.input(shape=(1, 3, 16, 16), data=pixels), cin=3)
    net.save(net.conv(net.block(x)))
    options = {"raw_images": True, "io": "fp16", "triton_repo": "served"}
    report = trtq.build("model.onnx", fp8=True, **QUICK, **options)
    assert report.engine.mac_share["fp8"] > 0.9
    config = Path("served/model/config.pbtxt").read_text()
    assert "TYPE_UINT8" in config and "TYPE_FP16" in config
    assert Path(report.triton_plan).read_bytes() == Path("model.fp8.engine").read_bytes()


@needs_rtx
@pytest.mark.parametrize(("name", "other"), [("fp8", "int4"), ("int4", "fp8")])
def test_a_quantized_model_is_built_as_it_is_under_its_own_name(name, other):
    small_mlp()
    trtq.quantize("model.onnx", "given.onnx", exclude="third", **{name: True}, **QUICK)
    report = trtq.build("given.onnx", **{name: True}, **QUICK)
    assert report.output == f"given.{name}.engine" and report.calibration.format == name
    assert report.engine.mac_share == pytest.approx({name: 2 / 3})
    assert report.engine.compute_capabilities == NAMED[name]
    assert not any("rest" in warning for warning in report.warnings)
    for flags in {}, {"int8": name != "int4"}:
        written = trtq.quantize("given.onnx", **flags)
        assert written.output == f"given.{name}.onnx"
        assert written.planned_mac_share == pytest.approx(2 / 3)
    for command in trtq.build, trtq.quantize, trtq.calibrate:
        with pytest.raises(InputError, match=f"already quantized, to {name.upper()}"):
            command("given.onnx", calib="calib.npz", **{other: True})


def test_a_small_float_rest_beside_kept_layers_is_left_alone():
    net = Net(spread=3)
    x = net.linear(net.input(shape=(1, 8, 256)), 256, 256)
    net.save(net.linear(x, 256, 8, name="head"))
    trtq.quantize("model.onnx", "given.onnx", fp8=True, exclude="head", **QUICK)
    report = trtq.quantize("given.onnx", **QUICK)
    assert [layer.precision for layer in report.layers] == ["fp8", "fp16"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fp8": True, "implicit": True}, "calibrator makes only INT8"),
        ({"int4": True, "use_dla_core": 0}, "DLA runs only FP16 and INT8"),
    ],
)
def test_what_makes_only_int8_refuses_the_others(options, words):
    with pytest.raises(InputError, match=words):
        trtq.BuildOptions(**options)


def test_a_text_cache_is_for_int8_alone():
    small_cnn()
    table = {"export_table": "table.cache", "table_version": "10.3.0"}
    with pytest.raises(InputError, match="INT8 scales only"):
        trtq.calibrate("model.onnx", fp8=True, **table, **QUICK)
    trtq.calibrate("model.onnx", **table, **QUICK)
    with pytest.raises(InputError, match="does not serve --int4"):
        trtq.quantize("model.onnx", int4=True, calib="table.cache")


@pytest.mark.parametrize("command", [trtq.quantize, trtq.calibrate])
@pytest.mark.parametrize(
    ("name", "target", "words"),
    [("fp8", "10.3", "10.7 and later.*--int8 or --int4"), ("int4", "trt8", "10.0 and later")],
)
def test_a_target_that_lacks_the_format_is_refused_before_the_data_is_read(
    command, name, target, words
):
    small_mlp()
    Path("calib.npz").write_text("damaged")
    with pytest.raises(InputError, match=words):
        command("model.onnx", calib="calib.npz", target=target, **{name: True})


def test_quantize_says_what_takes_the_result(capsys):
    small_mlp()
    quick = ["--calib", "calib.npz", "--fast"]
    assert main(["quantize", "model.onnx", "--fp8", "--target", "trt10", *quick]) == 0
    said = capsys.readouterr()
    assert "FP8 takes TensorRT 10.7 and later or TensorRT-RTX, on Ada or later" in said.out
    assert "--onnx=model.fp8.onnx --saveEngine=model.fp8.engine --stronglyTyped\n" in said.out
    assert "trt8" not in said.out and "also stands for releases that cannot run" in said.err
    assert main(["quantize", "model.onnx", "--int4", *quick]) == 0
    printed = capsys.readouterr().out
    assert "Weights     106.0 kB, from 789.5 kB: 7.4x smaller" in printed
    assert "INT4 takes TensorRT 10.0 and later" in printed and "trt8" not in printed


def test_weights_behind_q_and_dq_count_as_their_codes():
    small_mlp()
    usual = trtq.quantize("model.onnx", int4=True, **QUICK)
    unfolded = trtq.quantize("model.onnx", int4=True, qdq_weights=True, **QUICK)
    assert unfolded.output_bytes > 2 * usual.output_bytes
    assert unfolded.weight_bytes == pytest.approx(usual.weight_bytes, rel=0.02)


@pytest.mark.parametrize(
    ("flags", "name"),
    [("--best", "int8"), ("--best --fp8", "fp8+int8"), ("--int4 --best", "int4")],
)
def test_trtexecs_best_allows_what_fits(flags, name):
    arguments = parse(["build", "--onnx=model.onnx", "--fp16", *flags.split()]).arguments
    del arguments["model"]
    assert trtq.BuildOptions(**arguments).format == name


@on("8.6", "10.3")
def test_an_old_tensorrt_is_exit_3_before_the_data_is_read(version):
    small_mlp()
    trtq.quantize("model.onnx", "given.onnx", fp8=True, **QUICK)
    Path("calib.npz").write_text("damaged")
    install_gpu((8, 9))
    others = "--int8" if version == "8.6" else "--int8 or --int4"
    with pytest.raises(MachineError, match=f"10.7 and later.*Use {others}, or upgrade.*>=10.7"):
        trtq.build("model.onnx", fp8=True, calib="calib.npz")
    with pytest.raises(MachineError, match=f"Use {others} on the float model"):
        trtq.build("given.onnx", calib="calib.npz")


@on("10.16", "rtx")
def test_an_old_gpu_is_exit_3_before_the_data_is_read(version):
    small_mlp()
    trtq.quantize("model.onnx", "given.onnx", int4=True, **QUICK)
    Path("calib.npz").write_text("damaged")
    with pytest.raises(MachineError, match=r"sm_86\) cannot run FP8.*Ada.*Use --int8 or --int4,"):
        trtq.build("model.onnx", fp8=True, calib="calib.npz")
    install_gpu((7, 5))
    with pytest.raises(MachineError, match=r"cannot run INT4.*Ampere.*Use --int8 on") as refusal:
        trtq.build("given.onnx", calib="calib.npz")
    assert ("CUDA_VISIBLE_DEVICES" in str(refusal.value)) == (version == "rtx")


@on("10.16")
def test_an_engine_for_ampere_too_cannot_be_fp8():
    small_mlp()
    install_gpu((8, 9))
    with pytest.raises(InputError, match="sameComputeCapability"):
        trtq.build("model.onnx", fp8=True, hardware_compatibility_level="ampere+", **QUICK)


@on("rtx")
def test_a_gpu_that_cannot_be_named_leaves_the_choice_to_the_builder():
    small_mlp()
    for capability, named in ((8, 9), NAMED["fp8"]), ((9, 0), ()):
        install_gpu(capability)
        report = trtq.build("model.onnx", fp8=True, skip_inference=True, **QUICK)
        assert report.engine.compute_capabilities == named


@on("rtx")
def test_the_engine_runs_on_a_gpu_that_the_builders_default_leaves_out():
    small_mlp()
    for capability, named in ((7, 5), ("7.5",)), ((8, 0), NAMED["int4"]), ((8, 6), ()):
        install_gpu(capability)
        report = trtq.build("model.onnx", fp16=True, duration=0, warm_up=0, **QUICK)
        assert report.engine.compute_capabilities == named and report.timing, report.warnings
    install_gpu((7, 0))
    with pytest.raises(MachineError, match="Turing and later"):
        trtq.Engine(report.output)


def test_the_real_compiler_builds_for_turing(monkeypatch):
    small_mlp()
    turing = cuda.Driver(gpu="T4", cuda_version="13.0", capability=(7, 5))
    monkeypatch.setattr(cuda, "ask_driver", lambda: turing)
    report = trtq.build("model.onnx", fp16=True, backend="rtx", skip_inference=True)
    assert report.engine.cards == "compute capability 7.5 (RTX 20, T4)"


@on("10.16", "11.4")
def test_mainline_builds_by_types_and_the_baseline_has_a_size():
    small_mlp()
    install_gpu((8, 9))
    timing = {"duration": 0, "warm_up": 0, "baseline": True}
    for name in "fp8", "int4":
        options = {name: True, "save_onnx": "given.onnx", **timing}
        report = trtq.build("model.onnx", calib="calib.npz", min_sqnr=0, **options)
        assert report.engine.mac_share == {name: 1} and report.engine.cards is None
        assert report.accuracy.measured_with == "engine"
        summary = format_summary(report)
        assert f"{name.upper()} is not faster" in summary and "x smaller" in summary
        assert "INT8" not in summary
        # The baseline of a quantized model has none of its pairs.
        again = trtq.build("given.onnx", **{name: True}, **timing)
        assert again.baseline_bytes == pytest.approx(report.baseline_bytes, rel=0.05)


@on("10.16")
def test_each_format_climbs_its_own_ladder():
    small_mlp()
    install_gpu((8, 9))
    options = {"skip_inference": True, "save_onnx": "int8.onnx", **QUICK}
    for name in "fp8", "int4":
        for refuses in "", "int8 constants", "fp16 scales", "layer second":
            os.environ["DOUBLE_REFUSES"] = refuses
            report = trtq.build(
                "model.onnx", **{name: True}, cache=refuses == "layer second", **options
            )
            assert (report.fallback is None) == (not refuses)
            assert trtq.check("int8.onnx") == []
        assert [layer.precision for layer in report.layers] == [name, "fp16", name]
        assert report.layers[1].reason == f"TensorRT refused it in {name.upper()}"
        assert Result().dq("second", 1) is None


@on("10.16")
def test_the_ladder_takes_a_models_own_layer_to_float():
    small_mlp()
    install_gpu((8, 9))
    for name in "fp8", "int4":
        trtq.quantize("model.onnx", "given.onnx", **{name: True}, **QUICK)
        os.environ["DOUBLE_REFUSES"] = "layer second"
        report = trtq.build("given.onnx", skip_inference=True)
        assert [layer.precision for layer in report.layers] == [name, "fp16", name]
        assert report.engine.mac_share == pytest.approx({name: 2 / 3})
        os.environ["DOUBLE_REFUSES"] = "anything quantized"
        with pytest.raises(trtq.BuildError, match="The float model builds"):
            trtq.build("given.onnx", skip_inference=True)


@on("10.16")
def test_tuning_keeps_int4_for_its_size_and_fp8_only_for_its_speed():
    small_mlp()
    install_gpu((8, 9))
    favour({"*": 1.0})
    options = {"tune": True, "duration": 0, "warm_up": 0, "calib": "calib.npz", "min_sqnr": 0}
    int4 = trtq.build("model.onnx", int4=True, **options)
    assert (int4.engine.precision, int4.tuning.fp16_is_faster) == ("int4", True)
    assert any("FP16 is faster" in warning and "size" in warning for warning in int4.warnings)
    fp8 = trtq.build("model.onnx", fp8=True, **options)
    assert [each.precision for each in fp8.tuning.candidates] == ["fp8", "fp16"]
    assert fp8.engine.precision == "fp16" and "FP8 share" not in format_summary(fp8)
