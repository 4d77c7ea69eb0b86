"""One command's work on one model: what was asked, and the evaluator that owns its figures."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, TypeVar

from trtq.accuracy.evaluate.evaluator import Evaluator
from trtq.accuracy.evaluate.goals import Goals
from trtq.accuracy.evaluate.judge import Criteria
from trtq.accuracy.evaluate.user_metric import UserMetric, load_metric
from trtq.accuracy.tasks.find_task import require_kind
from trtq.errors import InputError
from trtq.graph.ir import Graph
from trtq.options import BuildOptions, CompareOptions, QuantizeOptions, given_flags
from trtq.pipeline.model import Model, float_graph, users_graph
from trtq.pipeline.request import Request, open_request
from trtq.plan.settings import UNQUANTIZED
from trtq.samples.labels import class_names_of, read_labels
from trtq.samples.split import judged_runs, split_runs
from trtq.samples.store import Samples

OptionsT = TypeVar("OptionsT", bound=QuantizeOptions)
OptionsT_co = TypeVar("OptionsT_co", bound=QuantizeOptions, covariant=True)


@dataclass(frozen=True)
class AnyJob(Generic[OptionsT_co]):
    """The graph and the evaluator are made when they are first needed."""

    model: Model
    request: Request
    options: OptionsT_co
    stack: contextlib.ExitStack

    @cached_property
    def graph(self) -> Graph:
        """The simplified float model."""
        return float_graph(self.model)

    @cached_property
    def evaluator(self) -> Evaluator:
        model, options, samples = self.model, self.options, self.request.samples
        flags = tuple(given_flags(options, "min_sqnr", "max_drop"))
        goals = Goals(
            floor_db=self.request.settings.min_sqnr, max_drop=options.max_drop, flags=flags
        )
        if samples is None:
            if options.labels:
                raise InputError("--labels needs the samples that it labels. Give them in --calib.")
            return Evaluator(model.standard, goals)
        split = split_runs(samples)
        held_out: bool | None = split.held_out
        runs = split.judged
        if self.request.settings.format == UNQUANTIZED:
            runs, held_out = judged_runs(samples), None
        elif isinstance(options, BuildOptions) and options.implicit:
            held_out = False  # TensorRT calibrates on every sample
        evaluator = Evaluator(
            model.standard if model.is_quantized else self.graph,
            with_criteria(goals, model, options, samples),
            samples,
            runs,
            held_out=held_out,
            fast=options.fast,
        )
        self.stack.callback(evaluator.close)
        return evaluator


Job = AnyJob[QuantizeOptions]
BuildJob = AnyJob[BuildOptions]


@contextlib.contextmanager
def open_job(
    model: Model, options: OptionsT, *, quantizes: bool = True
) -> Iterator[AnyJob[OptionsT]]:
    with contextlib.ExitStack() as stack:
        request = stack.enter_context(open_request(model, options, quantizes=quantizes))
        yield AnyJob(model, request, options, stack)


def criteria_for(model: Model, device: str) -> Criteria:
    return Criteria(original=users_graph(model), is_quantized=model.is_quantized, device=device)


def with_criteria(goals: Goals, model: Model, options: CompareOptions, samples: Samples) -> Goals:
    """Reads the labels, loads the user's metric, and runs that if it has data of its own."""
    names = class_names_of(model.source) if options.labels else None
    criteria = replace(
        criteria_for(model, options.device),
        is_required=bool(goals.flags),
        labels=read_labels(options.labels, samples, names) if options.labels else None,
        class_names=names or {},
    )
    if isinstance(options.metric, str):
        require_kind(options.metric, needs_agreement=options.max_drop is not None)
    if options.metric is None or isinstance(options.metric, str):
        return replace(goals, criteria=replace(criteria, task=options.metric))
    models = [criteria.original or model.standard, model.standard]
    frozen = model.source.frozen
    metric = load_metric(options.metric, models, frozen, model.is_quantized, options.device)
    if isinstance(metric, UserMetric):
        return replace(goals, criteria=criteria, metric=metric)
    return replace(goals, criteria=replace(criteria, task=metric))
