"""The shapes that an engine is built for: chosen, mended, refused and printed."""

import gzip
import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtq
from tests.kv_cache import kv_cache
from tests.nets import Net, Result
from trtq.cli.main import main
from trtq.cli.parser import parse
from trtq.report.terminal import format_next_step, format_summary
from trtq.store.report_file import read_report

PREFILL, DECODE = "seq=1:32:64,past=0,total=1:32:64", "seq=1,past=1:63:255,total=2:64:256"


def quantize(**options):
    return trtq.quantize("model.onnx", "int8.onnx", **{"calib": "calib", "fast": True} | options)


def lengths(profile):
    """The min, opt and max of seq, past and total."""
    ranges = zip(profile["x"], profile["past.0.key"], profile["mask"], strict=True)
    return [(x[1], past[1], mask[2]) for x, past, mask in ranges]


@pytest.mark.parametrize("named", [True, False])
def test_default_shapes_fit_together_and_cover_the_samples(named):
    kv_cache(layers=3, named=named)
    wanted = [(1, 0, 1), (39, 0, 39), (39, 39, 78)]
    assert lengths(quantize().profile) == wanted
    report = trtq.build("model.onnx", int8=True)
    assert (report.calibration.source, lengths(report.profile)) == ("cache", wanted)
    assert report.profiles == (report.profile,)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"dims": "seq=1,past=1:63:255"}, [(1, 1, 2), (1, 63, 64), (1, 255, 256)]),
        ({"dims": "seq=2:32:64,p*=0"}, [(2, 0, 2), (32, 0, 32), (64, 0, 64)]),
        ({"dims": {"seq": 1, "total": (2, 9, 99)}}, [(1, 1, 2), (1, 8, 9), (1, 98, 99)]),
        ({"max_shapes": "past.*:1x500x16"}, [(1, 0, 1), (39, 0, 39), (39, 500, 539)]),
        # A mask of length 1 would broadcast, and take no real feed.
        ({"dims": "seq=8,past=0:4:9", "calib": "synthetic"}, [(8, 0, 8), (8, 4, 12), (8, 9, 17)]),
        ({"calib": "synthetic"}, [(1, 1, 2)] * 3),
    ],
)
def test_a_size_left_open_follows_from_those_given(options, wanted):
    kv_cache(layers=2)
    assert lengths(quantize(**options).profile) == wanted


def test_an_early_entry_whose_opt_is_no_sample_is_mended():
    kv_cache()
    entry = Path(quantize().calibration.cache_entry)
    data = json.loads(gzip.decompress(entry.read_bytes()))
    data["origin"]["shapes"]["x"][1] = [1, 1, 16]  # each input's own commonest
    entry.write_bytes(gzip.compress(json.dumps(data).encode()))
    assert all(seq + past == total for seq, past, total in lengths(quantize(calib=None).profile))


def test_each_dims_is_a_profile_in_the_engine_the_report_and_triton():
    kv_cache()
    line = f"build model.onnx --int8 --calib calib --dims {PREFILL} --dims {DECODE} -o m.engine"
    assert main([*line.split(), "--triton-repo", "repo"]) == 0
    written = json.loads(Path("m.engine.json").read_text())
    assert [each["past.0.key"]["max"] for each in written["profiles"]] == [[1, 0, 16], [1, 255, 16]]
    assert written["profile"] == written["profiles"][0]
    assert "profile 1: min x:1x1x16" in format_summary(read_report(Path("m.engine.json")))
    assert 'profile: ["0", "1"]' in Path("repo/model/config.pbtxt").read_text()


def test_the_printed_command_gives_the_same_profiles_and_all_fits_a_screen():
    kv_cache(layers=61, runs=[(4, 0), (1, 4)])
    report = quantize(dims=[PREFILL, DECODE])
    summary, advice = format_summary(report), format_next_step(report)
    assert "profile 1: batch=1,seq=1,total=2:64:256,past=1:63:255" in summary
    assert len(summary + advice) < 1500
    words = shlex.split(advice.splitlines()[-1])
    assert [word.partition("=")[0] for word in words[-8:]] == [
        *("--profile", "--minShapes", "--optShapes", "--maxShapes")
    ] * 2
    again = parse(["build", *words[1:]]).arguments["profile"]
    assert quantize(calib=None, profile=again).profiles == report.profiles


def test_trtexec_8_is_given_the_first_profile_and_no_wildcard():
    kv_cache(layers=3)
    advice = format_next_step(quantize(dims=[PREFILL, DECODE], target="trt8"))
    assert "only the first" in advice and "--profile" not in advice.splitlines()[-1]
    assert "past.2.key:1x0x16" in advice


def unet():
    net = Net()
    x = net.block(net.input("x", ("n", 16, "h", "w"), net.normal(8, 16, 8, 8)))
    up = net.up(net.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]))
    net.save(net.op("Concat", x, up, axis=1, name="join"))


