"""--raw-images: UINT8 pixels in, with the preprocessing inside."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import trtq
from tests.doubles.remote import on
from tests.nets import Net, quantize, run, small_cnn, sqnr
from trtq.report.terminal import format_next_step, format_summary

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGENET = {"mean": MEAN, "std": STD}
PIXELS = np.random.default_rng(1).integers(0, 256, (24, 8, 12, 3), np.uint8)


def normalized(pixels=PIXELS):
    values = (pixels.astype(np.float32) / 255 - np.float32(MEAN)) / np.float32(STD)
    return np.ascontiguousarray(values.transpose(0, 3, 1, 2))


def classifier(shape=("n", 3, 8, 12), data=None, first=lambda net, x: x, channels=3):
    net = Net(spread=2)
    x = first(net, net.input("x", shape, normalized() if data is None else data))
    return net.save(net.conv(net.block(x, cin=channels), out="y"))


def photos():
    Path("photos").mkdir()
    for index, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(f"photos/{index:02}.png")
    return "photos"


def first_input(path):
    tensor = onnx.load(path).graph.input[0].type.tensor_type
    kind = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return kind.name, [dim.dim_param or dim.dim_value for dim in tensor.shape.dim]


def computes_the_same(pixels=PIXELS, data="calib.npz"):
    return np.array_equal(run("raw.onnx", {"x": pixels})[0], run("int8.onnx", data)[0])


@pytest.mark.parametrize("target", ["trt8", "trt10", "rtx"])
def test_one_entry_serves_both_and_knows_its_preprocessing(target):
    classifier()
    plain = quantize(calib=photos(), target=target, **IMAGENET)
    raw = trtq.quantize("model.onnx", "raw.onnx", raw_images=True, target=target)
    onnx.checker.check_model("raw.onnx", full_check=True)
    assert first_input("raw.onnx") == ("uint8", ["n", 8, 12, 3])
    assert [n.op_type for n in onnx.load("raw.onnx").graph.node if "x" in n.input] == ["Cast"]
    assert computes_the_same() and trtq.check("raw.onnx", target=target) == []
    assert raw.calibration.cache_entry == plain.calibration.cache_entry
    assert raw.accuracy.sqnr_db is not None and raw.warnings == plain.warnings
    assert "x: UINT8 NHWC, RGB; the model gets (pixel / 255 - [0.485" in format_summary(raw)
    assert "--optShapes=x:1x8x12x3" in format_next_step(raw)
    assert ("x/centred/Sub" in raw.fp32_pins) == (target == "trt8")


def test_bgr_pixels_come_in_as_bgr():
    classifier()
    quantize(calib=photos(), bgr=True, pixel_scale=1, mean=(104, 117, 123))
    report = trtq.quantize("model.onnx", "raw.onnx", raw_images=True)
    blue_first = np.ascontiguousarray(PIXELS[..., ::-1])
    values = (blue_first - np.float32([104, 117, 123])).transpose(0, 3, 1, 2)
    assert computes_the_same(blue_first, {"x": values})
    assert "UINT8 NHWC, BGR" in format_summary(report)


def test_flags_may_repeat_the_cache_but_not_contradict_it():
    classifier()
    quantize(calib=photos(), **IMAGENET)
    assert quantize(calib=None, raw_images=True, mean=MEAN).warnings == ()
    for flags in ({"mean": 0.5}, {"bgr": True}, {"pixel_scale": 1}, {"std": (1, 2)}):
        with pytest.raises(trtq.InputError, match="contradicts the cache entry"):
            quantize(calib=None, raw_images=True, **flags)


def test_an_entry_from_arrays_assumes_nothing():
    classifier()
    quantize()
    with pytest.raises(trtq.InputError, match="does not record it"):
        quantize(calib=None, raw_images=True)
    with pytest.raises(trtq.InputError, match=r"reaches 1, but input 'x' reached 2\.64"):
        quantize(calib=None, raw_images=True, mean=0.5, std=0.5)
    report = trtq.quantize("model.onnx", "raw.onnx", raw_images=True, **IMAGENET)
    assert computes_the_same() and "taken on trust" in report.warnings[0]


def test_arrays_that_were_checked_are_remembered():
    classifier()
    checked = trtq.calibrate("model.onnx", calib="calib.npz", raw_images=True, **IMAGENET)
    assert quantize().calibration.cache_entry == checked.calibration.cache_entry
    for calib in (None, "calib.npz"):
        assert quantize(output="raw.onnx", calib=calib, raw_images=True).warnings == ()
        assert computes_the_same()


@pytest.mark.parametrize(
    ("data", "flags"),
    [
        (normalized(), {}),
        (normalized(), {"mean": 0.5, "std": 0.5}),
        (normalized(), {"mean": MEAN, "std": 0.1}),
        (PIXELS.transpose(0, 3, 1, 2) / np.float32(255), {"mean": 0.5, "std": 0.5}),
        (PIXELS.transpose(0, 3, 1, 2) / np.float32(255), {"pixel_scale": 1}),
    ],
)
def test_arrays_of_another_preprocessing_are_refused(data, flags):
    classifier(data=data)
    with pytest.raises(trtq.InputError, match="that is not how it was made"):
        quantize(raw_images=True, **flags)


def test_arrays_that_were_resized_in_floats_get_a_warning():
    classifier(data=normalized(np.random.default_rng(0).uniform(0, 255, PIXELS.shape)))
    assert "not whole numbers" in quantize(raw_images=True, **IMAGENET).warnings[0]
    with pytest.raises(trtq.InputError, match="--resize applies to image files"):
        quantize(raw_images=True, resize="crop", **IMAGENET)


def to_nchw(net, x):
    return net.op("Transpose", x, perm=[0, 3, 1, 2])


def from_bytes(net, x):
    return net.op("Div", net.op("Cast", x, to=onnx.TensorProto.FLOAT), 255.0)


def widened(net, x):
    return net.op("Cast", x, to=onnx.TensorProto.FLOAT)


UNIT, GREY = PIXELS / np.float32(255), PIXELS[..., :1]
FORMS = {
    "nhwc": (("n", 8, 12, 3), UNIT, to_nchw, PIXELS),
    "grey": (("n", 1, 8, 12), UNIT[..., :1].transpose(0, 3, 1, 2), lambda _, x: x, GREY),
    "uint8": (("n", 3, 8, 12), PIXELS.transpose(0, 3, 1, 2), from_bytes, PIXELS),
    "uint8 nhwc": (("n", 8, 12, 3), PIXELS, lambda n, x: to_nchw(n, from_bytes(n, x)), PIXELS),
    "float16": (("n", 8, 12, 3), UNIT.astype("f2"), lambda n, x: to_nchw(n, widened(n, x)), PIXELS),
    "float64": (("n", 8, 12, 3), UNIT.astype("f8"), lambda n, x: to_nchw(n, widened(n, x)), PIXELS),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_of_image(form):
    shape, data, first, pixels = FORMS[form]
    classifier(shape, data, first, channels=pixels.shape[-1])
    report = quantize(output="raw.onnx", raw_images=True)
    onnx.checker.check_model("raw.onnx", full_check=True)
    assert first_input("raw.onnx") == ("uint8", ["n", *pixels.shape[1:]])
    measured = sqnr(run("model.onnx")[0], run("raw.onnx", {"x": pixels})[0])
    assert measured == pytest.approx(report.accuracy.sqnr_db, abs=1)
    compared = trtq.compare("model.onnx", "raw.onnx", data="calib.npz")
    assert compared.accuracy.sqnr_db == pytest.approx(measured, abs=0.2)


@pytest.mark.parametrize(("shape", "raw"), [((3, 8, 12), [8, 12, 3]), (("n", 8, 12), ["n", 8, 12])])
def test_an_image_of_rank_3(shape, raw):
    axis, channels = (0, 3) if shape[0] == 3 else (1, 1)
    classifier(shape, UNIT, lambda net, x: net.op("Unsqueeze", x, net.ints(axis)), channels)
    report = quantize(output="raw.onnx", calib=photos(), preprocess="unit", raw_images=True)
    assert first_input("raw.onnx") == ("uint8", raw)
    compared = trtq.compare("model.onnx", "raw.onnx", data="photos")
    assert compared.accuracy.sqnr_db == pytest.approx(report.accuracy.sqnr_db, abs=1)


def test_a_uint8_model_takes_no_more_preprocessing():
    classifier(*FORMS["uint8"][:3])
    with pytest.raises(trtq.InputError, match="UINT8 already"):
        quantize(raw_images=True, mean=0.5)


def test_of_several_inputs_the_colour_image_changes():
    net = Net(runs=24, spread=2)
    x, mask = net.input("x", (1, 3, 8, 12), normalized()), net.input("mask", (1, 1, 8, 12))
    net.save(net.conv(net.op("Mul", net.block(x, cin=3), mask), out="y"))
    report = quantize(output="raw.onnx", raw_images=True, io="fp16", **IMAGENET)
    assert report.interface.fp16 == ("mask", "y")
    got = run("raw.onnx", {"x": PIXELS, "mask": net.data["mask"].astype(np.float16)})[0]
    assert sqnr(run("model.onnx")[0], got) == pytest.approx(report.accuracy.sqnr_db, abs=1)


def test_what_cannot_take_raw_images_is_refused():
    small_cnn()
    with pytest.raises(trtq.InputError, match=r"needs a float or UINT8 input .* \[1, 16, 8, 8\]"):
        quantize(raw_images=True)
    classifier()
    with pytest.raises(trtq.InputError, match="no samples to show it"):
        trtq.build("model.onnx", raw_images=True)
    with pytest.raises(trtq.InputError, match="--mean has 2 values"):
        quantize(raw_images=True, mean=(1, 2))
    with pytest.raises(trtq.InputError, match="Ultralytics' loader feeds floats"):
        trtq.build("model.onnx", raw_images=True, ultralytics=True)
    with pytest.raises(trtq.InputError, match="--raw-images does not work with --implicit"):
        trtq.build("model.onnx", int8=True, implicit=True, calib="calib.npz", raw_images=True)


def test_shapes_come_in_either_layout():
    classifier(("n", 3, "h", "w"))
    shapes = {"min_shapes": "x:1x3x8x12", "opt_shapes": "*:2x8x12x3", "max_shapes": "x:4x16x20x3"}
    raw = quantize(raw_images=True, **IMAGENET, **shapes)
    assert raw.profile["x"] == ((1, 8, 12, 3), (2, 8, 12, 3), (4, 16, 20, 3))
    assert raw.dimensions == {"x": ("n", "h", "w", 3)}
    assert quantize(calib=None).profile["x"].max == (4, 3, 16, 20)
    sections = [{"shapes": "x:1x8x12x3"}, {"shapes": "x:2x3x8x12"}]
    several = quantize(calib=None, raw_images=True, profile=sections)
    assert [each["x"].opt for each in several.profiles] == [(1, 8, 12, 3), (2, 8, 12, 3)]
    with pytest.raises(trtq.InputError, match="could be NCHW or NHWC"):
        quantize(calib=None, raw_images=True, shapes="x:1x3x8x3")


def test_compare_finds_the_preprocessing_in_the_model():
    classifier()
    quantize(calib=photos(), **IMAGENET)
    trtq.quantize("model.onnx", "raw.onnx", raw_images=True, io="fp16")
    plain = trtq.compare("model.onnx", "int8.onnx", data="calib.npz")
    for data in ("calib.npz", "photos"):
        raw = trtq.compare("model.onnx", "raw.onnx", data=data)
        assert raw.accuracy.sqnr_db == pytest.approx(plain.accuracy.sqnr_db, abs=0.01)
        assert [x.name for x in raw.layers] == [x.name for x in plain.layers] != []
    with pytest.raises(trtq.InputError, match=r"--mean contradicts raw\.onnx"):
        trtq.compare("model.onnx", "raw.onnx", data="photos", mean=0.5)


@pytest.mark.parametrize("precision", [{"int8": True}, {"fp16": True}, {}])
def test_the_real_compiler_builds_it_and_triton_gets_its_types(precision):
    classifier()
    flags = {"raw_images": True, "io": "fp16", "dims": "n=1:2:4", "triton_repo": "repo"}
    flags |= {"calib": "calib.npz", "if_stale": True, "save_onnx": "raw.onnx", **precision}
    report = trtq.build("model.onnx", "m.engine", **flags, **IMAGENET)
    assert first_input("raw.onnx") == ("uint8", ["n", 8, 12, 3])
    assert not precision.get("int8") or report.engine.int8_mac_share > 0.8
    config = Path("repo/model/config.pbtxt").read_text()
    assert "TYPE_UINT8\n  dims: [8, 12, 3]" in config and "TYPE_FP16\n  dims: [16, 8, 12]" in config
    stored = json.loads(Path("m.engine.json").read_text())["interface"]
    assert stored["fp16"] == ["y"] and stored["raw_images"][0]["formula"]["mean"] == list(MEAN)
    again = trtq.build("model.onnx", "m.engine", **flags | {"save_onnx": None}, **IMAGENET)
    assert again.up_to_date and again.dimensions == report.dimensions
    assert Path("repo/model/config.pbtxt").read_text() == config


def test_if_stale_follows_the_flags_and_the_preprocessing():
    def stale(**flags):
        return trtq.build("model.onnx", if_stale=True, **flags).stale

    classifier()
    assert stale() == "it does not exist"
    for flags in ({"mean": 0.5}, {"mean": 0.4}, {"mean": 0.4, "io": "fp16"}):
        assert stale(raw_images=True, **flags) == "the options changed"
        assert stale(raw_images=True, **flags) is None
    assert stale() == "the options changed"


@on("8.6", "10.16", "rtx")
def test_the_engine_is_verified_timed_and_compared():
    classifier()
    flags = {"duration": 0.01, "warm_up": 0, "raw_images": True, "io": "fp16", "baseline": True}
    report = trtq.build("model.onnx", int8=True, calib="calib.npz", **flags, **IMAGENET)
    assert report.accuracy.measured_with == "engine" and report.accuracy.sqnr_db > 30
    assert report.timing.shapes == report.baseline.shapes == {"x": (1, 8, 12, 3)}
    with trtq.Engine(report.output) as engine:
        got = engine({"x": PIXELS[:1]})["y"]
    assert got.dtype == np.float16 and sqnr(run("model.onnx")[0][:1], got) > 30
    (timing,) = trtq.benchmark(report.output, dims="n=1", duration=0.01, warm_up=0)
    assert timing.shapes == {"x": (1, 8, 12, 3)}
    compared = trtq.compare("model.onnx", report.output, data="calib.npz").accuracy
    assert compared.sqnr_db == pytest.approx(report.accuracy.sqnr_db, abs=1)
    Path(f"{report.output}.json").unlink()
    with pytest.raises(trtq.InputError, match="that is not how it was made"):
        trtq.compare("model.onnx", report.output, data="calib.npz")
    assert (
        trtq.compare("model.onnx", report.output, data="calib.npz", **IMAGENET).accuracy == compared
    )


def own_output():
    """raw.onnx takes BGR pixels, and normalizes them."""
    classifier()
    flags = {"raw_images": True, "bgr": True, **IMAGENET}
    return quantize(output="raw.onnx", calib=photos(), **flags).interface.raw_images[0].formula


@pytest.mark.parametrize("calib", [None, "photos", {"x": PIXELS[..., ::-1]}])
@pytest.mark.parametrize("flags", [{}, {"raw_images": True}, {"raw_images": True, **IMAGENET}])
def test_its_own_output_keeps_its_formula(calib, flags):
    formula = own_output()
    report = trtq.quantize("raw.onnx", "again.onnx", calib=calib, **flags)
    assert [image.formula for image in report.interface.raw_images] == [formula]
    assert "UINT8 NHWC, BGR; the model gets (pixel / 255" in format_summary(report)
    assert onnx.load("again.onnx").metadata_props == onnx.load("raw.onnx").metadata_props
    assert trtq.compare("model.onnx", "again.onnx", data="photos").accuracy.sqnr_db > 30


def test_its_own_output_is_fed_pixels_in_its_own_colours():
    own_output()
    trtq.quantize("raw.onnx", "again.onnx")
    for flags in {}, {"bgr": True, **IMAGENET}:
        compared = trtq.compare("raw.onnx", "again.onnx", data="photos", **flags)
        assert compared.preprocessing.startswith("BGR") and "0 to 255" in compared.preprocessing


@pytest.mark.parametrize("flags", [{"mean": 0.5}, {"pixel_scale": 1}])
def test_flags_may_not_contradict_its_own_output(flags):
    own_output()
    for command in (
        lambda: trtq.quantize("raw.onnx", "again.onnx", calib="photos", **flags),
        lambda: trtq.build("raw.onnx", **flags),
        lambda: trtq.build("raw.onnx", raw_images=True, **flags),
        lambda: trtq.compare("raw.onnx", "raw.onnx", data="photos", **flags),
    ):
        with pytest.raises(trtq.InputError, match=r"contradicts raw\.onnx"):
            command()


@on("10.16")
def test_an_engine_of_its_own_output_is_verified_and_compared():
    own_output()
    report = trtq.build("raw.onnx", calib="photos")
    assert report.accuracy.measured_with == "engine" and report.accuracy.sqnr_db > 30
    assert trtq.compare("model.onnx", report.output, data="photos").accuracy.sqnr_db > 30
