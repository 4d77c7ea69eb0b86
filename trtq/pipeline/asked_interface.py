"""What --raw-images and --io ask for, checked before any long work."""

from __future__ import annotations

import fnmatch
from collections.abc import Mapping

import numpy as np

from trtq.errors import InputError
from trtq.graph.interface import Interface, PixelFormula, RawImage
from trtq.graph.signature import TensorSpec
from trtq.graph.source import ModelSource
from trtq.options import BuildOptions, DataOptions, QuantizeOptions, given_flags
from trtq.passes.lower.interface import require_replaceable
from trtq.pipeline.found_interface import built_in_images
from trtq.pipeline.model import Model
from trtq.samples import pixels
from trtq.samples.feedback import likely_pairs, pair_up
from trtq.samples.preprocessing import known_recipe, stated_formula, stated_parts
from trtq.samples.store import Samples
from trtq.store.cache import Cached, Origin
from trtq.system.progress import warn


def check_interface_flags(options: DataOptions) -> None:
    if not isinstance(options, BuildOptions):
        return
    for flag in given_flags(options, "raw_images", "io") if options.implicit else ():
        raise InputError(
            f"{flag} does not work with --implicit, whose calibrator and text cache go by the "
            "model's own inputs. Drop one of them."
        )
    if options.raw_images and options.ultralytics:
        raise InputError("Ultralytics' loader feeds floats in NCHW. Drop --raw-images.")


def asked_interface(
    model: Model,
    options: QuantizeOptions,
    origin: Origin | None,
    samples: Samples | None,
    cached: Cached | None,
) -> Interface:
    """`origin` is that of `samples`, or without them that of `cached` if it is used."""
    source, images = model.source, list(built_in_images(model.source, options))
    fed_back = pair_up(options.feedback, source.inputs, source.outputs)
    fed_back |= origin.feedback if origin else {}
    if options.raw_images and not images:
        specs = {spec.name: spec for spec in source.inputs}
        for image in _images(source, origin, fed_back):
            require_replaceable(model.standard, image)
            spec = specs[image.name]
            if samples is not None and origin is not None:
                images.append(
                    _by_the_samples(image, spec, source, options, samples, origin.formula)
                )
            else:
                used = cached if origin else None
                images.append(_without_samples(image, spec, source, options, used))
    fp16 = _fp16_tensors(source, options, [image.name for image in images])
    for output, name in fed_back.items():
        if _is_fp32_pair(source, output, name) and (output in fp16) != (name in fp16):
            raise InputError(
                f"output {output!r} is fed back to input {name!r}, so both must be FP16, or "
                "neither. Ask for both."
            )
    return Interface(raw_images=tuple(images), fp16=fp16)


def state_pairs(
    source: ModelSource, options: QuantizeOptions, origin: Origin | None
) -> dict[str, str]:
    """The input that each output feeds, or seems to."""
    stated = pair_up(options.feedback, source.inputs, source.outputs)
    return (
        stated or (origin.feedback if origin else {}) or likely_pairs(source.inputs, source.outputs)
    )


def _is_fp32_pair(source: ModelSource, *names: str) -> bool:
    specs = (*source.inputs, *source.outputs)
    return all(spec.dtype == np.float32 for spec in specs if spec.name in names)


def _images(
    source: ModelSource, origin: Origin | None, fed_back: Mapping[str, str]
) -> list[RawImage]:
    inputs = source.inputs
    images = pixels.image_inputs(inputs, fed_back.values())
    if not images and origin and _had_image_files(origin) and inputs[0].dtype.kind == "f":
        grey = pixels.as_image(inputs[0], is_surely_one=True)  # since image files fed it
        images = [grey] if grey else []
    if not images:
        raise pixels.no_image_error(inputs)
    if len({image.channels for image in images}) > 1:
        names = " and ".join(repr(image.name) for image in images)
        raise InputError(f"--raw-images cannot tell which of {names} is the image. Drop the flag.")
    return images


def _had_image_files(origin: Origin) -> bool:
    return origin.preprocessing is not None and origin.preprocessed == "images"


def _by_the_samples(
    image: RawImage,
    spec: TensorSpec,
    source: ModelSource,
    options: QuantizeOptions,
    samples: Samples,
    earlier: PixelFormula | None,
) -> RawImage:
    """`earlier` is the formula that the cache has for these very samples."""
    if samples.account.formula is not None:
        return pixels.with_formula(image, samples.account.formula, spec)
    if earlier and not stated_parts(options):
        formula = earlier
    else:
        known = known_recipe(options, spec, source)
        formula = known.formula if known else stated_formula(options, spec)
    image = pixels.with_formula(image, formula, spec)
    pixels.check_samples(samples, image)
    return image


def _without_samples(
    image: RawImage,
    spec: TensorSpec,
    source: ModelSource,
    options: QuantizeOptions,
    cached: Cached | None,
) -> RawImage:
    """The cache's formula, the flags' or the model's. No default could be checked."""
    owner = f"the cache entry {cached.path}" if cached else ""
    if cached and cached.entry.origin.formula:
        pixels.require_same_formula(options, cached.entry.origin.formula, owner)
        return pixels.with_formula(image, cached.entry.origin.formula, spec)
    known = known_recipe(options, spec, source)
    image = pixels.with_formula(image, known.formula if known else PixelFormula(), spec)
    if spec.dtype == np.uint8:
        return image
    if known is None:
        cause = f"{owner} does not record it" if cached else "there are no samples to show it"
        raise InputError(
            f"--raw-images needs the preprocessing of input {image.name!r}, and {cause}. State it "
            f"{pixels.STATE_THE_FORMULA}."
        )
    if cached:
        pixels.check_peak(cached.entry.stats.peaks, image, owner)
    return image


def _fp16_tensors(source: ModelSource, options: QuantizeOptions, raw: list[str]) -> tuple[str, ...]:
    if options.io != "fp16":
        return ()
    specs = {spec.name: spec for spec in (*source.inputs, *source.outputs)}
    chosen = set() if options.io_tensors else set(specs)
    for pattern in options.io_tensors:
        matched = [pattern] if pattern in specs else fnmatch.filter(specs, pattern)
        if not matched:
            raise InputError(
                f"--io-tensors {pattern!r} matches no input or output. They are "
                f"{', '.join(list(specs)[:12])}."
            )
        chosen.update(matched)
    asked = [spec for name, spec in specs.items() if name in chosen and name not in raw]
    for spec in asked:
        if "float" in spec.dtype.name and spec.dtype not in (np.float32, np.float16):
            warn(f"--io fp16 changes only FP32 tensors, so {spec.name!r} stays {spec.dtype}.")
    return tuple(spec.name for spec in asked if spec.dtype == np.float32)
