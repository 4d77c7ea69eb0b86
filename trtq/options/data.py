"""Options that turn samples into feeds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtq.errors import InputError
from trtq.graph.signature import Shape
from trtq.options import option_types as types
from trtq.options.declaring import Affects, Group, Validated, option
from trtq.options.option_types import BOOLEAN, SHAPES, number, one_of
from trtq.options.shapes import SHAPE_FIELDS, Dims, ProfileFlags, each_profile

DATA_HELP = (
    "samples: a folder of images, sound or arrays, texts in a .txt or .jsonl, a .npz, a .npy, a "
    ".txt list of files, Polygraphy's inputs .json, or a .py with load_data()"
)


@dataclass(frozen=True, kw_only=True)
class DataOptions(Validated):
    """How samples become feeds."""

    samples: int | None = option(
        None, number(int, 1), Group.SAMPLES, "use only N samples, spread over the data", "N"
    )
    preprocess: str | Path | None = option(
        None,
        types.PREPROCESS,
        Group.SAMPLES,
        f"how files become inputs: for images {', '.join(types.PRESET_NAMES)}; or the folder or "
        "hub id with the model's tokenizer or processor (default: what the model brings)",
        "NAME",
    )
    labels: str | Path | None = option(
        None,
        types.LABELS,
        Group.SAMPLES,
        "also score both models against labels: a CSV of file and class, a list of classes, a "
        "COCO JSON, or the word folders",
        "FILE",
    )
    pixel_scale: float | None = option(
        None,
        number(float, parse=types.parse_fraction),
        Group.IMAGES,
        "multiplies each pixel (default: 1/255; 1 for an integer input)",
        "X",
    )
    mean: tuple[float, ...] | None = option(
        None, types.CHANNELS, Group.IMAGES, "one number, or one per channel (default: 0)", "R,G,B"
    )
    std: tuple[float, ...] | None = option(
        None, types.CHANNELS, Group.IMAGES, "one number, or one per channel (default: 1)", "R,G,B"
    )
    bgr: bool = option(
        False, BOOLEAN, Group.IMAGES, "BGR, not RGB; the mean and the std are then BGR too"
    )
    size: tuple[int, int] | None = option(
        None,
        types.SIZE,
        Group.IMAGES,
        "the image size, for a dynamic input (default: the opt, the model's or the first image's)",
        "HxW",
    )
    resize: str | None = option(
        None,
        one_of("stretch", "crop", "letterbox"),
        Group.IMAGES,
        "how images get their size (default: as the preprocessing does, else stretch)",
    )
    pad_value: float | None = option(
        None, number(float, 0, 255), Group.IMAGES, "letterboxing's padding (default: 114)", "PIXEL"
    )
    shapes: Mapping[str, Shape] | None = option(
        None, SHAPES, Group.SHAPES, "one shape for min, opt and max", "SPEC"
    )
    min_shapes: Mapping[str, Shape] | None = option(
        None, SHAPES, Group.SHAPES, "the smallest shapes", "SPEC", aliases=("--minShapes",)
    )
    opt_shapes: Mapping[str, Shape] | None = option(
        None, SHAPES, Group.SHAPES, "the usual shapes", "SPEC", aliases=("--optShapes",)
    )
    max_shapes: Mapping[str, Shape] | None = option(
        None, SHAPES, Group.SHAPES, "the largest shapes", "SPEC", aliases=("--maxShapes",)
    )
    dims: tuple[Dims, ...] = option(
        (),
        types.DIMS,
        Group.SHAPES,
        "sizes by dimension name, as in batch=1:4:8,seq=128; each repeat is another profile",
        "NAME=MIN:OPT:MAX",
    )
    profile: tuple[ProfileFlags, ...] = option(
        (), types.PROFILES, Group.SHAPES, "the shape flags that follow are those of profile N", "N"
    )
    freeze: Mapping[str, Any] | None = option(
        None,
        types.FROZEN,
        Group.USE,
        "make an input a constant, and drop the branches that this rules out",
        "NAME=VALUE",
    )
    feedback: tuple[str, ...] = option(
        (),
        types.FEEDBACK,
        Group.USE,
        "an output that is the next run's input; samples then count in their files' order",
        "OUT=IN",
    )
    custom_ops: tuple[Path | Mapping[str, Callable[..., Any]], ...] = option(
        (),
        types.CUSTOM_OPS,
        Group.USE,
        "run a plugin's operator while calibrating: a Python file with a function of its name, or "
        "a custom-op library of ONNX Runtime",
        "FILE.py|LIB.so",
        affects=Affects.PLAN,
    )
    device: str = option(
        "cpu",
        one_of("cpu", "cuda", parse=types.parse_device),
        Group.SAMPLES,
        "where ONNX Runtime runs the model (default: cpu)",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 in (self.std or ()):
            raise InputError("--std divides the pixels, so it cannot be 0.")
        self.asked_profiles()  # refuses a name that is given twice

    def asked_profiles(self) -> tuple[ProfileFlags, ...]:
        """At least one, which may be empty."""
        common: dict[str, Any] = {name: getattr(self, name) or {} for name in SHAPE_FIELDS}
        return each_profile(ProfileFlags(**common), self.dims, self.profile)

    @property
    def wanted_shapes(self) -> dict[str, Shape]:
        """The opt shape of each input that a flag gives one for."""
        return {**(self.shapes or {}), **(self.opt_shapes or {})}
