"""How the inputs and outputs of a written model or an engine differ from the user's model's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from trtq.graph.signature import Profile, ShapeRange, TensorSpec

BYTE_SCALE = 1 / 255
_COLOURS = {1: "grey", 3: "RGB", 4: "RGBA"}
SizeT = TypeVar("SizeT")


@dataclass(frozen=True, kw_only=True)
class PixelFormula:
    """`(pixel * pixel_scale - mean) / std`. `bgr` says which colour is first, and moves nothing."""

    pixel_scale: float = BYTE_SCALE
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False

    def __post_init__(self) -> None:
        """A stored one may have been edited."""
        is_finite = all(map(math.isfinite, (self.pixel_scale, *self.mean, *self.std)))
        if not is_finite or not self.mean or not self.std or 0 in self.std:
            raise ValueError("the preprocessing needs finite numbers, and a std that is not 0")

    def colours(self, channels: int) -> str:
        return _COLOURS[channels].replace("RGB", "BGR" if self.bgr else "RGB")

    def __str__(self) -> str:
        usual = {BYTE_SCALE: "pixel / 255", 1.0: "pixel"}
        text = usual.get(self.pixel_scale, f"pixel * {self.pixel_scale:g}")
        if any(self.mean):
            text = f"({text} - {_listed(self.mean)})"
        if set(self.std) != {1}:
            text += f" / {_listed(self.std)}"
        return text


def _listed(values: Sequence[float]) -> str:
    text = ", ".join(f"{value:g}" for value in values)
    return text if len(values) == 1 else f"[{text}]"


@dataclass(frozen=True, kw_only=True)
class RawImage:
    """An input that takes UINT8 pixels with the channels last, in the model's order of colours."""

    name: str
    model_layout: str  # NCHW, NHWC, CHW, HWC or NHW
    channels: int
    formula: PixelFormula = PixelFormula()

    def __post_init__(self) -> None:
        is_layout = self.model_layout in ("NCHW", "NHWC", "CHW", "HWC", "NHW")
        if not is_layout or self.channels not in _COLOURS:
            raise ValueError(f"{self.name!r} has no image's layout")

    @property
    def layout(self) -> str:
        return self.model_layout.replace("CHW", "HWC")

    @property
    def is_transposed(self) -> bool:
        return self.layout != self.model_layout

    @property
    def axes_from_model(self) -> list[int]:
        """The permutation from the model's layout to the pixels'."""
        return [self.model_layout.index(axis) for axis in self.layout]

    @property
    def axes_to_model(self) -> list[int]:
        return [self.layout.index(axis) for axis in self.model_layout]

    def pixel_shape(self, shape: Sequence[SizeT]) -> tuple[SizeT, ...]:
        return tuple(shape[axis] for axis in self.axes_from_model)

    def model_shape(self, shape: Sequence[SizeT]) -> tuple[SizeT, ...]:
        return tuple(shape[axis] for axis in self.axes_to_model)

    def __str__(self) -> str:
        colours = self.formula.colours(self.channels)
        return f"UINT8 {self.layout}, {colours}; the model gets {self.formula}"


@dataclass(frozen=True, kw_only=True)
class Interface:
    """Tensors keep their names. It is false where nothing differs."""

    raw_images: tuple[RawImage, ...] = ()
    fp16: tuple[str, ...] = ()  # inputs and outputs that are FP32 in the user's model

    def __bool__(self) -> bool:
        return bool(self.raw_images or self.fp16)

    def specs(self, specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        """The model's inputs or outputs, as the result has them."""
        import numpy as np  # the command line starts without it

        images, changed = {image.name: image for image in self.raw_images}, []
        for spec in specs:
            if spec.name in images and spec.shape:
                shape = images[spec.name].pixel_shape(spec.shape)
                changed.append(TensorSpec(spec.name, np.dtype(np.uint8), shape))
            elif spec.name in self.fp16:
                changed.append(replace(spec, dtype=np.dtype(np.float16)))
            else:
                changed.append(spec)
        return tuple(changed)

    def profiles(self, profiles: Sequence[Profile]) -> tuple[Profile, ...]:
        """The model's profiles, as the result has them."""
        changed = tuple(map(dict, profiles))
        for profile in changed:
            for image in self.raw_images:
                if image.name in profile:
                    profile[image.name] = ShapeRange(*map(image.pixel_shape, profile[image.name]))
        return changed
