"""With --raw-images, shape flags may be written in the model's layout or in the pixels'."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from trtq.errors import InputError
from trtq.graph.signature import Shape, TensorSpec
from trtq.options import DataOptions, QuantizeOptions, flag_of
from trtq.options.shapes import SHAPE_FIELDS, expand_patterns
from trtq.samples.pixels import image_inputs

_Options = TypeVar("_Options", bound=DataOptions)


def in_model_layout(options: _Options, inputs: Sequence[TensorSpec]) -> _Options:
    """`options`, with every shape in the model's layout."""
    if not (isinstance(options, QuantizeOptions) and options.raw_images):
        return options

    def restated(flags: object) -> dict[str, Any]:
        given = {field: getattr(flags, field) for field in SHAPE_FIELDS}
        return {field: _restated(each, inputs, field) for field, each in given.items() if each}

    sections = tuple(replace(section, **restated(section)) for section in options.profile)
    return replace(options, profile=sections, **restated(options))


def _restated(
    shapes: Mapping[str, Shape], inputs: Sequence[TensorSpec], field: str
) -> dict[str, Shape]:
    specs, result = {spec.name: spec for spec in inputs}, expand_patterns(shapes, inputs)
    for image in image_inputs(inputs):
        shape, spec = result.get(image.name, ()), specs[image.name]
        if len(shape) != len(image.layout):
            continue
        moved = image.model_shape(shape)
        if moved == shape or not spec.accepts(moved):
            continue
        if spec.accepts(shape):
            raise InputError(
                f"{flag_of(field)}: with --raw-images, {list(shape)} for {image.name!r} could be "
                f"{image.model_layout} or {image.layout}. Give the sizes by name, with --dims."
            )
        result[image.name] = moved
    return result
