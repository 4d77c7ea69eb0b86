import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import trtq
from tests.token_models import save_model
from trtq.errors import InputError
from trtq.graph.source import open_model
from trtq.options import DataOptions
from trtq.options.option_types import PRESET_NAMES
from trtq.samples.loading import open_samples
from trtq.samples.recipes import PRESETS, Resizing

IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (45, 70, 3), np.uint8))


def model(shape="n,3,h,w", **metadata):
    save_model(f"(float[{shape}] x) => (float[?,?,?,?] y) {{ y = Conv(x, w) }}", w=(8, 3, 3, 3))
    proto = onnx.load("model.onnx")
    onnx.helper.set_model_props(proto, metadata)
    onnx.save(proto, "model.onnx")
    PHOTO.save("a.png")
    return open_model("model.onnx")


def load(source, **options):
    return open_samples("a.png", source.inputs, DataOptions(**options), model=source)


def beside(name, **settings):
    Path(name).write_text(json.dumps(settings))


@pytest.mark.parametrize("options", [{}, {"size": 32}, {"bgr": True}, {"resize": "crop"}])
def test_nothing_is_guessed(options):
    beside("config.json", about="something else")
    with pytest.raises(InputError, match=".*".join(("--preprocess", *PRESET_NAMES))):
        load(model(), **options)


@pytest.mark.parametrize(
    ("options", "preset"),
    [
        ({"pixel_scale": 1 / 255}, "unit"),
        ({"mean": 0.5, "std": 0.5}, "signed"),
        ({"resize": "letterbox"}, "yolo"),
        ({"bgr": True, "pixel_scale": 1, "mean": "104,117,123"}, "caffe"),
        ({"pixel_scale": 1}, "raw"),
    ],
)
def test_a_preset_is_its_flags(options, preset):
    source = model("1,3,32,32")
    assert tuple(PRESETS) == PRESET_NAMES
    assert load(source, **options).digest == load(source, preprocess=preset).digest


def test_single_flags_overrule_a_preset_and_each_colour_keeps_its_mean():
    source = model("1,3,28,28")
    rgb, bgr = (load(source, preprocess="imagenet", bgr=x) for x in (False, True))
    np.testing.assert_array_equal(rgb[0]["x"][:, ::-1], bgr[0]["x"])
    assert "resized to 32 and centre-cropped to 28x28" in rgb.preprocessing and not bgr.warnings
    other = load(source, preprocess="imagenet", mean=0, resize="stretch")
    assert "stretched to 28x28, pixel / 255 / [0.229" in other.preprocessing


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": 32}),
        ("ConvNext", {"size": 32, "crop_pct": 0.9}),
        ("ConvNext", {"size": 384}),
        ("CLIP", {"size": 32, "crop_size": 32}),
        ("MobileNetV2", {"size": {"shortest_edge": 37}, "crop_size": 32}),
        ("DeiT", {"size": 37, "crop_size": 32}),
        ("MobileViT", {"size": 36, "crop_size": 32}),
        ("Levit", {"size": 28, "crop_size": 28}),
        ("PoolFormer", {"size": 32, "crop_size": 32}),
        ("EfficientNet", {"size": 32, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("Detr", {"size": {"shortest_edge": 30, "longest_edge": 99}}),
    ],
)
def test_pixels_are_those_of_the_models_own_processor(kind, settings):
    transformers = pytest.importorskip("transformers")
    beside("preprocessor_config.json", image_processor_type=f"{kind}ImageProcessor", **settings)
    own = transformers.AutoImageProcessor.from_pretrained(".")
    wanted = own(PHOTO, return_tensors="np")["pixel_values"]
    np.testing.assert_allclose(load(model())[0]["x"], wanted, atol=1e-4)


def test_timm_ultralytics_and_the_own_key():
    timm = {"input_size": [3, 30, 30], "mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 0.75}
    beside("config.json", pretrained_cfg=timm | {"interpolation": "bicubic"})
    wanted = np.asarray(PHOTO.resize((62, 40), Image.Resampling.BICUBIC))[5:35, 16:46]
    got = load(model())[0]["x"][0].transpose(1, 2, 0)
    np.testing.assert_allclose(got, (wanted / 255 - 0.5) / 0.25, atol=1e-5)
    yolo = {"author": "Ultralytics", "imgsz": "[32, 64]"}
    assert "letterboxed to 32x64" in load(model(task="detect", **yolo)).preprocessing
    assert "centre-cropped to 32x64" in load(model(task="classify", **yolo)).preprocessing
    own = model(**{"trtq.preprocess": '{"mean": 0.25, "size": 16, "crop_fraction": 0.5}'})
    assert (
        "resized to 32 and centre-cropped to 16x16, (pixel / 255 - 0.25)" in load(own).preprocessing
    )


def test_flags_come_before_the_model_and_a_difference_is_told(caplog):
    beside("preprocessor_config.json", **IMAGENET)
    assert "0.485" not in load(model(), pixel_scale=1 / 255).preprocessing
    assert "preprocessor_config.json has RGB and (pixel / 255 - [0.485" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n"do_normalize": tru}', r"preprocessor_config\.json, line 2"),
        ('{"do_normalize": true}', "missing 'image_mean'"),
        ('{"image_mean": 0, "image_std": 0}', "a std that is not 0"),
        ('{"do_resize": true, "do_thumbnail": true}', "'do_thumbnail'.*--resize"),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused(text, cause):
    Path("preprocessor_config.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        load(model())
    assert load(model(), preprocess="unit").count == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pixel_scale": 255}, "--pixel-scale 1/255"),
        ({"bgr": True, "mean": IMAGENET["image_mean"]}, "red first"),
        ({"pixel_scale": 1, "mean": "103.9,116.8,123.7"}, "Add --bgr"),
        ({"mean": IMAGENET["image_std"], "std": IMAGENET["image_mean"]}, "Swap"),
        ({"std": 58}, "--std is larger"),
        ({"pixel_scale": 1, "mean": 0.5, "std": 0.5}, "leaves 0 to 255"),
        ({"preprocess": "unit", "pad_value": 0}, "--pad-value"),
    ],
)
def test_plain_mistakes_are_questioned(options, words):
    (warning,) = load(model(), **options).warnings
    assert words in warning


@pytest.mark.parametrize("mode", ["stretch", "crop", "letterbox"])
@pytest.mark.parametrize("kept", [None, 0.8])
def test_a_placement_says_where_a_point_went(mode, kept):
    pixels = np.zeros((90, 150), np.uint8)
    pixels[30:40, 60:70] = 255
    resizing = Resizing(mode=mode, kept=kept, pad_value=0)
    result, at = resizing.apply(Image.fromarray(pixels), (64, 48))
    y, x = ((np.indices(result.shape) + 0.5) * result).sum((1, 2)) / result.sum()
    wanted = 65 * at.scale_x + at.offset_x, 35 * at.scale_y + at.offset_y
    assert (x, y) == pytest.approx(wanted, abs=0.1)
    assert (at.original_width, at.original_height, at.input_width) == (150, 90, 64)


def test_raw_images_take_the_models_formula_and_compare_resizes_alike():
    model("1,3,32,32")
    beside("preprocessor_config.json", size=32, crop_pct=0.9, **IMAGENET)
    report = trtq.quantize("model.onnx", "q.onnx", calib="a.png", raw_images=True, fast=True)
    assert report.interface.raw_images[0].formula.mean == tuple(IMAGENET["image_mean"])
    compared = trtq.compare("model.onnx", "q.onnx", data="a.png")
    assert compared.preprocessing == report.calibration.preprocessing
