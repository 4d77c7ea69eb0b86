"""Arrays as samples: from files, or from Python's objects."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trtq.graph.signature import Shape, TensorSpec
from trtq.graph.source import FrozenInput
from trtq.samples import objects
from trtq.samples.batching import Cut, check_size, cut_arrays, uncut
from trtq.samples.columns import Column, FileColumn, Piece, open_array_file
from trtq.samples.limits import MAX_SAMPLES
from trtq.samples.matching import Extremes, check_type, checked_cast, is_float, match_names
from trtq.samples.objects import Items
from trtq.samples.provenance import Provenance
from trtq.samples.reading import Reading
from trtq.samples.spreading import spread
from trtq.samples.store import Account, too_many
from trtq.system.progress import log, warn

_MANY_FEEDS = 10_000
_ROWS_TRIED, _VALUES_TRIED = 256, 1 << 20  # to see whether rows interact; a larger row is a sample


def add_array_files(files: Sequence[Path], reading: Reading) -> Account:
    def items() -> Items:
        for path in files:
            with open_array_file(path) as arrays:
                yield path, arrays

    return add_feeds(items, reading, can_count=True)


def add_feeds(items: Callable[[], Items], reading: Reading, *, can_count: bool) -> Account:
    """If it `can_count` them, `items` is called twice, so that --samples spreads over them all."""
    adder, options = _Adder(reading), reading.options
    if can_count and options.samples and not options.feedback:
        with contextlib.closing(items()) as counted:
            adder.spread_over(counted)
    with contextlib.closing(items()) as given:
        return adder.add_all(given)


@dataclass(frozen=True)
class _Item:
    """One file or feed. `inputs` include the frozen ones that it has arrays for."""

    where: str
    inputs: Sequence[TensorSpec]
    columns: Sequence[Column]
    cut: Cut

    def samples(self, rows: Sequence[int]) -> Generator[dict[str, Piece], None, None]:
        """By input name. `rows` rise."""
        with contextlib.ExitStack() as stack:
            streams: list[Iterator[Piece]] = []
            for index, (spec, column) in enumerate(zip(self.inputs, self.columns, strict=True)):
                shape, once = self.cut.shapes[index], index in self.cut.repeated
                check_size(spec, shape, self.cut.per_run, column.dtype.itemsize, self.where)
                stream = _pieces_at(column, shape, [0] if once else rows)
                stack.callback(stream.close)
                streams.append(itertools.repeat(next(stream), len(rows)) if once else stream)
            for pieces in zip(*streams, strict=True):
                yield {spec.name: piece for spec, piece in zip(self.inputs, pieces, strict=True)}


def _pieces_at(column: Column, shape: Shape, rows: Sequence[int]) -> Generator[Piece, None, None]:
    if not rows:
        return
    has_gaps = len(rows) <= rows[-1]  # reading straight through also checks an archive's CRC
    if has_gaps and isinstance(column, FileColumn) and column.file and not column.fortran:
        for row in rows:
            offset = column.offset + row * math.prod(shape) * column.dtype.itemsize
            yield Piece(column.file.read(offset, column.dtype, shape), column.file, offset)
        return
    stream = column.stream if isinstance(column, FileColumn) else None
    start, wanted = stream.tell() if stream else 0, set(rows)
    with contextlib.closing(column.pieces(shape, rows[-1] + 1)) as pieces:
        for row, piece in enumerate(pieces):
            if stream and row == rows[-1]:
                stream.seek(start)  # for the next reader
            if row in wanted:
                yield piece


class _Adder:
    """Counts the samples that suit the frozen inputs, and adds those at the chosen counts."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._store = reading, reading.store
        self._unused: dict[Any, None] = {}
        self._stay_whole: bool | None = None
        self._chosen: Sequence[int] | None = None
        self._total: int | None = None
        self._pictures = {x.name: Extremes() for x in reading.inputs if _takes_float_images(x)}

    def spread_over(self, items: Items) -> None:
        suitable, together, self._total = 0, 1, 0
        for source, given in items:
            item = self._open(given, str(source))
            suitable += len(self._suitable_rows(item))
            together = max(together, 1 if item.cut.regroup else item.cut.per_run)
            self._total += item.cut.count
        wanted = min(self._reading.options.samples or suitable, suitable)
        if wanted > MAX_SAMPLES:
            raise too_many(self._reading.label)
        runs = spread(math.ceil(suitable / together), math.ceil(wanted / together))
        self._chosen = [run * together + row for run in runs for row in range(together)]

    def add_all(self, items: Items) -> Account:
        limit, given, suitable = self._reading.options.samples, 0, 0
        for number, (source, feed) in enumerate(items, 1):
            if number > MAX_SAMPLES and self._chosen is None:
                raise too_many(str(source))
            if number == _MANY_FEEDS and limit is None:
                log.warning("%s: still reading. If the data has no end, pass --samples N.", source)
            item = self._open(feed, str(source))
            rows = self._suitable_rows(item)
            chosen, is_last = self._choose(rows, suitable, item.cut)
            self._add(item, chosen, source if isinstance(source, Path) else None, given)
            given, suitable = given + item.cut.count, suitable + len(rows)
            if is_last:
                break
        else:
            self._total = given
        self._warn()
        return Account(total=self._total)

    def _choose(self, rows: Sequence[int], before: int, cut: Cut) -> tuple[Sequence[int], bool]:
        """Those of `rows` to add, and whether they are the last. So many came `before` them."""
        if self._chosen is not None:
            first, end = (bisect.bisect_left(self._chosen, x) for x in (before, before + len(rows)))
            return [rows[x - before] for x in self._chosen[first:end]], end == len(self._chosen)
        limit = self._reading.options.samples or MAX_SAMPLES + 1
        limit += 0 if cut.regroup else -limit % cut.per_run  # a run that stays together
        return rows[: limit - before], before + len(rows) >= limit

    def _add(self, item: _Item, rows: Sequence[int], file: Path | None, first: int) -> None:
        store, cut = self._store, item.cut
        if store.count + len(rows) > MAX_SAMPLES:
            raise too_many(item.where)
        if not rows:
            return
        with contextlib.closing(item.samples(rows)) as samples:
            for row, sample in zip(rows, samples, strict=True):
                name = f"{item.where}, sample {row}" if cut.count > 1 else item.where
                pieces = [sample.get(spec.name) for spec in store.columns]
                origin = Provenance(name, file, first + row)
                values = store.add(pieces, cut.per_run, cut.regroup, origin)
                for input_name, extremes in self._pictures.items():
                    extremes.update(values[input_name])

    def _open(self, given: Any, where: str) -> _Item:
        store = self._store
        feed = objects.as_feed(given, store.inputs, where)
        frozen = [each.spec for each in store.frozen if each.spec.name in feed]
        inputs = [*store.inputs, *frozen]
        keys = match_names(feed.keys(), store.inputs, where) + [spec.name for spec in frozen]
        self._unused.update((key, None) for key in feed if key not in keys)
        columns = [objects.as_column(feed[key], key, where) for key in keys]
        for spec, column in zip(inputs, columns, strict=True):
            check_type(column.dtype, spec, where)
        shapes, wanted = [column.shape for column in columns], self._reading.wanted_shapes
        item = _Item(where, inputs, columns, cut_arrays(inputs, shapes, wanted, where))
        if self._stay_whole is False or item.cut.count < 2:
            return item
        whole = uncut(inputs, shapes, wanted, where)
        if whole is None or whole.count >= item.cut.count:
            return item
        if self._stay_whole is None:
            self._stay_whole = self._rows_interact(item)
        return _Item(where, inputs, columns, whole) if self._stay_whole else item

    def _rows_interact(self, item: _Item) -> bool:
        reading = self._reading
        values = sum(map(math.prod, item.cut.shapes))
        if reading.rows_interact is None or reading.options.feedback or values > _VALUES_TRIED:
            return False
        count = min(item.cut.count, _ROWS_TRIED, max(2, _VALUES_TRIED // max(values, 1)))
        rows = [
            {
                x.name: checked_cast(sample[x.name].array, x, f"{item.where}, sample {row}")
                for x in reading.inputs
            }
            for row, sample in enumerate(item.samples(range(count)))
        ]
        if not reading.rows_interact(rows):
            return False
        reading.warnings.append(
            "the model mixes the rows of its input, so axis 0 is no batch, and each file or feed "
            "is one sample. If it is always run on one row, say so with --shapes."
        )
        return True

    def _suitable_rows(self, item: _Item) -> Sequence[int]:
        """Data for another value of a frozen input is for a branch that is gone."""
        rows: Sequence[int] = range(item.cut.count)
        frozen = {each.spec.name: each for each in self._store.frozen}
        places = [index for index, spec in enumerate(item.inputs) if spec.name in frozen]
        for index in places if rows else ():
            column, shape = item.columns[index], item.cut.shapes[index]
            spec, once = item.inputs[index], index in item.cut.repeated
            check_size(spec, shape, 1, column.dtype.itemsize, item.where)
            pieces = _pieces_at(column, shape, [0] if once else rows)
            each = itertools.repeat(next(pieces), len(rows)) if once else pieces
            rows = [
                row
                for row, piece in zip(rows, each, strict=True)
                if self._suits(frozen[spec.name], piece, row)
            ]
        return rows

    def _suits(self, frozen: FrozenInput, piece: Piece, row: int) -> bool:
        name, values = frozen.spec.name, piece.array
        wanted = np.roll(frozen.value, -row * values.size)  # it may hold a whole batch
        are_equal = np.isclose(values.ravel(), np.resize(wanted, values.size))
        if are_equal.all():
            return True
        if are_equal.any():
            warning = (
                f"in some samples, part of {name!r} is not what --freeze says. The result ignores "
                "that, which counts as error"
            )
        else:
            warning = f"samples whose {name!r} is not what --freeze says were left out"
        if warning not in self._reading.warnings:
            self._reading.warnings.append(warning)
        return bool(are_equal.any())

    def _warn(self) -> None:
        if self._unused:
            names = ", ".join(map(repr, list(self._unused)[:5]))
            warn(f"ignored data under {names}: the model has no such input")
        for name, seen in self._pictures.items():
            if seen.lowest >= 0 and 100 <= seen.highest <= 255:
                self._reading.warnings.append(
                    f"the data for input {name!r} runs from {seen.lowest:g} to "
                    f"{seen.highest:g}, like raw pixels of 0 to 255. If the model expects "
                    "normalized values, the scales will be wrong: preprocess as you do for "
                    "inference."
                )


def _takes_float_images(spec: TensorSpec) -> bool:
    shape = spec.shape or ()
    return is_float(spec.dtype) and len(shape) >= 3 and bool({shape[-3], shape[-1]} & {1, 3, 4})
