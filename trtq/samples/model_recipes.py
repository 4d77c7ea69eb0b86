"""What a model says of its own image preprocessing: in its metadata, or in files beside it."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trtq.errors import InputError
from trtq.graph.interface import BYTE_SCALE, PixelFormula
from trtq.options.shapes import MAX_SIZE
from trtq.samples import processors
from trtq.samples.recipes import PRESETS, Recipe, Resizing

METADATA_KEY = "trtq.preprocess"
_OWN_KEYS = (
    *("pixel_scale", "mean", "std", "bgr", "size"),
    *("resize", "crop_fraction", "interpolation", "pad_value"),
)
_STEPS = ("do_resize", "do_rescale", "do_normalize")
_UNKNOWN_STEPS = (
    *("do_thumbnail", "do_align_long_axis", "do_crop_margin", "do_image_splitting"),
    *("crop_to_patches", "keep_aspect_ratio", "pad_size"),
)
_TIMM_MODES = {"center": "crop", "squash": "stretch", "border": "letterbox"}
_CONVNEXT_STRETCHES_FROM = 384


def recipe_in_metadata(metadata: Mapping[str, str]) -> Recipe | None:
    if METADATA_KEY in metadata:
        with _understanding(f"the model's metadata {METADATA_KEY}"):
            return replace(_own(metadata[METADATA_KEY].strip()), origin="the model's metadata")
    if metadata.get("author") == "Ultralytics" or {"imgsz", "stride", "task"} <= metadata.keys():
        with _understanding("the model's Ultralytics metadata"):
            return _ultralytics(metadata)
    return None


def recipe_in_folders(folders: Sequence[Path]) -> Recipe | None:
    for folder in folders:
        for name in processors.PROCESSOR_CONFIGS:
            settings = processors.read_settings(folder / name)
            with _understanding(str(folder / name)):
                settings = settings.get("image_processor", settings)
                if {*_STEPS, "image_mean", "image_processor_type"} & settings.keys():
                    return replace(_transformers(_completed(settings, folder)), origin=name)
        settings = processors.read_settings(folder / "config.json")
        with _understanding(str(folder / "config.json")):
            settings = settings.get("pretrained_cfg", settings)
            if {"input_size", "mean", "std"} <= settings.keys():
                return _timm(settings)
    return None


@contextlib.contextmanager
def _understanding(place: str) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"it has an unknown or missing {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"the preprocessing in {place} is not understood: {cause}. Mend it, or state the "
            "preprocessing with --preprocess."
        ) from None


def _own(text: str) -> Recipe:
    """A preset's name, or a JSON object."""
    if not text.startswith("{"):
        return PRESETS[text]
    settings = json.loads(text)
    for key in settings.keys() - _OWN_KEYS:
        raise ValueError(f"{key!r} is not one of {', '.join(_OWN_KEYS)}")
    formula = PixelFormula(
        pixel_scale=float(settings.get("pixel_scale", BYTE_SCALE)),
        mean=_numbers(settings.get("mean", 0)),
        std=_numbers(settings.get("std", 1)),
        bgr=bool(settings.get("bgr")),
    )
    resizing = Resizing(
        mode=settings.get("resize", "crop" if "crop_fraction" in settings else "stretch"),
        kept=settings.get("crop_fraction"),
        interpolation=_interpolation(settings.get("interpolation")),
        pad_value=settings.get("pad_value", Resizing.pad_value),
    )
    size = _size(settings["size"]) if "size" in settings else None
    return Recipe(formula=formula, resizing=resizing, size=size)


def _ultralytics(metadata: Mapping[str, str]) -> Recipe:
    resizing = Resizing(mode="letterbox")
    if metadata.get("task") == "classify":
        resizing = Resizing(mode="crop", kept=1.0)
    elif re.search("rt-?detr", metadata.get("description", ""), re.IGNORECASE):
        resizing = Resizing()
    sizes = re.findall(r"\d+", metadata.get("imgsz", ""))
    size = _size(list(map(int, sizes))) if sizes else None
    return Recipe(resizing=resizing, size=size, origin="Ultralytics' metadata")


def _timm(settings: Mapping[str, Any]) -> Recipe:
    formula = PixelFormula(mean=_numbers(settings["mean"]), std=_numbers(settings["std"]))
    mode = _TIMM_MODES[settings.get("crop_mode") or "center"]
    resizing = Resizing(
        mode=mode,
        kept=settings.get("crop_pct") or 224 / 256,
        interpolation=_interpolation(settings.get("interpolation")),
        pad_value=float(np.clip(np.mean(formula.mean), 0, 1) * 255),
    )
    size = _size(settings["input_size"][-2:])
    return Recipe(formula=formula, resizing=resizing, size=size, origin="timm's config.json")


