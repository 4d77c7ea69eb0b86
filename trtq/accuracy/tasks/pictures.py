"""Samples and results as small pictures, for the HTML report."""

from __future__ import annotations

import io
from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageDraw

from trtq.graph.signature import Array, Feed
from trtq.results import Picture

_LONGEST_SIDE = 320
_PALETTE = np.array(
    [(230, 25, 75), (60, 180, 75), (0, 130, 200), (245, 130, 48), (145, 30, 180), (70, 240, 240)],
    np.uint8,
)


def as_image(values: Array, low: float | None = None, high: float | None = None) -> Image.Image:
    """`values` have their channels first or last. `low` becomes black and `high` white."""
    values = np.nan_to_num(values.astype(np.float32))
    values = np.moveaxis(values, 0, -1) if values.shape[0] <= values.shape[-1] else values
    values = values[..., :3] if values.shape[-1] >= 3 else values[..., :1].repeat(3, -1)
    low, high = values.min() if low is None else low, values.max() if high is None else high
    pixels = np.clip((values - low) / ((high - low) or 1) * 255, 0, 255).astype(np.uint8)
    return _fitted(Image.fromarray(pixels))


def image_input(feed: Feed) -> Array | None:
    images = (x for x in feed.values() if x.ndim == 4 and min(x.shape[1::2]) <= 4 < x.shape[2])
    return next(images, None)


def input_image(feed: Feed, row: int) -> Image.Image | None:
    images = image_input(feed)
    return None if images is None else as_image(images[min(row, len(images) - 1)])


def input_picture(feed: Feed, row: int) -> tuple[Picture, ...]:
    image = input_image(feed, row)
    return (picture("Input", image),) if image else ()


def with_regions(image: Image.Image | None, classes: Array) -> Image.Image:
    """Class 0 is the background. Of a volume, the middle slice is shown."""
    while classes.ndim > 2:
        classes = classes[len(classes) // 2]
    classes = classes.astype(np.int64)
    colours = Image.fromarray(_PALETTE[(classes - 1) % len(_PALETTE)])
    opacity = Image.fromarray(np.where(classes > 0, 140, 0).astype(np.uint8))
    result = image.copy() if image else _fitted(Image.new("RGB", colours.size))
    colours, opacity = (x.resize(result.size, Image.Resampling.NEAREST) for x in (colours, opacity))
    result.paste(colours, mask=opacity)
    return result


def with_boxes(image: Image.Image | None, boxes: Iterable[tuple[Array, int, str]]) -> Image.Image:
    """Each box as its corners from 0 to 1, its class and its label."""
    result = image.copy() if image else Image.new("RGB", (_LONGEST_SIDE, _LONGEST_SIDE))
    draw = ImageDraw.Draw(result)
    for corners, number, label in boxes:
        points = np.sort(np.clip(corners, 0, 1).reshape(2, 2) * result.size, axis=0)
        colour = tuple(_PALETTE[number % len(_PALETTE)].tolist())
        draw.rectangle(points.ravel().tolist(), outline=colour, width=2)
        draw.text(tuple(points[0] + 3), label, fill="white", stroke_width=1, stroke_fill="black")
    return result


def picture(title: str, image: Image.Image) -> Picture:
    content = io.BytesIO()
    image.save(content, "JPEG", quality=88)
    return Picture(title=title, jpeg=content.getvalue())


def _fitted(image: Image.Image) -> Image.Image:
    factor = _LONGEST_SIDE / max(image.size)
    size = max(round(image.width * factor), 1), max(round(image.height * factor), 1)
    return image.resize(size, Image.Resampling.NEAREST if factor > 2 else Image.Resampling.LANCZOS)
