"""One model's runs against the float model's: what the task reads, the raw outputs, agreement."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from trtq.accuracy.evaluate.readout import Readout
from trtq.accuracy.evaluate.reference import Expected
from trtq.accuracy.evaluate.scoring import SampleScore, Scores
from trtq.accuracy.tasks.task import Case, Task
from trtq.graph.signature import Feed
from trtq.results import Accuracy
from trtq.samples.store import Samples

_NEXT_STEP = "{}, at the next step"


class Measurement:
    """`present` are the judged tensors that the model gives, and `parts` the names of each
    assembled one's parts."""

    def __init__(
        self,
        samples: Samples,
        readout: Readout,
        present: Sequence[str],
        parts: Mapping[str, Sequence[str]],
    ) -> None:
        self._samples, self._readout = samples, readout
        self._titles = readout.titles_from(present)
        self._plain = [] if self._titles else list(present)  # with no readout left, these stand in
        titles = [*self._titles, *self._plain, *map(_NEXT_STEP.format, self._titles)]
        own_parts = {name: each for name, each in parts.items() if not readout.is_made(name)}
        self.read, self._suspects = Scores(titles, own_parts), Scores(titles, own_parts)
        is_same = self._titles == list(present) and not any(map(readout.is_made, self._titles))
        self.raw = None if is_same and not readout.padding.mask else Scores(present, parts)

    def add(
        self,
        case: Case,
        expected: Expected,
        next_step: tuple[Feed, Feed] | None = None,
        *,
        is_suspect: bool = False,
    ) -> None:
        """A suspect counts only as a candidate for the worst sample. `next_step` has both models'
        judged tensors one run later."""
        names, titles = self._samples.names_in(case.run), self._titles
        want, got = self._readouts(case.feed, case.want, case.got)
        masks = {}
        if case.counted.tokens is not None and not case.counted.is_all:
            masks = {title: self._readout.mask(title, case.counted) for title in titles}
        if next_step is not None:
            for values, later in zip(
                (want, got), self._readouts(case.feed, *next_step), strict=True
            ):
                values |= {_NEXT_STEP.format(title): later[title] for title in later}
        own = [name for name in expected.values if not self._readout.is_made(name)]
        read = Expected(want, _only(expected.labels, own), _only(expected.constants, own), case.run)
        (self._suspects if is_suspect else self.read).add(read, got, names, masks)
        if self.raw is not None and not is_suspect:
            self.raw.add(expected, case.got, names)

    def by_sample(self) -> list[SampleScore]:
        return sorted(
            [*self.read.by_sample(), *self._suspects.by_sample()], key=lambda x: x.sqnr_db
        )

    def accuracy(self, *, held_out: bool) -> Accuracy:
        accuracy, worst = self.read.accuracy(held_out=held_out), self.by_sample()[0]
        return replace(
            accuracy,
            outputs=accuracy.readouts if self.raw is None else self.raw.results(),
            readout=self._readout.description,
            worst_sample_db=worst.sqnr_db,
            worst_sample=worst.name,
        )

    def _readouts(self, feed: Feed, want: Feed, got: Feed) -> tuple[Feed, Feed]:
        """The second lacks what is made from a tensor of the wrong shape."""
        sound = [
            name for name in got if name in want and np.shape(got[name]) == np.shape(want[name])
        ]
        titles = [title for title in self._readout.titles_from(sound) if title in self._titles]
        first = self._readout(feed, want, self._titles)
        second = self._readout(feed, want | _only(got, sound), titles)
        return first | _only(want, self._plain), second | _only(got, self._plain)


class Agreements:
    """Of the `tasks` of the leading kind. With several heads, the worst counts."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        able = [task for task in tasks if task.has_agreement]
        self._tallies = [task.tally() for task in able if task.rank == able[0].rank]

    @property
    def outputs(self) -> list[str]:
        return [name for tally in self._tallies for name in tally.task.outputs]

    def add(self, case: Case) -> None:
        for tally in self._tallies:
            shapes = ((case.want[n].shape, case.got[n].shape) for n in tally.task.outputs)
            if tally.task.needs_equal_shapes and any(want != got for want, got in shapes):
                tally.add_misshapen(case)
            else:
                tally.add(case)

    def added_to(self, accuracy: Accuracy) -> Accuracy:
        found = [tally.added_to(accuracy) for tally in self._tallies]
        return min(found, key=lambda x: x.agreement.value if x.agreement else 2, default=accuracy)


def _only(arrays: Feed, names: Collection[str]) -> Feed:
    return {name: values for name, values in arrays.items() if name in names}
