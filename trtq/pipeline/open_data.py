"""Samples as the model is used: with inputs that are frozen, and outputs that are fed back."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from trtq.accuracy.evaluate.simulation import simulation
from trtq.accuracy.evaluate.streaming import streamed_samples
from trtq.errors import InputError
from trtq.graph.ir import Graph
from trtq.graph.signature import Feed
from trtq.options import DataOptions
from trtq.ort.blame import blaming_the_model
from trtq.ort.plugins import ending_at, past_plugins, runnable_part
from trtq.ort.runtime import RunError
from trtq.ort.session import Session
from trtq.pipeline.found_interface import built_in_images
from trtq.pipeline.model import Model
from trtq.samples.feedback import as_flags, likely_pairs, pair_up
from trtq.samples.interaction import rows_interact
from trtq.samples.loading import open_samples
from trtq.samples.store import Samples
from trtq.system.progress import warn

_MAKE_LISTS = ("NonMaxSuppression", "NonZero")


@contextlib.contextmanager
def open_data(
    data: object, model: Model, options: DataOptions, *, for_pixels: bool = False
) -> Iterator[Samples]:
    source = model.source
    reading = options
    for image in built_in_images(source, options):  # only the order of colours is left to do
        reading = replace(reading, pixel_scale=1, mean=(0,), std=(1,), bgr=image.formula.bgr)
        for_pixels = True
    float_model = _FloatModel(model, options.device)
    with open_samples(
        data,
        source.inputs,
        reading,
        frozen=source.frozen,
        for_pixels=for_pixels,
        model=source,
        run_model=float_model.run,
        rows_interact=float_model.rows_interact,
    ) as given:
        float_model.close()
        for warning in given.warnings:
            warn(warning)
        with as_used(model, given, options) as samples:
            yield samples


class _FloatModel:
    """Runs the model for the readers that need it, and loads it only then."""

    def __init__(self, model: Model, device: str) -> None:
        self._model, self._device = model, device
        self._session: Session | None = None

    def run(self, feed: Feed) -> Feed:
        graph = self._model.standard
        with blaming_the_model(feed):
            if self._session is None:
                for cause in past_plugins(graph).values():
                    raise InputError(f"the decoder needs {cause}. Supply it with --custom-ops.")
                self._session = _session(self._model, graph.clone(), self._device)
            return self._session(feed)

    def rows_interact(self, rows: Sequence[Feed]) -> bool:
        """A list of detections has no place for each row, so it would look mixed."""
        graph, inputs = self._model.standard, self._model.source.inputs
        if any(node.op in _MAKE_LISTS for node in graph.nodes):
            return False
        try:
            session = Session(runnable_part(graph).clone(), self._device, once=True)
        except InputError:  # calibration will say why
            return False

        def run(feed: Feed) -> Feed | None:
            with contextlib.suppress(RunError):
                return session(feed)
            return None

        joined = [x.name for x in inputs if x.shape is None or isinstance((*x.shape, 1)[0], str)]
        return rows_interact(run, rows, joined)

    def close(self) -> None:
        self._session = None


def _session(model: Model, graph: Graph, device: str) -> Session:
    return simulation(graph, device) if model.is_quantized else Session(graph, device, fuse=True)


def as_used(model: Model, samples: Samples, options: DataOptions) -> Samples:
    """With --feedback, a copy of `samples` with the model's own states, unless they have those."""
    source = model.source
    if not options.feedback or samples.stream:
        return samples
    pairs = pair_up(options.feedback, source.inputs, source.outputs)
    graph = ending_at(model.standard, pairs)
    for cause in past_plugins(graph).values():
        raise InputError(f"--feedback: the state comes from {cause}. Supply it with --custom-ops.")
    with blaming_the_model(samples[0]):
        session = _session(model, graph, options.device)
    return streamed_samples(samples, session, pairs)


def advice_on_use(model: Model, samples: Samples, options: DataOptions) -> list[str]:
    """Warn of the flags that seem to be missing. Returns those warnings that quote no sample."""
    for name, value in _constant_inputs(samples).items():
        warn(
            f"input {name!r} is {value} in every sample. If it always is, --freeze {name}={value} "
            "removes it, and any branch that it rules out."
        )
    pairs = {} if samples.stream else likely_pairs(model.source.inputs, model.source.outputs)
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
