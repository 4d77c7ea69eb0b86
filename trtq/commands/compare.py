"""`trtq compare`."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from trtq.accuracy.evaluate.adapters import adapted_engine, adapted_graph
from trtq.accuracy.evaluate.evaluator import Evaluator
from trtq.accuracy.evaluate.goals import Goals
from trtq.engine.tensorrt.run.engine import Engine
from trtq.errors import InputError
from trtq.graph.interface import Interface
from trtq.graph.signature import TensorSpec
from trtq.graph.source import ModelSource, open_model
from trtq.options import CompareOptions, DataOptions, given_flags
from trtq.ort.survey import tensor_shapes
from trtq.passes.normalize.freeze import freeze
from trtq.passes.normalize.load import load_standard
from trtq.pipeline import result_warnings
from trtq.pipeline.class_names import namer_for
from trtq.pipeline.found_interface import found_interface
from trtq.pipeline.job import with_criteria
from trtq.pipeline.model import Model, load_model
from trtq.pipeline.open_data import advice_on_use, open_data
from trtq.pipeline.other_model import measure_model
from trtq.pipeline.output_paths import data_files, paths_among
from trtq.pipeline.request import kind_of_calib, open_source
from trtq.pipeline.sources.planned import Source
from trtq.pipeline.user_operators import working_on
from trtq.report.files import write_report
from trtq.results import FLOAT_PRECISIONS, Comparison, Example
from trtq.samples.pixels import check_samples
from trtq.samples.store import Samples
from trtq.store.engine_header import skip_header
from trtq.store.report_file import is_a_page, read_report, report_beside
from trtq.system import files
from trtq.system.progress import warn


def run_compare(
    given: object, other: object, data: object, options: CompareOptions, reports: Sequence[Path]
) -> Comparison:
    source = open_source(given, options)
    if kind_of_calib(data) is not Source.DATA:
        raise InputError("compare needs real samples. Pass them with --data.")
    candidate = _engine_path(other) or open_model(other, "other")
    _check_outputs(reports, source, candidate, data, options)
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
        evaluator = stack.enter_context(contextlib.closing(_evaluator(model, samples, options)))
        examples: tuple[Example, ...] = ()
        if isinstance(opened, ModelSource):
            graph = adapted_graph(load_standard(opened), interface, source.inputs)
            accuracy, layers = measure_model(graph, name, evaluator)
            if any(map(is_a_page, reports)):
                examples = evaluator.judge().examples(graph, namer_for(source, options))
        else:
            if not evaluator.judge().judges_outputs:
                warn(
                    "some outputs depend on decisions such as top-k, and are compared as they are."
                )
            accuracy = evaluator.of_another(adapted_engine(opened, interface))
            report = read_report(report_beside(Path(name)))  # an engine cannot be taken apart
            layers = list(report.layers if report else ())
        result_warnings.warn_of_the_worst_sample(accuracy)

    quantized = [layer for layer in layers if layer.precision not in FLOAT_PRECISIONS]
    floor_db = -math.inf if options.min_sqnr is None else options.min_sqnr
    comparison = Comparison(
        model=source.name,
        other=name,
        accuracy=replace(accuracy, min_sqnr_db=options.min_sqnr),
        layers=tuple(sorted(quantized, key=lambda layer: (layer.sqnr_db is None, layer.sqnr_db))),
        preprocessing=samples.preprocessing,
        preprocessed=samples.account.kind if samples.preprocessing else Comparison.preprocessed,
        warnings=tuple(warnings),
        missed=replace(evaluator.goals, floor_db=floor_db).missed_by(accuracy),
        examples=examples,
    )
    for path in reports:
        write_report(comparison, path)
    return comparison


def _evaluator(model: Model, samples: Samples, options: CompareOptions) -> Evaluator:
    flags = tuple(given_flags(options, "min_sqnr", "max_drop"))
    goals = Goals(floor_db=options.min_sqnr, max_drop=options.max_drop, flags=flags)
    goals = with_criteria(goals, model, options, samples)
    evaluator = Evaluator(model.standard, goals, samples, range(len(samples)))
    # A model that cannot run is an error here, and one with no layer is still compared.
    is_float = not model.is_quantized
    evaluator.shapes = tensor_shapes(model.standard, samples, options.device, infer=is_float)
    return evaluator


def _check_outputs(
    reports: Sequence[Path],
    source: ModelSource,
    other: ModelSource | Path,
    data: object,
    options: CompareOptions,
) -> None:
    others = [other, report_beside(other)] if isinstance(other, Path) else other.files
    named = [each for each in (options.metric, options.labels) if isinstance(each, Path)]
    read = paths_among([*source.files, *others, options.config, *options.custom_ops, *named])
    if reports:
        files.check_outputs(reports, read + data_files(data, reports, options.samples))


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
