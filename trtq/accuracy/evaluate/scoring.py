"""Adding up one candidate's errors, by tensor, part and sample."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from trtq.accuracy.evaluate.metrics import SQNR_CAP_DB, Tally, decibels, low_end_db
from trtq.accuracy.evaluate.parts import merge_alike, rightly_masked
from trtq.accuracy.evaluate.reference import Expected
from trtq.graph.signature import Array, Feed
from trtq.results import Accuracy, OutputAccuracy

_RUINED = Tally(noise=math.inf, largest_error=math.inf)


class SampleScore(NamedTuple):
    sqnr_db: float
    name: str
    run: int
    row: int


class Scores:
    """Of the tensors in `names`. `parts` has the names of each assembled one's parts."""

    def __init__(self, names: Sequence[str], parts: Mapping[str, Sequence[str]]) -> None:
        self._parts = {name: parts.get(name, [name]) for name in names}
        self._samples: list[str] = []
        self._places: list[tuple[int, int]] = []  # the run and the row of each
        # [tensor][part][sample's position in `_samples`]
        self._tallies: dict[str, list[dict[int, Tally]]] = {
            name: [{} for _ in each] for name, each in self._parts.items()
        }
        self._probabilities = {name: [True] * len(each) for name, each in self._parts.items()}

    def add(
        self,
        expected: Expected,
        got: Feed,
        samples: Sequence[str | None],
        masks: Feed | None = None,
    ) -> None:
        """`samples` names the run's rows. A row that only repeats another is None. `masks` has
        what counts of a tensor, where that is not all of it."""
        first = len(self._samples)
        self._samples += [name or "" for name in samples]
        self._places += [(expected.run, row) for row in range(len(samples))]
        for name in self._tallies.keys() & expected.values.keys():
            want, mask = expected.values[name], (masks or {}).get(name)
            if name not in got or want.shape != np.shape(got[name]):
                self._tallies[name][0][first] = _RUINED
            elif mask is not None and (np.isfinite(want) & ~np.isfinite(got[name])).any():
                self._tallies[name][0][first] = _RUINED  # even padding must stay finite
            elif len(samples) > 1 and want.shape[:1] == (len(samples),):
                for row in (row for row, sample in enumerate(samples) if sample):
                    self._add_sample(
                        name, expected, got[name], mask, slice(row, row + 1), first + row
                    )
            else:
                self._add_sample(name, expected, got[name], mask, ..., first)

    def _add_sample(
        self,
        name: str,
        expected: Expected,
        whole: Array,
        mask: Array | None,
        rows: slice | EllipsisType,
        sample: int,
    ) -> None:
        want, got = expected.values[name][rows], whole[rows]
        constant = expected.constants[name][rows] if name in expected.constants else None
        filters = [] if mask is None else [np.broadcast_to(mask, whole.shape)[rows]]
        if (masked := rightly_masked(want, got)) is not None:
            filters.append(~masked)
        for index, tallies in enumerate(self._tallies[name]):
            members = [expected.labels[name][rows] == index] if name in expected.labels else []
            arrays = [each for each in (want, got, constant) if each is not None]
            if filters or members:
                chosen = np.logical_and.reduce([*filters, *members])
                arrays = [each[chosen] for each in arrays]
            tallies[sample] = Tally.of(*arrays)
            if arrays[0].size and not 0 <= arrays[0].min() <= arrays[0].max() <= 1:
                self._probabilities[name][index] = False

    @property
    def has_signal(self) -> bool:
        return any(total.signal for name in self._tallies for total in self._totals(name))

    def weights(self, runs: int) -> dict[str, Array]:
        """For each tensor, one factor for each part. With them, the noise of all together is the
        mean of the noises of the groups of like parts."""
        weights, groups = {}, 0
        for name in self._tallies:
            totals = self._totals(name)
            weights[name] = np.zeros(len(totals), np.float32)
            for group in merge_alike([total.power for total in totals]):
                signal = sum(totals[index].signal for index in group) / runs
                if signal > 1e-60:
                    weights[name][group], groups = signal**-0.5, groups + 1
        return {name: each / np.float32(max(groups, 1) ** 0.5) for name, each in weights.items()}

    def results(self) -> tuple[OutputAccuracy, ...]:
        return tuple(
            replace(
                sum(samples.values(), Tally()).result(title),
                part_of=None if title == name else name,
            )
            for name, title, samples, _ in self._groups()
        )

    def ceiling_db(self, whole: Scores) -> float:
        """What the figure could be at best, if the samples that are left had no error. `whole` is
        the float model against itself, on all of them."""
        ceilings = [SQNR_CAP_DB]
        for name in self._tallies.keys() & whole._tallies.keys():
            signals, noises = whole._totals(name), self._totals(name)
            for group in merge_alike([total.power for total in signals]):
                signal = sum(signals[index].signal for index in group)
                ceilings.append(decibels(signal, sum(noises[index].noise for index in group)))
        return min(ceilings)

    def accuracy(self, *, held_out: bool) -> Accuracy:
        results, worst = self.results(), self.by_sample()[0]
        low_ends = [
            low_end_db(list(each.values()), held_out=held_out) for _, _, each, _ in self._groups()
        ]
        return Accuracy(
            sqnr_db=min(each.sqnr_db for each in results),
            readouts=results,
            sqnr_low_db=round(min(low_ends), 2),
            worst_sample_db=worst.sqnr_db,
            worst_sample=worst.name,
            samples=sum(map(bool, self._samples)),
        )

    def by_sample(self) -> list[SampleScore]:
        """Each at its worst tensor, and the worst sample first."""
        figures: dict[int, float] = {}
        for _, _, samples, are_probabilities in self._groups():
            usual = sum(each.signal for each in samples.values()) / len(samples)
            for sample, tally in samples.items():
                # Scores near 0, as in an image with nothing to find, need no digits of their own.
                is_faint = not tally.signal or (are_probabilities and tally.signal < usual)
                figure = decibels(usual if is_faint else tally.signal, tally.noise)
                figures[sample] = min(figure, figures.get(sample, math.inf))
        return [
            SampleScore(round(figure, 2), self._samples[sample], *self._places[sample])
            for figure, sample in sorted((figure, sample) for sample, figure in figures.items())
        ]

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
