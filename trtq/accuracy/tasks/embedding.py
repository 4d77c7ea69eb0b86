"""Embeddings, which are read as they are and compared by their direction."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from trtq.accuracy.tasks.heads import EMBEDDING_NAME
from trtq.accuracy.tasks.task import Case, Clues, Task, counted


@dataclass(kw_only=True)
class Embedding(Task):
    """Its agreement is the mean cosine along the last axis. Opposed vectors count as 0."""

    kind = "cosine"
    rank = 50
    form = "vectors along the last axis"

    outputs: tuple[str, ...]
    description: str = "embeddings"

    @classmethod
    def find(cls, clues: Clues, name: str, *, is_asked: bool) -> Task | None:
        values = clues.values[name]
        if values.dtype.kind != "f" or not values.ndim or values.shape[-1] < 2:
            return None
        is_plain = False
        if values.ndim in (2, 3):
            lengths = np.linalg.norm(values.astype(np.float64), axis=-1)
            is_unit = bool(np.allclose(lengths, 1, atol=1e-3)) and values.min() < 0
            is_plain = is_unit or bool(EMBEDDING_NAME.search(name.lower()))
        return cls(outputs=(name,)) if is_asked or is_plain else None

    def compare(self, case: Case) -> tuple[float, int]:
        want, got = (each.astype(np.float64) for each in case.pair(self.outputs[0]))
        lengths = np.linalg.norm(want, axis=-1)
        with np.errstate(all="ignore"):
            cosines = (want * got).sum(-1) / (lengths * np.linalg.norm(got, axis=-1))
        cosines = np.clip(np.nan_to_num(cosines[lengths > 0]), 0, 1)
        return float(cosines.sum()), cosines.size

    def words(self, value: float, count: int) -> str:
        return f"{value:.4f} mean cosine with float, over {counted(count, 'vector')}"
