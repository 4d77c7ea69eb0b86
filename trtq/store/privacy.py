"""The cache is committed, so it says nothing of where on a machine the samples lay."""

from __future__ import annotations

from dataclasses import replace
from pathlib import PurePath

from trtq.results import Accuracy


def shareable(label: str) -> str:
    """A label that starts with a path. One that leaves the current folder is cut to its name."""
    path = PurePath(label)
    return path.name if path.is_absolute() or ".." in path.parts else label


def with_shareable_sample(accuracy: Accuracy) -> Accuracy:
    worst = accuracy.worst_sample
    return replace(accuracy, worst_sample=shareable(worst)) if worst else accuracy
