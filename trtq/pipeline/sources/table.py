"""Scales from TensorRT's text cache, and such a cache from samples."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from trtq.accuracy.calibration.collect import Wanted, collect
from trtq.accuracy.calibration.stats import CalibrationStats
from trtq.accuracy.calibration.thresholds import threshold
from trtq.errors import InputError
from trtq.graph.constants import is_constant
from trtq.graph.ir import Graph, is_real
from trtq.graph.source import ModelSource
from trtq.options import QuantizeOptions, given_flags
from trtq.ort.survey import tensor_shapes
from trtq.passes.normalize.load import load_as_is
from trtq.passes.normalize.name_nodes import name_nodes
from trtq.pipeline.pins import PINNED, pins_of
from trtq.pipeline.sources.planned import Planned, Source
from trtq.plan.moves import following_adds
from trtq.plan.overrides import allowed_residuals, starting_decisions
from trtq.plan.placement import quantized_edges, range_source, residual_adds, scale_groups
from trtq.plan.plan import Plan, ScaleGroup
from trtq.plan.protection import least_range, protected
from trtq.plan.settings import PlanSettings
from trtq.results import Calibration
from trtq.samples.store import Samples
from trtq.store.table import read_table
from trtq.system.progress import warn
from trtq.targets.formats import INT8

_INVENTED = re.compile(r"\(Unnamed Layer|ONNXTRT_|^tmp_weight_|_output$")  # by TensorRT's parser
_LEAST_KNOWN = 0.6  # of a table's names; exporters' numbered names match in part by chance
_NUMBERED = re.compile(r"(?:.*::\w+_|[A-Za-z]*[._]?)\d+")  # as 123, input.4 or onnx::Conv_7
_NO_ENTRY = "the text cache has no scale for its input"
_NAMES_SHOWN = 20
_CLIPPED = 2.0  # a typical peak over the range that entropy calibration chooses


def require_int8(subject: str, options: QuantizeOptions) -> None:
    for flag in given_flags(options, "fp8", "int4"):
        raise InputError(
            f"{subject}: TensorRT's text cache holds INT8 scales only, so it does not serve "
            f"{flag}. Use samples and trtq's own cache, or --int8 alone."
        )


def plan_from_table(
    graph: Graph, model: ModelSource, table: Path, stats: CalibrationStats, settings: PlanSettings
) -> Planned:
    """`stats` say what FP16 needs to know, and include the table's own ranges."""
    decisions = protected(
        graph, starting_decisions(graph, settings), stats.macs, stats.exact_layers
    )
    pins = pins_of(model)
    for name in (name for name in pins if name in decisions and not decisions[name].pinned):
        if decisions[name].is_quantized:
            decisions[name] = decisions[name].in_float(PINNED)
    scales = read_table(table)
    usable = {name: scale for name, scale in scales.items() if 1e-12 < scale < np.inf}
    layers = [name for name, decision in decisions.items() if decision.is_quantized]
    edges = quantized_edges(graph, layers, residual_adds(graph, layers))
    tensors = graph.all_tensors()
    sources = {edge.tensor: range_source(tensors[edge.tensor], usable) for edge in edges}
    found = {tensor: usable[source] for tensor, source in sources.items() if source}
    _require_same_model(table, scales, model.name, graph.taken, sources)

    missing = [name for name in sources if name not in found]
    borrowed = [name for name in found if name not in usable]
    _warn_of(missing, len(sources), table, "the layers that read them stay float")
    _warn_of(borrowed, len(sources), table, "they take the scale of their input")
    unscaled = {edge.node for edge in edges if edge.tensor not in found}
    for name in unscaled & decisions.keys():
        decisions[name] = decisions[name].in_float(_NO_ENTRY)
    plan = Plan(
        model=model.digest,
        method="table",
        remainder=settings.remainder,
        layers={name: replace(d, macs=stats.macs.get(name)) for name, d in decisions.items()},
        groups=tuple(
            ScaleGroup(group, max(_range(tensors[name], found[name]) for name in group))
            for group in scale_groups(graph, found)
        ),
        fp32=stats.fp32,
    )
    free = [name for name in following_adds(graph, plan) if name not in pins]
    adds = allowed_residuals(free, settings.exclude, settings.include)
    return Planned(
        graph=graph,
        plan=plan.with_residuals(adds),
        provenance=Calibration(source=Source.TABLE.value, data=str(table)),
        stats=replace(stats, histograms={}),
    )


