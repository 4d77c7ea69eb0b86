"""What `build` adds where a GPU can run the engine: its real accuracy, and its speed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtq.accuracy.evaluate.adapters import adapted_engine
from trtq.accuracy.evaluate.judge import Judge
from trtq.engine.tensorrt.run.bench import time_engines
from trtq.engine.tensorrt.run.engine import Engine
from trtq.errors import CheckError
from trtq.graph.interface import Interface
from trtq.options import BenchOptions, BuildOptions, declared
from trtq.ort.survey import has_runnable_layer, tensor_shapes
from trtq.pipeline.goals import goals_for
from trtq.pipeline.model import Model, float_graph
from trtq.pipeline.sources.guarding import remeasured
from trtq.results import Accuracy, Timing
from trtq.samples.split import judged_runs, split_runs
from trtq.samples.store import Samples
from trtq.system.progress import log, warn


@contextlib.contextmanager
def warning_on_failure(consequence: str) -> Iterator[None]:
    """For work on a finished engine: only a missed accuracy target may cost the engine."""
    try:
        yield
    except CheckError:
        raise
    except Exception as error:  # TensorRT's and CUDA's bindings raise types of their own
        log.debug("%s", consequence, exc_info=True)
        warn(f"{consequence}: {str(error) or type(error).__name__}")


def engine_accuracy(
    path: Path,
    model: Model,
    samples: Samples | None,
    earlier: Accuracy,
    floor_db: float,
    options: BuildOptions,
    interface: Interface,
) -> Accuracy:
    """The engine against the model. Where that cannot be measured, the `earlier` figure stands."""
    if samples is None or options.fast or not has_runnable_layer(model.standard):
        return earlier
    graph = model.standard if model.is_quantized else float_graph(model)
    goals, split = goals_for(model, options, floor_db), split_runs(samples)
    runs, held_out = split.judged, False if options.implicit else earlier.held_out
    if not (options.format or model.is_quantized):
        runs = judged_runs(samples)
    shapes = tensor_shapes(graph, samples, options.device, infer=not model.is_quantized)
    with Judge(graph, samples, runs, shapes, goals.criteria, held_out=held_out) as judge:
        if not judge.judges_outputs:
            warn("the engine's accuracy was not measured: this model is judged at inner tensors.")
            return earlier
        with Engine(path, backend=options.backend, plugins=options.plugins) as loaded:
            engine = adapted_engine(loaded, interface)
            measured = judge.run_engine(engine)
            score = goals.metric.score_of(engine) if goals.metric else None
    return remeasured(earlier, measured, goals, score, "the engine")


def bench_options(options: BuildOptions) -> BenchOptions:
    """The shape flags of a build made its profiles, whose opt shapes are timed."""
    timing: dict[str, Any] = {name: getattr(options, name) for name in declared(BenchOptions)}
    timing |= {"shapes": None, "dims": ()}
    return BenchOptions(**timing)


def engine_timings(engines: Mapping[Path, str], options: BuildOptions) -> list[Timing]:
    """At one profile's opt shapes, each under the name given."""
    timing = replace(bench_options(options), use_profile=options.use_profile or 0)
    timings = time_engines(list(engines), timing)
    return [replace(t, engine=name) for t, name in zip(timings, engines.values(), strict=True)]
