"""Samples as the model is used: with inputs that are frozen, and outputs that are fed back."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trtq.accuracy.evaluate.simulation import simulation
from trtq.accuracy.evaluate.streaming import streamed_samples
from trtq.errors import InputError
from trtq.graph.signature import Feed
from trtq.options import DataOptions
from trtq.ort.blame import blaming_the_model
from trtq.ort.plugins import ending_at, past_plugins
from trtq.ort.session import Session
from trtq.pipeline.found_interface import built_in_images
from trtq.pipeline.model import Model
from trtq.samples import profile
from trtq.samples.feedback import as_flags, likely_pairs, pair_up
from trtq.samples.loading import open_samples
from trtq.samples.store import Samples
from trtq.system.progress import warn


@contextlib.contextmanager
def open_data(
    data: object, model: Model, options: DataOptions, *, for_pixels: bool = False
) -> Iterator[Samples]:
    source = model.source
    reading = profile.for_reading(options, source.inputs)
    for image in built_in_images(source, options):  # only the order of colours is left to do
        reading = replace(reading, pixel_scale=None, mean=None, std=None, bgr=image.formula.bgr)
        for_pixels = True
    with open_samples(
        data, source.inputs, reading, frozen=source.frozen, for_pixels=for_pixels
    ) as given:
        for warning in given.warnings:
            warn(warning)
        with as_used(model, given, options) as samples:
            yield samples


def as_used(model: Model, samples: Samples, options: DataOptions) -> Samples:
    """With --feedback, a copy of `samples` with the model's own states. Else `samples` itself."""
    source = model.source
    if not options.feedback:
        return samples
    pairs = pair_up(options.feedback, source.inputs, source.outputs)
    graph = ending_at(model.standard, pairs)
    for cause in past_plugins(graph).values():
        raise InputError(f"--feedback: the state comes from {cause}. Supply it with --custom-ops.")
    with blaming_the_model(samples[0]):
        if model.is_quantized:
            session = simulation(graph, options.device)
        else:
            session = Session(graph, options.device, fuse=True)
    return streamed_samples(samples, session, pairs)


def advice_on_use(model: Model, samples: Samples, options: DataOptions) -> list[str]:
    """Warn of the flags that seem to be missing. Returns those warnings that quote no sample."""
    for name, value in _constant_inputs(samples).items():
        warn(
            f"input {name!r} is {value} in every sample. If it always is, --freeze {name}={value} "
            "removes it, and any branch that it rules out."
        )
    pairs = {} if options.feedback else likely_pairs(model.source.inputs, model.source.outputs)
    if not pairs:
        return []
    output, name = next(iter(pairs.items()))
    advice = (
        f"output {output!r} looks like the next value of input {name!r}. If it is fed back, "
        f"errors add up, which this figure leaves out: add {as_flags(pairs)}"
    )
    warn(advice)
    return [advice]


def _constant_inputs(samples: Samples) -> dict[str, str]:
    """Those of one element, with their value as --freeze takes it."""
    names = [
        name
        for name, shapes in samples.shapes.items()
        if all(math.prod(shape) == 1 for shape in shapes)
    ]
    if samples.distinct < 2 or not names:
        return {}
    first: Feed = {name: samples[0][name] for name in names}
    for feed in samples:
        first = {name: value for name, value in first.items() if np.array_equal(feed[name], value)}
        if not first:
            break
    return {name: str(value.ravel()[0]).lower() for name, value in first.items()}
