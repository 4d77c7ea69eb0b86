"""What a model's classes and tokens are called, for showing its answers."""

from __future__ import annotations

from trtq.accuracy.tasks.task import Namer
from trtq.graph.source import ModelSource


def namer_for(source: ModelSource) -> Namer:
    return lambda number: f" #{number}"
