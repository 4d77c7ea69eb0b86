"""The user's own measure of a model, where higher is better. It is one of two functions:

* `evaluate(run) -> float` scores a model on data of its own.
* `agreement(want, got) -> float` compares one run's outputs with the float model's. A third
  argument gets the run's inputs.
"""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtq.accuracy.evaluate.simulation import simulation
from trtq.accuracy.tasks.custom import UserAgreement
from trtq.errors import InputError, TrtqError
from trtq.graph.ir import Graph
from trtq.graph.signature import Feed
from trtq.graph.source import FrozenInput
from trtq.ort.runtime import RunError
from trtq.ort.session import Runner, Session
from trtq.samples.scripts import load_function
from trtq.system.progress import log

_WORST_SCORE = float(np.finfo(np.float32).min)


def load_metric(
    metric: Path | Callable[..., float],
    models: Sequence[Graph],
    frozen: Sequence[FrozenInput],
    is_quantized: bool,
    device: str,
) -> UserMetric | UserAgreement:
    """`models` are the user's own and its normalized copy. The first to load is the reference."""
    label = str(metric) if isinstance(metric, Path) else "the metric"
    if isinstance(metric, Path):
        function = load_function(metric, "evaluate", "agreement")
        compares = function.__name__ == "agreement"
    else:
        function, compares = (
            metric,
            not _accepts(metric, 1) and (_accepts(metric, 2) or _accepts(metric, 3)),
        )
    if not compares:
        return UserMetric(function, label, models, frozen, is_quantized, device)

    def agreement(want: Feed, got: Feed, feed: Feed) -> float:
        with _blaming(label, "agreement(want, got)"):
            value = float(
                function(want, got) if _accepts(function, 2) else function(want, got, feed)
            )
        return value if math.isfinite(value) else 0.0

    return UserAgreement(outputs=tuple(each.name for each in models[0].outputs), function=agreement)


class UserMetric:
    """Scores the reference at once, so that a faulty script fails before the long work."""

    def __init__(
        self,
        evaluate: Callable[..., float],
        label: str,
        models: Sequence[Graph],
        frozen: Sequence[FrozenInput],
        is_quantized: bool,
        device: str,
    ) -> None:
        self._evaluate, self._label, self._device = evaluate, label, device
        self._inputs = list(models[0].inputs)
        self._frozen = {each.spec.name: each for each in frozen}
        open_session = simulation if is_quantized else Session
        try:
            session = open_session(models[0].clone(), device)
        except RunError:
            session = open_session(models[-1].clone(), device)
        self.reference = self._run(session)
        if not math.isfinite(self.reference):
            raise InputError(f"{label}: evaluate() gives {self.reference} for the float model.")
        log.info("Your metric on the float model: %.6g", self.reference)

    def score(self, other: Graph | Runner) -> float:
        """Of a Q/DQ graph or an engine."""
        runner = simulation(other.clone(), self._device) if isinstance(other, Graph) else other
        score = self._run(runner)
        return score if math.isfinite(score) else _WORST_SCORE

    def _run(self, session: Runner) -> float:
        log.info("Running %s", self._label)

        def run(feed: Mapping[str, Any]) -> Feed:
            given = {
                t.name: np.asarray(feed[t.name], t.dtype) for t in self._inputs if t.name in feed
            }
            for tensor in self._inputs:
                if tensor.name not in given and tensor.name not in self._frozen:
                    raise InputError(f"run(feed) needs the input {tensor.name!r}.")
            return session({name: x.value_for(given) for name, x in self._frozen.items()} | given)

        with _blaming(self._label, "evaluate(run)"):
            return float(self._evaluate(run))


def _accepts(function: Callable[..., float], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except (TypeError, ValueError):
        return False
    return True


@contextlib.contextmanager
def _blaming(label: str, call: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"in {label}: {error}") from error
    except TrtqError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{label}: {call} must return a number, but it ended with "
            f"{type(error).__name__}: {error}"
        ) from error
