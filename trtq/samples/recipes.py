"""How an image becomes an input: its resizing, its formula, and the presets of --preprocess."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageOps

from trtq.graph.interface import PixelFormula
from trtq.graph.signature import Array
from trtq.samples.provenance import ImagePlacement

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CAFFE_MEAN = (104.0, 117.0, 123.0)
_VERBS = {"stretch": "stretched", "crop": "centre-cropped", "letterbox": "letterboxed"}
_LEAST_KEPT = 0.25
_MOST_ENLARGED = 16  # times the input's area; a longer strip is cropped before it is resized


@dataclass(frozen=True, kw_only=True)
class Resizing:
    """With `kept`, the image is resized to the input's size over that, and its centre is cut out.

    `edges` are the shorter side and the most for the longer one, for an input of any size.
    """

    mode: str = "stretch"
    kept: float | None = None
    interpolation: Image.Resampling = Image.Resampling.BILINEAR
    pad_value: float = 114.0
    edges: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if self.mode not in _VERBS:
            raise ValueError(f"the resizing is not one of {', '.join(_VERBS)}")
        if self.kept is not None and not _LEAST_KEPT <= self.kept <= 1 / _LEAST_KEPT:
            raise ValueError(f"the crop keeps {self.kept:g} of each side")
        if not 0 <= self.pad_value <= 255 or min(self.edges or (1,)) < 1:
            raise ValueError("the padding or the size is out of range")

    def own_size(self, width: int, height: int) -> tuple[int, int]:
        """The width and height that `edges` give an image."""
        assert self.edges is not None
        ratio = min(self.edges[0] / min(width, height), self.edges[1] / max(width, height))
        return max(1, _floor(width * ratio)), max(1, _floor(height * ratio))

    def apply(self, image: Image.Image, size: tuple[int, int]) -> tuple[Array, ImagePlacement]:
        """`size` is the input's width and height."""
        (width, height), (across, down) = image.size, size
        inner = self._inner_size(image.size, size)
        is_a_strip = inner[0] * inner[1] > _MOST_ENLARGED * across * down
        if self.mode == "crop" and (self.kept is None or is_a_strip):
            scale = max(across / width, down / height)
            left, top = (across - width * scale) / 2, (down - height * scale) / 2
            placement = ImagePlacement(width, height, *size, scale, scale, left, top)
            return np.asarray(ImageOps.fit(image, size, self.interpolation)), placement
        corner = int((across - inner[0]) / 2), int((down - inner[1]) / 2)
        padding = round(self.pad_value) if self.mode == "letterbox" else 0
        canvas = Image.new(image.mode, size, (padding,) * len(image.mode))
        canvas.paste(image.resize(inner, self.interpolation), corner)
        scales = inner[0] / width, inner[1] / height
        return np.asarray(canvas), ImagePlacement(width, height, *size, *scales, *corner)

    def _inner_size(self, original: tuple[int, int], size: tuple[int, int]) -> tuple[int, int]:
        """Of the whole image, before it is cropped or padded."""
        across, down = (max(1, _floor(side / (self.kept or 1))) for side in size)
        if self.mode == "stretch":
            return across, down
        width, height = original
        if self.mode == "crop":
            ratio = max(across / width, down / height)
            return _floor(width * ratio), _floor(height * ratio)
        ratio = min(across / width, down / height)
        return max(1, round(width * ratio)), max(1, round(height * ratio))

    def describe(self, size: tuple[int, int] | None) -> str:
        """`size` is None where each image has its own."""
        if size is None:
            text = f"shorter side resized to {self.edges[0] if self.edges else 0}"
        else:
            text = f"{_VERBS[self.mode]} to {size[1]}x{size[0]}"
        if self.mode == "letterbox":
            text += f" with {self.pad_value:g}"
        elif size and self.kept not in (None, 1):
            across, down = self._inner_size(size, size)
            first = min(across, down) if self.mode == "crop" else f"{down}x{across}"
            text = f"resized to {first} and centre-cropped to {size[1]}x{size[0]}"
        is_usual = self.interpolation == Image.Resampling.BILINEAR
        return text if is_usual else f"{text} ({self.interpolation.name.lower()})"


def _floor(value: float) -> int:
    """224 / (224 / 256) may come out just below 256."""
    return int(value + 1e-6)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """`origin` says where it came from, with no path. `size` is a height and a width.

    `unknown_step` names a part of the model's own resizing that trtq does not do.
    """

    formula: PixelFormula = PixelFormula()  # noqa: RUF009 (it is frozen)
    resizing: Resizing = Resizing()
    size: tuple[int, int] | None = None
    origin: str = ""
    unknown_step: str = ""


PRESETS = {
    "unit": Recipe(),
    "signed": Recipe(formula=PixelFormula(mean=(0.5,), std=(0.5,))),
    "imagenet": Recipe(
        formula=PixelFormula(mean=IMAGENET_MEAN, std=IMAGENET_STD),
        resizing=Resizing(mode="crop", kept=224 / 256),
    ),
    "yolo": Recipe(resizing=Resizing(mode="letterbox")),
    "caffe": Recipe(formula=PixelFormula(pixel_scale=1.0, mean=CAFFE_MEAN, bgr=True)),
    "raw": Recipe(formula=PixelFormula(pixel_scale=1.0)),
}


def in_bgr(formula: PixelFormula) -> PixelFormula:
    """With blue first. Each colour keeps its own mean and std."""
    if formula.bgr:
        return formula
    mean, std = ((*each[2::-1], *each[3:]) for each in (formula.mean, formula.std))
    return replace(formula, mean=mean, std=std, bgr=True)
