"""The interface that a finished model or engine has beside its original."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtq.errors import InputError
from trtq.graph.interface import Interface, RawImage
from trtq.graph.signature import TensorSpec
from trtq.graph.source import ModelSource, metadata_of
from trtq.options import DataOptions
from trtq.passes.lower.interface import METADATA_KEY
from trtq.samples import pixels
from trtq.samples.preprocessing import stated_formula
from trtq.store import codec
from trtq.store.report_file import read_report, report_beside


def found_interface(
    source: ModelSource,
    other: ModelSource | Path,
    specs: Sequence[TensorSpec],
    options: DataOptions,
) -> Interface:
    """`specs` are the inputs and outputs of `other`. Flags give what it does not record."""
    theirs = {spec.name: spec for spec in specs}
    label = str(other) if isinstance(other, Path) else other.name
    images = []
    for spec in (spec for spec in source.inputs if _takes_pixels(spec, theirs[spec.name])):
        image = pixels.as_image(spec, is_surely_one=True)
        if image is None or not _could_be_same(
            image.pixel_shape(spec.shape or ()), theirs[spec.name]
        ):
            raise InputError(
                f"input {spec.name!r} is {theirs[spec.name]} in {label}, and {spec} in "
                f"{source.name}. Compare a model with its own original."
            )
        formula = stated_formula(options, spec)
        for recorded in (each for each in _recorded(other) if each.name == spec.name):
            pixels.require_same_formula(options, recorded.formula, label)
            formula = recorded.formula
        images.append(pixels.with_formula(image, formula, spec))
    fp16 = (
        spec.name
        for spec in (*source.inputs, *source.outputs)
        if spec.dtype == np.float32 and theirs[spec.name].dtype == np.float16
    )
    return Interface(raw_images=tuple(images), fp16=tuple(dict.fromkeys(fp16)))


def built_in_images(source: ModelSource, options: DataOptions) -> tuple[RawImage, ...]:
    """The inputs of trtq's own output that take pixels already, each with the formula that is
    inside the model. Refuses flags that contradict it."""
    as_pixels = {spec.name: spec for spec in source.inputs if spec.dtype == np.uint8}
    images = []
    for image in _recorded(source):
        spec = as_pixels.get(image.name)  # another tool may have changed the model since
        if spec is not None and len(spec.shape or ()) == len(image.layout):
            pixels.require_same_formula(options, image.formula, source.name)
            images.append(replace(image, model_layout=image.layout))
    return tuple(images)


def _takes_pixels(own: TensorSpec, theirs: TensorSpec) -> bool:
    if theirs.dtype != np.uint8:
        return False
    return own.dtype != np.uint8 or not _could_be_same(own.shape, theirs)


def _could_be_same(shape: Sequence[int | str] | None, spec: TensorSpec) -> bool:
    if shape is None or spec.shape is None:
        return True
    sizes = zip(shape, spec.shape, strict=False)
    fits = all(a == b or isinstance(a, str) or isinstance(b, str) for a, b in sizes)
    return fits and len(shape) == len(spec.shape)


def _recorded(other: ModelSource | Path) -> Sequence[RawImage]:
    """In a model's metadata, or in the report beside an engine."""
    if isinstance(other, Path):
        report = read_report(report_beside(other))
        return report.interface.raw_images if report else ()
    try:
        data = json.loads(metadata_of(other).get(METADATA_KEY, "[]"))
        return codec.from_data(list[RawImage], data)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{other.name}: its metadata {METADATA_KEY} is damaged: {error}. Write it again from "
            "the original model."
        ) from None