def table_peaks(table: Path) -> dict[str, float]:
    """What a table tells of each tensor's largest value. Its ranges were clipped below that."""
    return {name: _CLIPPED * INT8.largest * scale for name, scale in read_table(table).items()}


def _range(tensor: gs.Tensor, scale: float) -> float:
    amax = INT8.largest * scale
    return max(amax, least_range(tensor, amax))


def _require_same_model(
    table: Path,
    scales: Mapping[str, float],
    model: str,
    own_names: Collection[str],
    sources: Mapping[str, str | None],
) -> None:
    """`sources` has, for each tensor that needs a scale, the entry that gives it one."""
    found, needed = sum(map(bool, sources.values())), len(sources)
    by_name = [name for name, entry in sources.items() if entry == name]
    is_complete = len(by_name) == needed > 1 and not any(map(_NUMBERED.fullmatch, by_name))
    named = [name for name in scales if name in own_names or not _INVENTED.search(name)]
    named = [name for name in named if name in own_names or not _is_an_alias(name, scales)]
    foreign = [name for name in named if name not in own_names]
    is_mostly_foreign = len(foreign) > (1 - _LEAST_KNOWN) * len(named)
    if is_mostly_foreign and is_complete:
        warn(
            f"{len(foreign)} of the {len(named)} tensors in {table} are not in {model}, such as "
            f"{foreign[0]!r}. It has every scale that is needed, which is right if the model was "
            "cut from the one that it was made for."
        )
    elif is_mostly_foreign or (needed and not found):
        example = f", such as {foreign[0]!r}" if foreign else ""
        raise InputError(
            f"{table} is for another model: {len(foreign)} of its {len(named)} tensors are not in "
            f"{model}{example}, and it has {found} of the {needed} scales needed. Give the table "
            "made from this export, or samples."
        )


def _is_an_alias(name: str, names: Collection[str]) -> bool:
    """Whether it is another of `names` with words after it, as x.quantized.dequantized."""
    ends = re.finditer(r"[._/:][A-Za-z]", name)
    return any(
        name[: end.start()] in names and not re.search(r"\d", name[end.start() :]) for end in ends
    )


def _warn_of(names: Sequence[str], needed: int, table: Path, outcome: str) -> None:
    if names:
        shown = names if len(names) <= _NAMES_SHOWN else [*names[:_NAMES_SHOWN], "..."]
        warn(
            f"{table} has no entry for {len(names)} of {needed} tensors, so {outcome}: "
            f"{', '.join(shown)}"
        )


def table_scales(
    model: ModelSource, samples: Samples, method: str, device: str
) -> dict[str, float]:
    """A scale for every float activation of the user's own model, with no recovery applied."""
    graph = load_as_is(model)
    name_nodes(graph)
    varying = {tensor.name for tensor in graph.inputs}
    for node in graph.nodes:
        if any(tensor.name in varying for tensor in node.inputs):
            varying.update(tensor.name for tensor in node.outputs if tensor.name)
    tensors = [
        name
        for name, tensor in graph.all_tensors().items()
        if name in varying and is_real(tensor) and not is_constant(tensor)
    ]
    runs, shapes = range(len(samples)), tensor_shapes(graph, samples, device)
    histograms = collect(graph, samples, runs, shapes, Wanted(tensors=tensors), device).histograms
    known, ranges = graph.all_tensors(), {}
    for name, histogram in histograms.items():
        bound = least_range(known[name], histogram.largest)
        ranges[name] = max(threshold(histogram, method, INT8), bound)
    return {name: (amax or 1.0) / INT8.largest for name, amax in ranges.items()}
