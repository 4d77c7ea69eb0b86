"""`trtq compare`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

from trtq.accuracy.evaluate.adapters import adapted_engine, adapted_graph
from trtq.accuracy.evaluate.judge import Judge
from trtq.accuracy.evaluate.metrics import decibels
from trtq.accuracy.evaluate.sensitivity import layer_noise
from trtq.engine.tensorrt.run.engine import Engine
from trtq.errors import InputError
from trtq.graph.interface import Interface
from trtq.graph.layers import layer_macs
from trtq.graph.modules import modules_of
from trtq.graph.signature import TensorSpec
from trtq.graph.source import ModelSource, open_model
from trtq.graph.types import static_shapes
from trtq.options import DataOptions
from trtq.ort.runtime import RunError
from trtq.ort.session import Runner
from trtq.ort.survey import require_runnable, tensor_shapes
from trtq.passes.normalize.freeze import freeze
from trtq.passes.normalize.load import load_standard
from trtq.passes.requantize.strip import regularize
from trtq.passes.requantize.twin import decisions_in
from trtq.pipeline import result_warnings
from trtq.pipeline.found_interface import found_interface
from trtq.pipeline.job import criteria_for
from trtq.pipeline.model import Model, load_model
from trtq.pipeline.open_data import advice_on_use, open_data
from trtq.pipeline.request import kind_of_calib, open_source
from trtq.pipeline.sources.planned import Source
from trtq.pipeline.user_operators import working_on
from trtq.results import FLOAT_PRECISIONS, Accuracy, Comparison, Layer
from trtq.samples.pixels import check_samples
from trtq.samples.store import Samples
from trtq.store.engine_header import skip_header
from trtq.store.report_file import read_report, report_beside
from trtq.system.progress import warn


def run_compare(given: object, other: object, data: object, options: DataOptions) -> Comparison:
    source = open_source(given, options)
    if kind_of_calib(data) is not Source.DATA:
        raise InputError("compare needs real samples. Pass them with --data.")
    candidate = _engine_path(other) or open_model(other, "other")
    if isinstance(candidate, ModelSource):  # it may have been frozen already
        names = {spec.name for spec in candidate.inputs}
        candidate = freeze(
            candidate, {k: v for k, v in (options.freeze or {}).items() if k in names}
        )
    with contextlib.ExitStack() as stack:
        warnings = stack.enter_context(working_on(source, options))
        model = load_model(source)
        name = str(candidate) if isinstance(candidate, Path) else candidate.name
        opened = (
            stack.enter_context(Engine(candidate)) if isinstance(candidate, Path) else candidate
        )
        _require_alike(source, name, opened.inputs, opened.outputs)
        interface = found_interface(source, candidate, (*opened.inputs, *opened.outputs), options)
        samples = stack.enter_context(_open_for(interface, data, model, options))
        advice_on_use(model, samples, options)
        if isinstance(opened, ModelSource):
            accuracy, layers = _compare_model(model, opened, interface, samples, options.device)
        else:
            engine = adapted_engine(opened, interface)
            accuracy, layers = _compare_engine(model, engine, Path(name), samples, options.device)
        result_warnings.warn_of_the_worst_sample(accuracy)
    quantized = [layer for layer in layers if layer.precision not in FLOAT_PRECISIONS]
    return Comparison(
        model=source.name,
        other=name,
        accuracy=accuracy,
        layers=tuple(sorted(quantized, key=lambda layer: (layer.sqnr_db is None, layer.sqnr_db))),
        preprocessing=samples.preprocessing,
        preprocessed=samples.account.kind if samples.preprocessing else Comparison.preprocessed,
        warnings=tuple(warnings),
    )


@contextlib.contextmanager
def _open_for(
    interface: Interface, data: object, model: Model, options: DataOptions
) -> Iterator[Samples]:
    """Image files get the preprocessing that is inside the other, and arrays must have it."""
    images = interface.raw_images
    if images:
        options = replace(options, **asdict(images[0].formula))
    with open_data(data, model, options, for_pixels=bool(images)) as samples:
        for image in images if samples.preprocessing is None else ():
            check_samples(samples, image)
        yield samples


def _engine_path(other: object) -> Path | None:
    if not isinstance(other, (str, os.PathLike)):
        return None
    path = Path(other)
    with contextlib.suppress(OSError), path.open("rb") as stream:
        skip_header(stream)
        if stream.read(4) in (b"ftrt", b"ptrt"):
            return path
    return path if path.suffix.lower() in (".engine", ".plan", ".trt") else None


def _require_alike(source: ModelSource, other: str, *specs: tuple[TensorSpec, ...]) -> None:
    own = source.inputs, source.outputs
    for kind, mine, theirs in zip(("inputs", "outputs"), own, specs, strict=True):
        if {spec.name for spec in mine} != {spec.name for spec in theirs}:
            raise InputError(
                f"{other} has the {kind} {[spec.name for spec in theirs]}, but {source.name} "
                f"has {[spec.name for spec in mine]}. Compare a model with its own original."
            )


def _compare_engine(
    model: Model, engine: Runner, path: Path, samples: Samples, device: str
) -> tuple[Accuracy, list[Layer]]:
    """An engine cannot be taken apart, so its ranking is the one in the report beside it."""
    graph, runs, is_float = model.standard, range(len(samples)), not model.is_quantized
    shapes = tensor_shapes(graph, samples, device, infer=is_float)
    with Judge(graph, samples, runs, shapes, criteria_for(model, device)) as judge:
        if not judge.judges_outputs:
            warn("some outputs depend on decisions such as top-k, and are compared as they are.")
        accuracy = judge.run_engine(engine)
    report = read_report(report_beside(path))
    return accuracy, list(report.layers if report else ())


def _compare_model(
    model: Model, other: ModelSource, interface: Interface, samples: Samples, device: str
) -> tuple[Accuracy, list[Layer]]:
    graph = adapted_graph(load_standard(other), interface, model.source.inputs)
    runs, is_float = range(len(samples)), not model.is_quantized
    require_runnable(graph)
    shapes = tensor_shapes(model.standard, samples, device, infer=is_float)
    with Judge(model.standard, samples, runs, shapes, criteria_for(model, device)) as judge:
        lost = set(judge.tensors.judged) - graph.all_tensors().keys()
        if lost:
            warn(
                f"{other.name} lacks the inner tensor {min(lost)!r}, at which an output is best "
                "judged."
            )
        try:
            accuracy = judge.simulate(graph)
        except RunError as error:
            raise InputError(
                f"{other.name} fails in ONNX Runtime: {error} Try `trtq check` on it."
            ) from None
    noise = layer_noise(graph, samples, runs, judge.readout, device)
    regularize(graph)
    modules = modules_of(model.standard)
    decisions = decisions_in(graph, layer_macs(graph, {**static_shapes(graph), **shapes}))
    return accuracy, [
        Layer(
            name=name,
            op=decision.op,
            module=modules.get(name),
            precision=decision.precision,
            reason=decision.reason,
            macs=decision.macs,
            sqnr_db=round(decibels(1, noise[name]), 1) if name in noise else None,
        )
        for name, decision in decisions.items()
    ]