@pytest.mark.parametrize("calib", ["calib.npz", None, "synthetic"])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shapes": "x:1x16x9x8"}, r"opt shapes, x:1x16x9x8, .* 'join'"),
        ({"min_shapes": "x:1x16x3x8"}, r"min shapes, x:1x16x3x8, .*Concat"),
        ({"dims": ["h=8", "h=8:8:30001,w=8:8:30000"]}, r"max shapes of profile 1, .*--dims"),
    ],
)
def test_impossible_shapes_are_refused_before_any_work(calib, options, words, monkeypatch):
    unet()
    quantize(calib="calib.npz")
    monkeypatch.setattr("trtq.pipeline.prepare.make_plan", lambda *_: pytest.fail("planned"))
    with pytest.raises(trtq.InputError, match=words) as error:
        quantize(calib=calib, **options)
    assert "itself fails" not in str(error.value)


def test_a_run_overrules_inference_that_is_wrong(monkeypatch):
    unet()
    monkeypatch.setitem(trtq.passes.checks.shape_rules.RULES, "Concat", lambda _: False)
    assert quantize(calib="synthetic", dims="h=4:6:8,w=8").profile["x"].opt == (1, 16, 6, 8)


def test_samples_that_no_single_profile_takes_get_a_warning():
    kv_cache()
    model = onnx.load("model.onnx")  # a table of 40 positions, which the longest sample fills
    limited = onnx.parser.parse_graph(
        "g () => (z) <int64[1] zero = {0}, int64[1] two = {2}> { n = Shape<start=2>(mask) "
        "row = Slice(table, zero, n, two) z = Add(row, s0) }"
    )
    model.graph.node.extend(limited.node)
    table = onnx.numpy_helper.from_array(np.ones((1, 1, 40), np.float32), "table")
    model.graph.initializer.extend([table, *limited.initializer])
    model.graph.output.append(onnx.helper.make_tensor_value_info("z", 1, None))
    onnx.save(model, "model.onnx")
    report = quantize()
    assert all(seq + past == total <= 40 for seq, past, total in lengths(report.profile))
    assert any("no single profile" in warning for warning in report.warnings)


def test_dims_give_samples_their_batch_and_images_their_size():
    from PIL import Image

    net = Net()
    net.save(net.conv(net.input("x", ("n", 3, "h", "w"), net.normal(8, 3, 8, 8)), 3))
    Path("calib").mkdir()
    for index in range(4):
        Image.new("RGB", (10, 6), (index, 9, 9)).save(f"calib/{index}.png")
    for dims, fed in (("n=1:2:4", (2, 3, 6, 10)), ("h=12,w=4:16:20", (1, 3, 12, 16))):
        entry = Path(quantize(dims=dims, preprocess="unit").calibration.cache_entry)
        shapes = json.loads(gzip.decompress(entry.read_bytes()))["origin"]["shapes"]
        assert tuple(shapes["x"][1]) == fed


def test_fp16_is_judged_at_the_largest_shapes_of_any_profile():
    net = Net()
    x = net.input("x", (1, "t", 32), 30 + net.normal(8, 8, 32))
    total = net.op("ReduceSum", net.op("Relu", net.linear(x)), net.ints(1), name="total")
    net.save(net.linear(total))
    for dims, kind in ((["t=8"], np.float16), (["t=8", "t=4096"], np.float32)):
        quantize(calib="calib.npz", dims=dims)
        assert Result().type_of("total") == kind


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--shapes x:1x16x8x8 --shapes x:2x16x8x8", "'x' twice"),
        ("--maxShapes=x:1x16x8x8,x:2x16x8x8", "'x' twice"),
        ("--dims h=8,h=4", "'h' twice"),
        ("--dims hh=8", "Did you mean 'h'"),
        ("--dims h=8:4", "not understood"),
        ("--dims h=8:4:2", "must rise"),
        ("--dims h=8 --max-shapes x:1x16x16x8", "Drop one"),
        ("--dims n=2147483647", "over the limit"),
        ("--profile 1 --shapes x:1x16x8x8", "--profile 0 has no shapes"),
        ("--profile 0 --dims n=1 --profile 0 --dims n=2", "given twice"),
        ("--dims n=1 --dims n=2 --profile 0 --dims h=8", "both make profiles"),
        ("--shapes x:1x16x8x8 --profile 0 --shapes x:2x16x8x8", "'x' twice"),
    ],
)
def test_no_shape_flag_is_dropped_or_misread(flags, words, capsys):
    unet()
    assert main(["quantize", "model.onnx", *flags.split()]) == 2
    assert words in capsys.readouterr().err


def test_shapes_that_opt_shapes_overrule_are_named():
    unet()
    report = quantize(calib="calib.npz", shapes="x:1x16x8x8", opt_shapes="x:2x16x8x8")
    assert any("--shapes is not used for 'x'" in warning for warning in report.warnings)


def test_flags_that_give_one_name_two_sizes_are_refused():
    """The model would take them, but TensorRT holds a name to one size."""
    net = Net()
    a, b = (net.input(name, ("n", 32), net.normal(8, 32)) for name in "ab")
    net.save(net.linear(net.op("Concat", a, b, axis=0)))
    with pytest.raises(trtq.InputError, match="'n' the size 4 in 'a' and 2 in 'b'"):
        quantize(calib="calib.npz", shapes="a:4x32,b:2x32")
