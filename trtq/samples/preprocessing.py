"""Which recipe images get: that of the flags, or else the model's own. None is ever assumed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from trtq.errors import InputError, MachineError
from trtq.graph.interface import BYTE_SCALE, PixelFormula
from trtq.graph.signature import TensorSpec
from trtq.graph.source import ModelSource, metadata_of
from trtq.options import DataOptions, given_flags, is_given
from trtq.samples.matching import is_float
from trtq.samples.model_recipes import recipe_in_folders, recipe_in_metadata
from trtq.samples.processors import folders_to_search
from trtq.samples.recipes import (
    CAFFE_MEAN,
    IMAGENET_MEAN,
    IMAGENET_STD,
    PRESETS,
    Recipe,
    Resizing,
    in_bgr,
)
from trtq.system.progress import warn

FORMULA_OPTIONS = ("pixel_scale", "mean", "std", "bgr")
_NUMBERS = FORMULA_OPTIONS[:3]
_NEAR = (
    0.015  # of the largest: Caffe's means are written as 104, 117, 123 or as 103.9, 116.8, 123.7
)


def choose_recipe(options: DataOptions, spec: TensorSpec, model: ModelSource | None) -> Recipe:
    """For image files that feed `spec`."""
    recipe = known_recipe(options, spec, model)
    if recipe is None and options.resize != "letterbox":  # which is YOLO's, and so is pixel / 255
        raise InputError(
            f"nothing says how input {spec.name!r} wants its pixels, and a wrong guess gives an "
            "engine that measures well and is wrong. Add --preprocess unit (pixel / 255), signed "
            "(-1 to 1), imagenet (torchvision's mean, std and crop), yolo (unit, letterboxed), "
            "caffe (BGR less its mean) or raw (0 to 255), or the folder or hub id of the model's "
            "processor. Choose what your inference code does to an image before it runs the model."
        )
    recipe = recipe or Recipe(formula=stated_formula(options, spec))
    resizing = Resizing(mode=options.resize) if options.resize else recipe.resizing
    if recipe.unknown_step and not options.resize:
        raise InputError(
            f"trtq does not resize as {recipe.unknown_step!r} in {recipe.origin} asks. Choose the "
            "nearest --resize, or make the arrays in a .py with load_data()."
        )
    if options.pad_value is not None:
        resizing = replace(resizing, pad_value=options.pad_value)
    return replace(recipe, resizing=resizing)


def known_recipe(
    options: DataOptions, spec: TensorSpec, model: ModelSource | None
) -> Recipe | None:
    """With the flags' formula, and before those that resize. None if nothing gives a formula."""
    if options.preprocess is not None:
        recipe = _named_recipe(options)
        applies = options.preprocess in PRESETS or is_float(spec.dtype)
        formula = recipe.formula if applies else PRESETS["raw"].formula
        return replace(recipe, formula=_overruled(formula, options))
    stated = stated_formula(options, spec)
    if is_float(spec.dtype) and not given_flags(options, *_NUMBERS):
        own = _own_recipe(model)
        return replace(own, formula=_overruled(own.formula, options)) if own else None
    try:
        own = _own_recipe(model)
    except (InputError, MachineError) as error:
        warn(f"the model's own preprocessing is left aside: {error}")
        own = None
    if own and is_float(spec.dtype) and not _are_alike(own.formula, stated):
        warn(
            f"the flags give {stated.colours(3)} and {stated}, but {own.origin} has "
            f"{own.formula.colours(3)} and {own.formula}. The flags are used. Drop "
            f"{' and '.join(given_flags(options, *FORMULA_OPTIONS))} to follow the model."
        )
        own = None
    return replace(own, formula=stated) if own and not own.unknown_step else Recipe(formula=stated)


def stated_formula(options: DataOptions, spec: TensorSpec) -> PixelFormula:
    """What the flags alone mean for `spec`."""
    usual_scale = BYTE_SCALE if is_float(spec.dtype) else 1.0
    return replace(PixelFormula(pixel_scale=usual_scale), **stated_parts(options))


