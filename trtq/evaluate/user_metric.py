"""The user's own measure of a model: `evaluate(run) -> float`, where higher is better."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trtq.errors import InputError, TrtqError
from trtq.evaluate.simulation import simulation
from trtq.graph.ir import Graph
from trtq.progress import log
from trtq.samples.scripts import load_function
from trtq.signature import Feed


class UserMetric:
    def __init__(self, metric: Path | Callable[..., float], graph: Graph, device: str) -> None:
        self._label = str(metric) if isinstance(metric, Path) else "the metric"
        self._evaluate = load_function(metric, "evaluate") if isinstance(metric, Path) else metric
        self._graph, self._device = graph, device

    @functools.cached_property
    def reference(self) -> float:
        """The float model's score."""
        if not math.isfinite(score := self._run(self._graph)):
            raise InputError(f"{self._label}: evaluate() gives {score} for the float model.")
        return score

    def score(self, graph: Graph) -> float:
        score = self._run(graph)
        return score if math.isfinite(score) else float(np.finfo(np.float32).min)

    def _run(self, graph: Graph) -> float:
        log.info("Running %s", self._label)
        session = simulation(graph.clone(), self._device)

        def run(feed: Mapping[str, Any]) -> Feed:
            if missing := [each.name for each in graph.inputs if each.name not in feed]:
                raise InputError(f"{self._label}: run(feed) needs the input {missing[0]!r}.")
            return session({t.name: np.asarray(feed[t.name], t.dtype) for t in graph.inputs})

        try:
            return float(self._evaluate(run))
        except TrtqError as error:
            raise type(error)(f"in {self._label}: {error}") from error
        except (Exception, SystemExit) as error:
            raise InputError(
                f"{self._label}: evaluate(run) must return a number, but it ended with "
                f"{type(error).__name__}: {error}"
            ) from error
