"""What in a run is neither fitted nor counted: padding, and the rows that only fill a batch.

An input is a padding mask if it marks one end of each row, and the float model's other results stay
the same when what it marks is changed. If they also stay the same when it is cut off, calibration
runs without most of it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from trtq.graph.signature import Array, Feed, Shape
from trtq.ort.runtime import RunError
from trtq.ort.session import Runner
from trtq.samples.store import Samples

_RUNS_SEARCHED = 32
_MASKED = -100.0  # in a mask that is added to attention's scores
_UNCHANGED = 1e-3  # of a result's largest value
# To cut a sequence to. They are seldom a model's own sizes, which would hide the token axis.
_LENGTHS = tuple(factor << power for power in range(1, 12) for factor in (5, 7))
_WHOLE_RUNS = 2  # that keep all their padding, whose values must fit FP16 too
_MARKS_PADDING = re.compile("pad|mask")  # only such an input may have 1 for padding
_MARKS_SEGMENTS = re.compile("type|segment")


class Layout(NamedTuple):
    """How a tensor lies. Its `token_axis` lists all rows' tokens, or each row's after axis 0."""

    rank: int
    token_axis: int | None = None
    has_rows: bool = False


@dataclass(frozen=True)
class Counted:
    """What counts in one run. `rows` is by sample, and `tokens` is [row, token]."""

    rows: Array = field(default_factory=lambda: np.ones(1, bool))
    tokens: Array | None = None

    @property
    def is_all(self) -> bool:
        return bool(self.rows.all() and (self.tokens is None or self.tokens.all()))

    def layout(self, shape: Shape, channel_axis: int | None = -1) -> Layout:
        rank = len(shape)
        layout = Layout(rank, has_rows=shape[:1] == self.rows.shape)
        if self.tokens is None or rank < 2:
            return layout
        batch, length = self.tokens.shape
        others = [axis for axis in range(rank) if channel_axis not in (axis, axis - rank)]
        fitting = [axis for axis in others if shape[axis] == self.tokens.size]
        if batch > 1 and shape[0] == batch:
            fitting = [axis for axis in others if axis and shape[axis] == length]
        return layout._replace(token_axis=fitting[0]) if len(fitting) == 1 else layout

    def mask(self, layout: Layout) -> Array:
        """It broadcasts to such a tensor."""
        sizes = [1] * layout.rank
        if self.tokens is not None and layout.token_axis is not None:
            sizes[0] = len(self.tokens)
            sizes[layout.token_axis] = -1
            return self.tokens.reshape(sizes)
        return self.rows.reshape(-1, *sizes[1:]) if layout.has_rows else np.ones(sizes, bool)

    def select(self, values: Array, channel_axis: int | None = -1) -> Array:
        """What counts of `values`, with the same rank. The tokens of all rows become one row."""
        if self.is_all:
            return values
        _, axis, has_rows = self.layout(values.shape, channel_axis)
        if self.tokens is None or axis is None:
            return values[self.rows] if has_rows else values
        if values.shape[axis] == self.tokens.size:
            return values.compress(self.tokens.ravel(), axis)
        return np.moveaxis(np.moveaxis(values, axis, 1)[self.tokens][None], 1, axis)


@dataclass(frozen=True)
class Padding:
    """The input `mask` is for the last positions of the input `sequence`. It is above `threshold`
    at real tokens, or if `inverted` at padding. With no mask, every token counts. The model is
    known to give the same results on sequences that are cut to one of `lengths`, and if it
    `stacks`, on a batch of those."""

    mask: str | None = None
    sequence: str = ""
    threshold: float = 0.0
    inverted: bool = False
    lengths: tuple[int, ...] = ()
    stacks: bool = False

    def shortened(self, feed: Feed, position: int) -> Feed:
        """For the run at this `position` among those that are fitted to."""
        if not self.lengths or position < _WHOLE_RUNS:
            return feed
        fitting = self.fitting(feed, self.lengths)
        return self.cut(feed, fitting[0]) if fitting else feed

    def fitting(self, feed: Feed, lengths: Sequence[int]) -> list[int]:
        """Those that shorten `feed`, and leave every row some padding."""
        real = self.real_tokens(feed)
        if not real.any() or feed[self.mask or ""].shape[-1] != real.shape[1]:
            return []
        needed = np.flatnonzero(real.any(0))[-1] + 2
        return [length for length in lengths if needed <= length < real.shape[1]]

    def cut(self, feed: Feed, length: int) -> Feed:
        assert self.mask is not None
        shape = feed[self.sequence].shape[:2]
        parts = {name: x[:, :length] for name, x in feed.items() if x.shape[:2] == shape}
        parts[self.mask] = feed[self.mask][..., :length]
        return feed | {name: np.ascontiguousarray(part) for name, part in parts.items()}

    def counted(self, samples: Samples, run: int, feed: Feed) -> Counted:
        rows = np.array([name is not None for name in samples.names_in(run)])
        if self.mask is None:
            return Counted(rows)
        tokens = self.real_tokens(feed)
        if len(tokens) == len(rows):
            tokens = tokens & rows[:, None]
        return Counted(rows, tokens if tokens.any() else None)

    def real_tokens(self, feed: Feed) -> Array:
        assert self.mask is not None
        mask, length = feed[self.mask], feed[self.sequence].shape[1]
        return np.asarray(
            (mask.reshape(len(mask), -1)[:, -length:] > self.threshold) != self.inverted
        )


def find_padding(samples: Samples, run: Runner) -> Padding:
    """`run` is the float model. It is not called unless an input looks like a mask."""
    if len(samples.inputs) < 2:
        return Padding()
    tried = set()
    for feed in samples.feeds(range(min(len(samples), _RUNS_SEARCHED))):
        for padding in _candidates({spec.name: feed[spec.name] for spec in samples.inputs}):
            if padding not in tried and _is_ignored(padding, feed, run):
                return _with_shortcuts(padding, samples, run)
            tried.add(padding)
    return Padding()


def _candidates(feed: Feed) -> Iterator[Padding]:
    for name, mask in feed.items():
        if mask.ndim < 2 or not mask.size or mask.size != len(mask) * mask.shape[-1]:
            continue
        is_binary, is_additive = np.isin(mask, (0, 1)).all(), ((mask == 0) | (mask < _MASKED)).all()
        if not (is_binary or is_additive) or _MARKS_SEGMENTS.search(name.lower()):
            continue
        sequences = [
            other
            for other, values in feed.items()
            if other != name and values.ndim > 1 and len(values) == len(mask)
            if 1 < values.shape[1] <= mask.shape[-1]
        ]
        for sequence in sorted(sequences, key=lambda other: feed[other].ndim)[:1]:
            padding = Padding(name, sequence, 0.0 if is_binary else _MASKED)
            if _is_at_one_end(padding.real_tokens(feed)):
                yield padding
                if is_binary and _MARKS_PADDING.search(name.lower()):
                    yield replace(padding, inverted=True)


def _is_at_one_end(real: Array) -> bool:
    changes = (real[:, 1:] != real[:, :-1]).sum(1)
    return bool(changes.any() and changes.max() == 1)


def _is_ignored(padding: Padding, feed: Feed, run: Runner) -> bool:
    """Whether the results that count stay the same, with real tokens in place of the padding."""
    real, changed = padding.real_tokens(feed), dict(feed)
    for name, values in feed.items():
        if name != padding.mask and values.shape[:2] == real.shape:
            changed[name] = values.copy()
            changed[name][~real] = np.resize(values[real], values[~real].shape)
    return _Results(padding, feed, run).are_those_of(changed)


def stacked(feeds: Sequence[Feed]) -> Feed:
    return {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}


def _with_shortcuts(padding: Padding, samples: Samples, run: Runner) -> Padding:
    """The lengths that the first runs would be cut to are tried on the shortest of these runs."""
    feeds = samples.feeds(range(min(len(samples), _RUNS_SEARCHED)))
    fitting = [(fit[0], feed) for feed in feeds if (fit := padding.fitting(feed, _LENGTHS))]
    if not fitting:
        return padding
    fitting.sort(key=lambda each: each[0])
    feed, wanted = fitting[0][1], sorted({length for length, _ in fitting})
    whole, lengths = _Results(padding, feed, run), padding.fitting(feed, wanted)
    safe = tuple(each for each in lengths if whole.are_those_of(padding.cut(feed, each)))
    pair = [padding.cut(feed, fitting[:2][-1][0]) for _, feed in fitting[:2]]
    return replace(padding, lengths=safe, stacks=bool(safe) and _can_share_a_run(pair, run))


def _can_share_a_run(feeds: Sequence[Feed], run: Runner) -> bool:
    """Whether two samples give the same results as a batch as they do alone."""
    shapes = {tuple(values.shape for values in feed.values()) for feed in feeds}
    if len(feeds) < 2 or len(shapes) > 1 or any(shape[:1] != (1,) for shape in shapes.pop()):
        return False
    try:
        together, alone = run(stacked(feeds)), [run(feed) for feed in feeds]
        wanted = stacked([{name: each[name] for name in _floats(together)} for each in alone])
    except (RunError, ValueError):  # the model takes no batch, or its results have none
        return False
    return all(_is_unchanged(want, together[name]) for name, want in wanted.items())


def _floats(results: Feed) -> Feed:
    return {
        name: values
        for name, values in results.items()
        if isinstance(values, np.ndarray) and values.dtype.kind == "f"
    }


class _Results:
    """What counts of the float model's results on `feed`."""

    def __init__(self, padding: Padding, feed: Feed, run: Runner) -> None:
        self._padding, self._run = padding, run
        self._wanted = self._on(feed)

    def are_those_of(self, feed: Feed) -> bool:
        wanted, found = self._wanted, self._on(feed)
        if wanted is None or found is None:
            return False
        return all(_is_unchanged(want, found[name]) for name, want in wanted.items())

    def _on(self, feed: Feed) -> Feed | None:
        try:
            results = self._run(feed)
        except RunError:
            return None
        real = self._padding.real_tokens(feed)
        counted = Counted(np.ones(len(real), bool), real)
        return {
            name: counted.select(values, None if values.shape == real.shape else -1)
            for name, values in _floats(results).items()
        }


def _is_unchanged(want: Array, got: Array) -> bool:
    tolerance = _UNCHANGED * np.abs(want[np.isfinite(want)]).max(initial=0)
    is_alike = want.shape == got.shape
    return is_alike and np.allclose(got, want, rtol=0, atol=tolerance, equal_nan=True)