def stated_parts(options: DataOptions) -> dict[str, Any]:
    """The fields of a formula that the flags give. --preprocess gives them all."""
    if options.preprocess is not None:
        return asdict(_overruled(_named_recipe(options).formula, options))
    return _single_flags(options)


def _single_flags(options: DataOptions) -> dict[str, Any]:
    return {name: getattr(options, name) for name in FORMULA_OPTIONS if is_given(options, name)}


def _overruled(formula: PixelFormula, options: DataOptions) -> PixelFormula:
    return replace(in_bgr(formula) if options.bgr else formula, **_single_flags(options))


def _named_recipe(options: DataOptions) -> Recipe:
    name = options.preprocess
    if isinstance(name, str) and name in PRESETS:
        return replace(PRESETS[name], origin=f"--preprocess {name}")
    if recipe := recipe_in_folders(folders_to_search(options, None)):
        return recipe
    raise InputError(
        f"--preprocess {name} has no preprocessor_config.json for images, and no config.json of "
        f"timm's. Give one that has, or one of {', '.join(PRESETS)}."
    )


def _own_recipe(model: ModelSource | None) -> Recipe | None:
    """What is inside the model comes first: a folder may hold the files of another."""
    if model is None:
        return None
    return recipe_in_metadata(metadata_of(model)) or recipe_in_folders(model.folders)


def _are_alike(one: PixelFormula, other: PixelFormula) -> bool:
    """Whether black and white come out the same."""
    if len({len(each) for x in (one, other) for each in (x.mean, x.std)} - {1}) > 1:
        return False
    ends = [(np.array([[0], [255]]) * x.pixel_scale - x.mean) / x.std for x in (one, other)]
    return one.bgr == other.bgr and bool(np.allclose(ends[0], ends[1], rtol=1e-3, atol=1e-3))


def doubts(recipe: Recipe, options: DataOptions) -> Iterator[str]:
    """Warnings of flags that are plainly mistaken."""
    formula = recipe.formula
    white = 255 * abs(formula.pixel_scale)
    if options.pixel_scale is not None and options.pixel_scale > 100 and white != 65535:
        yield (
            f"--pixel-scale multiplies, so pixels reach {white:,.0f}. To divide, write "
            f"--pixel-scale 1/{options.pixel_scale:g}."
        )
    for name in ("mean", "std"):
        if max(getattr(options, name) or (0,)) > white + 1:
            yield (
                f"--{name} is larger than any scaled pixel. If it is meant for pixels of 0 to 255, "
                "add --pixel-scale 1."
            )
            break
    if white == 255 and 0 < max(formula.mean) <= 1 and max(formula.std) < 1:
        yield "the mean and the std suit pixels of 0 to 1, and --pixel-scale 1 leaves 0 to 255."
    if formula.bgr and _is_near(options.mean, IMAGENET_MEAN):
        yield (
            "--mean has ImageNet's means with red first, and with --bgr blue is first. Reverse "
            "--mean and --std, or drop --bgr."
        )
    if not formula.bgr and _is_near(options.mean, CAFFE_MEAN):
        yield "--mean has ImageNet's means with blue first. Add --bgr, or reverse it."
    if _is_near(options.mean, IMAGENET_STD) and _is_near(options.std, IMAGENET_MEAN):
        yield "--mean has ImageNet's std, and --std its mean. Swap them."
    if options.pad_value is not None and recipe.resizing.mode != "letterbox":
        yield "--pad-value has no effect without --resize letterbox."


def _is_near(given: Sequence[float] | None, known: Sequence[float]) -> bool:
    """For pixels of 0 to 1, or of 0 to 255."""
    if given is None or len(given) != len(known):
        return False
    scaled = (np.array(known) * factor for factor in (1, 255, BYTE_SCALE))
    return any(np.abs(each - given).max() <= _NEAR * each.max() for each in scaled)
