"""The pixels behind an input's values: which inputs are images, and which formula made them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from trtq.errors import InputError
from trtq.graph.interface import PixelFormula, RawImage
from trtq.graph.signature import Array, TensorSpec
from trtq.options import DataOptions, flag_of, is_given
from trtq.samples.matching import describe_inputs, is_float
from trtq.samples.preprocessing import stated_parts
from trtq.samples.store import Samples
from trtq.system.progress import warn

STATE_THE_FORMULA = (
    "with --preprocess, or --pixel-scale, --mean, --std and --bgr (--pixel-scale 1/255 for 0 to 1)"
)
_CHANNELS = (1, 3, 4)
_RUNS_CHECKED = 32
_WHOLE = 0.2  # off a whole pixel; FP16 arrays are off by up to 255 / 2**11
_MOST_STRAYS = 0.01  # of the values: bicubic resizing in floats overshoots at sharp edges
_LEAST_SPAN = 0.6 * 255  # data of 0 to 1, taken for -1 to 1, spans half


def as_image(spec: TensorSpec, *, is_surely_one: bool = False) -> RawImage | None:
    """By its declared shape. [N, H, W] could be anything, and counts only if it `is_surely_one`."""
    shape = spec.shape or ()
    layouts: tuple[str, ...] = {4: ("NCHW", "NHWC"), 3: ("CHW", "HWC")}.get(len(shape), ())
    if len(shape) == 3 and shape[0] == 1:
        layouts = ("HWC",)
    for layout in layouts:
        channels = shape[layout.index("C")]
        if channels in _CHANNELS:
            return RawImage(name=spec.name, model_layout=layout, channels=int(channels))
    if len(shape) == 3 and is_surely_one:
        return RawImage(name=spec.name, model_layout="NHW", channels=1)
    return None


def image_inputs(inputs: Sequence[TensorSpec], states: Collection[str] = ()) -> list[RawImage]:
    """Of several inputs, those of rank 4 and in colour: one channel beside them is often a mask."""
    found = []
    for spec in inputs:
        takes_pixels = is_float(spec.dtype) or spec.dtype == np.uint8
        is_plain = len(inputs) == 1 or len(spec.shape or ()) == 4
        if takes_pixels and is_plain and spec.name not in states and (image := as_image(spec)):
            found.append(image)
    return [image for image in found if image.channels == 3] or found


def no_image_error(inputs: Sequence[TensorSpec]) -> InputError:
    return InputError(
        "--raw-images needs a float or UINT8 input that is an image with a fixed 1, 3 or 4 "
        f"channels, and the model has {describe_inputs(inputs)}. Drop the flag."
    )


def require_same_formula(options: DataOptions, known: PixelFormula, owner: str) -> None:
    """Refuse a flag that contradicts what `owner` was made with."""
    for name, value in stated_parts(options).items():
        own = getattr(known, name)
        is_comparable = 1 in (np.size(own), np.size(value)) or np.size(own) == np.size(value)
        if not (is_comparable and np.allclose(value, own, rtol=1e-5, atol=0)):
            order = "BGR" if known.bgr else "RGB"
            flag = flag_of(name if is_given(options, name) else "preprocess")
            raise InputError(
                f"{flag} contradicts {owner}, which was made for {order} and {known}. "
                "Drop the flag, or calibrate the original model again with it."
            )


def with_formula(image: RawImage, formula: PixelFormula, spec: TensorSpec) -> RawImage:
    """Refuses a formula that does not suit the input."""
    for name in ("mean", "std"):
        count = len(getattr(formula, name))
        if count not in (1, image.channels):
            raise InputError(
                f"{flag_of(name)} has {count} values and input {spec.name!r} ({spec}) has "
                f"{image.channels} channel(s). Give one value, or one per channel."
            )
    if formula.pixel_scale == 0:
        raise InputError("--pixel-scale 0 would make every image the same. Give another.")
    is_identity = formula.pixel_scale == 1 and not any(formula.mean) and set(formula.std) == {1}
    if spec.dtype == np.uint8 and not is_identity:
        raise InputError(
            f"input {spec.name!r} is UINT8 already, so the model does its own preprocessing, and "
            f"--raw-images cannot add {formula}. Drop --pixel-scale, --mean and --std."
        )
    return replace(image, formula=formula)


def to_pixels(values: Array, image: RawImage) -> Array:
    """The nearest UINT8 pixels to what the model is fed."""
    if values.dtype == np.uint8:  # any formula is inside the model
        return np.ascontiguousarray(values.transpose(image.axes_from_model))
    return np.ascontiguousarray(np.rint(_levels(values, image)).clip(0, 255), np.uint8)


def _levels(values: Array, image: RawImage) -> Array:
    formula = image.formula
    moved = np.asarray(values, np.float32).transpose(image.axes_from_model)
    std, mean = np.array(formula.std, np.float32), np.array(formula.mean, np.float32)
    return np.asarray((moved * std + mean) / np.float32(formula.pixel_scale))


def check_samples(samples: Samples, image: RawImage) -> None:
    """Refuse arrays that the image's formula cannot have made of pixels. Warn if that is unsure."""
    lowest, highest, count, strays, fractions = math.inf, -math.inf, 0, 0, 0
    step = math.ceil(len(samples) / _RUNS_CHECKED)
    for feed in samples.feeds(range(0, len(samples), step)):
        levels = _levels(feed[image.name], image)
        lowest = min(lowest, float(levels.min(initial=math.inf)))
        highest = max(highest, float(levels.max(initial=-math.inf)))
        count += levels.size
        strays += int(((levels < -_WHOLE) | (levels > 255 + _WHOLE)).sum())
        with np.errstate(invalid="ignore"):
            fractions += int((np.abs(levels - np.rint(levels)) > _WHOLE).sum())
    are_whole = fractions <= _MOST_STRAYS * count
    found = (
        f"if input {image.name!r} in {samples.description} is {image.formula}, its pixels run from "
        f"{round(lowest, 1) + 0:g} to {round(highest, 1) + 0:g}"
        f"{'' if are_whole else ' and are not whole numbers'}"
    )
    if strays > _MOST_STRAYS * count or (not are_whole and highest - lowest < _LEAST_SPAN):
        raise InputError(
            f"--raw-images: {found}, so that is not how it was made. State the preprocessing "
            f"{STATE_THE_FORMULA}."
        )
    if not are_whole:
        warn(
            f"--raw-images: {found}. Resizing in floats does that, and so does another "
            "preprocessing: check --pixel-scale, --mean and --std."
        )


def check_peak(peaks: Mapping[str, float], image: RawImage, owner: str) -> None:
    """Of the samples behind a cache entry, only the largest magnitude is known."""
    formula = image.formula
    ends = (np.array([[0], [255]]) * formula.pixel_scale - formula.mean) / formula.std
    reach, peak = float(np.abs(ends).max()), peaks.get(image.name)
    if peak is not None and not reach / 4 <= peak <= reach * 1.25:  # dark images; overshoot
        raise InputError(
            f"--raw-images: {formula} reaches {reach:.3g}, but input {image.name!r} reached "
            f"{peak:.3g} in the samples of {owner}. State their preprocessing, or pass --calib."
        )
    warn(
        f"{owner} does not record its preprocessing, so {formula} is taken on trust. Pass --calib "
        "once to have it checked and recorded."
    )