def _completed(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """What a file leaves out is a default of the class that it names."""
    config = processors.read_settings(folder / "config.json")
    keys = {"image_processor_type", "feature_extractor_type"}
    names_a_class = bool(keys & settings.keys()) or "model_type" in config
    needed = {*_STEPS, *(("image_mean", "image_std") if settings.get("do_normalize") else ())}
    is_whole = needed <= settings.keys() and isinstance(settings.get("size"), dict)
    if is_whole or not names_a_class:
        return settings
    processor = processors.load("AutoImageProcessor", folder, "image processor")
    return {"do_normalize": False, **processor.to_dict()}  # a class may have no such step


def _transformers(settings: Mapping[str, Any]) -> Recipe:
    resizing, size = _transformers_resizing(settings)
    unknown = [step for step in _UNKNOWN_STEPS if settings.get(step)]
    if settings.get("do_pad") and resizing.edges is None:  # else only a batch is padded
        unknown.append("do_pad")
    if settings.get("do_resize", True) and settings.get("size") and not (size or resizing.edges):
        unknown.append("size")
    return Recipe(
        formula=_transformers_formula(settings),
        resizing=resizing,
        size=size,
        unknown_step=next(iter(unknown), ""),
    )


def _transformers_formula(settings: Mapping[str, Any]) -> PixelFormula:
    scale, mean, std = 1.0, np.zeros(1), np.ones(1)
    if settings.get("do_rescale", True):
        scale = float(settings.get("rescale_factor") or BYTE_SCALE)
        scale = BYTE_SCALE if np.isclose(scale, BYTE_SCALE, rtol=1e-5, atol=0) else scale
    if settings.get("do_normalize", "image_mean" in settings):
        mean, std = np.array(settings["image_mean"], float), np.array(settings["image_std"], float)
    if settings.get("do_rescale", True) and settings.get("rescale_offset"):
        mean = mean + 1
    if settings.get("include_top"):  # EfficientNet divides a second time
        std = std * np.array(settings["image_std"], float)
    bgr = bool(settings.get("do_flip_channel_order"))
    return PixelFormula(pixel_scale=scale, mean=_numbers(mean), std=_numbers(std), bgr=bgr)


def _transformers_resizing(settings: Mapping[str, Any]) -> tuple[Resizing, tuple[int, int] | None]:
    plain = Resizing(interpolation=_interpolation(settings.get("resample")))
    size = settings.get("size") if settings.get("do_resize", True) else None
    crop = settings.get("crop_size") if settings.get("do_center_crop") else None
    crop, kept = _size(crop) if crop else None, settings.get("crop_pct")
    kind = str(settings.get("image_processor_type"))
    if not size:
        return (replace(plain, mode="crop", kept=1.0), crop) if crop else (plain, None)
    if isinstance(size, int) and (crop or kept):
        size = {"shortest_edge": size}
    if not isinstance(size, dict) or size.get("height"):
        whole = _size(size)
        return replace(plain, kept=crop[0] / whole[0] if crop else None), crop or whole
    if not (side := size.get("shortest_edge")):
        return plain, None
    if kind.startswith("Levit"):
        kept = 224 / 256
    if crop:
        return replace(plain, mode="crop", kept=min(crop) / int(side / (kept or 1))), crop
    if not kept:
        return replace(plain, edges=(side, size.get("longest_edge") or MAX_SIZE)), None
    if side >= _CONVNEXT_STRETCHES_FROM:
        return plain, _size(side)
    return replace(plain, mode="crop", kept=kept), _size(side)


def _numbers(values: Any) -> tuple[float, ...]:
    return tuple(np.array(values, float).ravel().tolist())


def _size(value: Any) -> tuple[int, int]:
    sizes = (value["height"], value["width"]) if isinstance(value, dict) else np.ravel(value)
    if not 0 < len(sizes) <= 2 or min(sizes) < 1:
        raise ValueError(f"{value} is no size")
    return int(sizes[0]), int(sizes[-1])


def _interpolation(value: Any) -> Image.Resampling:
    """By Pillow's number or name."""
    if value is None:
        return Image.Resampling.BILINEAR
    return Image.Resampling[value.upper()] if isinstance(value, str) else Image.Resampling(value)
