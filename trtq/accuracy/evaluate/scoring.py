"""Adding up one candidate's errors, by tensor, part and sample."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import EllipsisType

import numpy as np

from trtq.accuracy.evaluate.metrics import Tally, decibels, low_end_db
from trtq.accuracy.evaluate.parts import merge_alike, rightly_masked
from trtq.accuracy.evaluate.reference import Expected
from trtq.graph.signature import Array, Feed
from trtq.results import Accuracy

_WRONG_SHAPE = Tally(noise=math.inf, largest_error=math.inf)


class Scores:
    """Of the tensors in `names`. `parts` has the names of each assembled one's parts."""

    def __init__(self, names: Sequence[str], parts: Mapping[str, Sequence[str]]) -> None:
        self._parts = {name: parts.get(name, [name]) for name in names}
        self._samples: list[str] = []
        # [tensor][part][sample's position in `_samples`]
        self._tallies: dict[str, list[dict[int, Tally]]] = {
            name: [{} for _ in each] for name, each in self._parts.items()
        }
        self._probabilities = {name: [True] * len(each) for name, each in self._parts.items()}

    def add(self, expected: Expected, got: Feed, samples: Sequence[str | None]) -> None:
        """`samples` names the run's rows. A row that only repeats another is None."""
        first = len(self._samples)
        self._samples += [name or "" for name in samples]
        for name in self._tallies:
            want = expected.values[name]
            if want.shape != np.shape(got[name]):
                self._tallies[name][0][first] = _WRONG_SHAPE
            elif len(samples) > 1 and want.shape[:1] == (len(samples),):
                for row in (row for row, sample in enumerate(samples) if sample):
                    self._add_sample(name, expected, got[name], slice(row, row + 1), first + row)
            else:
                self._add_sample(name, expected, got[name], ..., first)

    def _add_sample(
        self, name: str, expected: Expected, whole: Array, rows: slice | EllipsisType, sample: int
    ) -> None:
        want, got = expected.values[name][rows], whole[rows]
        constant = expected.constants[name][rows] if name in expected.constants else None
        masked = rightly_masked(want, got)
        for index, tallies in enumerate(self._tallies[name]):
            chosen = None if masked is None else ~masked
            if name in expected.labels:
                members = expected.labels[name][rows] == index
                chosen = members if chosen is None else members & chosen
            arrays = [each for each in (want, got, constant) if each is not None]
            arrays = arrays if chosen is None else [each[chosen] for each in arrays]
            tallies[sample] = Tally.of(*arrays)
            if arrays[0].size and not 0 <= arrays[0].min() <= arrays[0].max() <= 1:
                self._probabilities[name][index] = False

    @property
    def has_signal(self) -> bool:
        return any(total.signal for name in self._tallies for total in self._totals(name))

    def weights(self, name: str, runs: int) -> Array:
        """One factor for each part of a tensor, which makes all its groups of parts count alike."""
        totals = self._totals(name)
        weights = np.zeros(len(totals), np.float32)
        for group in merge_alike([total.power for total in totals]):
            signal = sum(totals[index].signal for index in group) / runs
            weights[group] = signal**-0.5 if signal > 1e-60 else 0
        return weights

    def accuracy(self, *, held_out: bool) -> Accuracy:
        outputs, low_ends, by_sample = [], [], []
        for name, title, samples, are_probabilities in self._groups():
            total = sum(samples.values(), Tally())
            outputs.append(replace(total.result(title), part_of=None if title == name else name))
            low_ends.append(low_end_db(list(samples.values()), held_out=held_out))
            usual = total.signal / len(samples)
            for sample, tally in samples.items():
                # Scores near 0, as in an image with nothing to find, need no digits of their own.
                is_faint = not tally.signal or (are_probabilities and tally.signal < usual)
                by_sample.append(
                    (decibels(usual if is_faint else tally.signal, tally.noise), sample)
                )
        worst_db, worst = min(by_sample)
        return Accuracy(
            sqnr_db=min(each.sqnr_db for each in outputs),
            outputs=tuple(outputs),
            sqnr_low_db=round(min(low_ends), 2),
            worst_sample_db=round(worst_db, 2),
            worst_sample=self._samples[worst],
            samples=sum(map(bool, self._samples)),
        )

    def _totals(self, name: str) -> list[Tally]:
        return [sum(part.values(), Tally()) for part in self._tallies[name]]

    def _groups(self) -> Iterator[tuple[str, str, dict[int, Tally], bool]]:
        """Each group of like parts: its tensor, title and tally by sample, and if it is 0 to 1."""
        for name, parts in self._tallies.items():
            groups = merge_alike([total.power for total in self._totals(name)])
            for group in groups:
                samples: dict[int, Tally] = {}
                for index in group:
                    for sample, tally in parts[index].items():
                        samples[sample] = samples.get(sample, Tally()) + tally
                title = name if len(groups) == 1 else f"{name}, part {self._parts[name][group[0]]}"
                if samples:
                    yield name, title, samples, all(self._probabilities[name][i] for i in group)
