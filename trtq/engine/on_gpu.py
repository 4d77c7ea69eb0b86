"""What `build` adds where a GPU can run the engine: its real accuracy, and its speed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtq.accuracy.evaluate.adapters import adapted_engine
from trtq.accuracy.guard.hold import require_held
from trtq.engine.tensorrt.run.bench import time_engines
from trtq.engine.tensorrt.run.engine import Engine
from trtq.errors import CheckError
from trtq.options import BenchOptions, BuildOptions, declared
from trtq.pipeline.job import BuildJob
from trtq.pipeline.prepare import Prepared
from trtq.results import Timing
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


def with_the_engines_accuracy(job: BuildJob, prepared: Prepared, path: Path) -> Prepared:
    """Where that cannot be measured, the figure of `prepared` stands."""
    evaluator, options = job.evaluator, job.options
    with warning_on_failure("the engine's accuracy was not measured"):
        if not evaluator.can_measure:
            return prepared
        if not evaluator.judge().judges_outputs:
            warn("the engine's accuracy was not measured: this model is judged at inner tensors.")
            return prepared
        with Engine(path, backend=options.backend, plugins=options.plugins) as loaded:
            accuracy = evaluator.of_another(adapted_engine(loaded, prepared.interface))
        require_held(prepared.variant, accuracy, evaluator, "the engine")
        return replace(prepared, accuracy=accuracy)
    return prepared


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
