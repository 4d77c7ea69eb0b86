from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from trtq.errors import InputError
from trtq.graph.signature import TensorSpec
from trtq.options import DataOptions
from trtq.samples import images
from trtq.samples.loading import open_samples

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GREY = RGB[..., 0]


def load(source, shape=(1, 3, 6, 8), dtype="float32", **options):
    if dtype == "float32":
        options.setdefault("preprocess", "unit")
    return open_samples(source, [TensorSpec("x", np.dtype(dtype), shape)], DataOptions(**options))


def save(image, name="a.png", **settings):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(name, **settings)
    return name


def test_unit_is_rgb_over_255_exactly():
    samples = load(save(RGB))
    np.testing.assert_array_equal(samples[0]["x"][0], RGB.transpose(2, 0, 1) / np.float32(255))
    assert samples.preprocessing.startswith(
        "RGB, stretched to 6x8, pixel / 255, NCHW, from --preprocess unit; values from 0"
    )


def test_the_formula_in_the_models_channel_order():
    samples = load(save(RGB), (1, 6, 8, 3), pixel_scale=2, mean="1,2,3", std="4,5,6", bgr=True)
    wanted = (RGB[..., ::-1] * 2.0 - [1, 2, 3]) / [4, 5, 6]
    np.testing.assert_allclose(samples[0]["x"][0], wanted, rtol=1e-6)
    assert "BGR" in samples.preprocessing and f"to {wanted.max():.3g}" in samples.preprocessing


@pytest.mark.parametrize(
    ("shape", "wanted"),
    [
        ((1, 6, 8, 3), RGB[None]),
        ((3, 6, 8), RGB.transpose(2, 0, 1)),
        (("h", "w", 3), RGB),
        (("n", "c", "h", "w"), RGB.transpose(2, 0, 1)[None]),
        (("n", 6, 8), np.asarray(Image.fromarray(RGB).convert("L"))[None]),
    ],
)
def test_layout_comes_from_the_model_and_integer_inputs_get_pixels(shape, wanted):
    np.testing.assert_array_equal(load(save(RGB), shape, "uint8")[0]["x"], wanted, strict=True)


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return save(np.rot90(GREY), exif=exif)


@pytest.mark.parametrize(
    "make",
    [
        lambda: save(GREY),
        lambda: save(GREY, "A.BMP"),
        lambda: save(Image.fromarray(GREY).convert("P"), transparency=bytes(range(256))),
        lambda: save(np.dstack([GREY, GREY, GREY, 255 - GREY])),
        lambda: save(np.dstack([GREY, 255 - GREY])),
        lambda: save(GREY.astype(np.uint16) * 257),
        lambda: save(GREY.astype(np.uint16) * 257, "a.tiff"),
        rotated,
    ],
)
def test_images_as_people_have_them(make):
    np.testing.assert_allclose(load(make())[0]["x"][0], np.stack([GREY / 255] * 3), atol=1e-6)


def test_crop_and_letterbox_keep_proportions():
    wide = np.repeat(np.array([[0, 200, 0]], np.uint8), 8, 1).repeat(8, 0)
    assert load(save(wide), (1, 1, 8, 8), "uint8", resize="crop")[0]["x"].min() == 200
    for white in (np.full((2, 4), 255, np.uint8), np.full((2, 4), 65535, np.uint16)):
        boxed = load(save(white), (1, 3, 8, 8), "uint8", resize="letterbox")[0]["x"]
        assert boxed[0, :, :, 0].tolist() == [[114] * 2 + [255] * 4 + [114] * 2] * 3


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({}, (1, 3, 6, 8)),
        ({"opt_shapes": "x:2x3x4x5"}, (2, 3, 4, 5)),
        ({"opt_shapes": "x:2x3x4x5", "size": "9x7"}, (2, 3, 9, 7)),
    ],
)
def test_a_dynamic_size(options, shape):
    save(RGB, "data/2.png"), save(RGB[:3], "data/10.png")
    assert list(load("data", ("n", 3, "h", "w"), **options).shapes["x"]) == [shape]


def test_stray_files_subfolders_and_links_change_nothing(caplog):
    for index in range(3):
        save(RGB + index, f"clean/{index}.png")
        save(RGB + index, f"messy/class {2 - index}/PHOTO.PNG")
    np.save("messy/labels.npy", [1])
    Path("messy/.DS_Store").write_text("x")
    Path("messy/loop").symlink_to(Path("messy").absolute())
    messy = load("messy", (2, 3, 6, 8))
    assert messy.digest == load("clean", (2, 3, 6, 8)).digest
    assert messy.count == 3 and "labels.npy" in caplog.text


def test_a_corrupt_image_is_named_unless_samples_leaves_it_out():
    save(RGB, "data/1.png")
    Path("data/2.png").write_bytes(Path("data/1.png").read_bytes()[:90])
    with pytest.raises(InputError, match=r"data/2\.png"):
        load("data")
    assert load("data", samples=1).count == 1


def test_too_many_pixels(monkeypatch):
    monkeypatch.setattr(images, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(InputError, match=r"a\.png is over the limit"):
        load(save(np.zeros((11, 10), np.uint8)))


@pytest.mark.parametrize(
    ("shape", "options", "words"),
    [
        ((1, 16, 6, 8), {}, "not an image"),
        ((1, 1, 6, 8), {"mean": "1,2,3"}, "--mean has 3 values"),
        ((1, 3, 6, 8), {"size": "4x4"}, "--size does not fit"),
    ],
)
def test_flags_and_models_that_do_not_fit(shape, options, words):
    with pytest.raises(InputError, match=words):
        load(save(RGB), shape, **options)


def test_a_mean_meant_for_raw_pixels_gets_a_warning():
    assert "--pixel-scale 1" in load(save(RGB), mean=123.7).warnings[0]
