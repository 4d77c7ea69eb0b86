"""How the arrays of one file or feed divide into samples, and how many samples make a run.

An input takes as many rows per run as its leading dimension says: 1 if that is dynamic, unless a
shape flag gives a batch. A sample is the smallest part of a run that has whole rows of every input.
Where axis 0 is evidently not a batch, the arrays stay as they were given and a sample is a run.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from trtq.errors import InputError
from trtq.graph.signature import Shape, TensorSpec
from trtq.samples.limits import MAX_SAMPLE_BYTES, MAX_SAMPLES
from trtq.samples.matching import is_float, shape_error


@dataclass(frozen=True)
class Cut:
    count: int  # of samples
    shapes: tuple[Shape, ...]  # of one sample, for each input
    per_run: int = 1
    regroup: bool = True  # samples are independent, so any may share a run
    repeated: frozenset[int] = frozenset()  # inputs whose one value serves every sample


@dataclass(frozen=True)
class _Rows:
    """An array seen as `runs` blocks of `rows` rows of shape `rest`."""

    spec: TensorSpec
    lead: int | str  # the input's leading dimension; 1 for a scalar
    runs: int
    rows: int
    rest: Shape

    @property
    def total(self) -> int:
        return self.runs * self.rows

    @property
    def is_dynamic(self) -> bool:
        return isinstance(self.lead, str) or self.lead == 0

    def shape(self, rows: int) -> Shape:
        return (rows, *self.rest) if self.spec.shape else ()


def cut_arrays(
    inputs: Sequence[TensorSpec], given: Sequence[Shape], wanted: Mapping[str, Shape], where: str
) -> Cut:
    arrays = [
        _as_rows(spec, shape, wanted.get(spec.name), where)
        for spec, shape in zip(inputs, given, strict=True)
    ]
    if not any(array.total for array in arrays):
        return Cut(0, ())
    batches = _dynamic_batches(arrays, wanted)
    cut = _by_rows(arrays, batches) if batches is not None else None
    if cut := cut or _as_given(arrays):
        return cut
    held = "; ".join(
        f"{spec.name!r} wants {spec} and got {list(shape)}"
        for spec, shape in zip(inputs, given, strict=True)
    )
    raise InputError(
        f"{where}: the inputs hold different numbers of samples: {held}. Give each input the same "
        "number of runs along axis 0. A dynamic batch takes 1 row per run, or what --shapes says."
    )


def uncut(
    inputs: Sequence[TensorSpec], given: Sequence[Shape], wanted: Mapping[str, Shape], where: str
) -> Cut | None:
    """The arrays as they were given. None where a flag or the model says that axis 0 is a batch:
    by a size of 1, or by that name on anything but a table of floats."""
    arrays = [
        _as_rows(spec, shape, wanted.get(spec.name), where)
        for spec, shape in zip(inputs, given, strict=True)
    ]
    for array in (array for array in arrays if array.is_dynamic):
        could_be_points = len(array.rest) <= 1 and is_float(array.spec.dtype)
        is_named_a_batch = "batch" in str(array.lead).lower() and not could_be_points
        if is_named_a_batch or wanted.get(array.spec.name, ())[:1] == (1,):
            return None
    return _as_given(arrays) if any(array.is_dynamic for array in arrays) else None


def check_size(spec: TensorSpec, shape: Shape, per_run: int, itemsize: int, where: str) -> None:
    size = math.prod(shape) * per_run * max(itemsize, spec.dtype.itemsize)
    if size > MAX_SAMPLE_BYTES or per_run > MAX_SAMPLES:
        raise InputError(
            f"{where}: one run of input {spec.name!r} would be {per_run:,} of {list(shape)}, over "
            f"the limit of {MAX_SAMPLE_BYTES >> 30} GiB. Use smaller samples or a smaller batch."
        )


def _as_rows(spec: TensorSpec, got: Shape, wanted: Shape | None, where: str) -> _Rows:
    if spec.shape is None:
        spec = replace(spec, shape=("?",) * len(got if wanted is None else wanted))
    if not spec.shape:
        if math.prod(got[1:]) != 1:
            raise shape_error(spec, got, where)
        return _Rows(spec, 1, 1, math.prod(got), ())
    lead, rank = spec.shape[0], len(spec.shape)
    if abs(len(got) - rank) <= 1:
        runs, rows, *rest = (1,) * (rank + 1 - len(got)) + got
        batch_fits = len(got) <= rank or isinstance(lead, str) or rows in (1, lead) or rank >= 4
        if batch_fits and replace(spec, shape=spec.shape[1:]).accepts(tuple(rest)):
            return _Rows(spec, lead, runs, rows, tuple(rest))
    raise shape_error(spec, got, where)


def _dynamic_batches(arrays: list[_Rows], wanted: Mapping[str, Shape]) -> dict[str, int] | None:
    """Rows per run of each input with a dynamic leading dimension; None if that is no batch."""
    dynamic = [array for array in arrays if array.is_dynamic]
    if dynamic and not any(array.rest for array in dynamic):
        return None  # lengths, as of a waveform
    inner = {size for array in arrays for size in (array.spec.shape or ())[1:]} - {"?"}
    for array in dynamic:
        inner_batch = any("batch" in str(size).lower() for size in (array.spec.shape or ())[1:])
        if array.lead in inner or (inner_batch and "batch" not in str(array.lead).lower()):
            return None  # as in [nodes, nodes] or [time, batch, features]
    asked = {
        array.spec.name: max(1, shape[0])
        for array in dynamic
        if (shape := wanted.get(array.spec.name))
    }
    usual = next(iter(asked.values()), 1)
    if not asked:  # a sibling with as many rows and a fixed batch gives the batch away
        totals = {array.total for array in dynamic}
        fixed = (int(a.lead) for a in arrays if not a.is_dynamic and a.rest and {a.total} == totals)
        usual = next(fixed, 1)
    return {array.spec.name: asked.get(array.spec.name, usual) for array in dynamic}


def _by_rows(arrays: list[_Rows], batches: dict[str, int]) -> Cut | None:
    takes = [batches.get(array.spec.name) or int(array.lead) for array in arrays]
    repeated = {i for i, a in enumerate(arrays) if a.spec.shape in ((), (1,)) and a.total == 1}
    counted = [i for i in range(len(arrays)) if i not in repeated]
    runs = {Fraction(arrays[i].total, takes[i]) for i in counted} or {Fraction(1)}
    per_run = 1 if repeated else math.gcd(*takes)
    least = min(runs)
    if len(runs) > 1 or (least * per_run).denominator > 1:  # a short last batch beside a scalar
        if least < 1 or max(runs) - least >= 1:
            return None
        least = Fraction(math.floor(least))
    regroup = len(set(takes)) == 1 and all(a.is_dynamic or len(a.rest) >= 3 for a in arrays)
    shapes = tuple(array.shape(take // per_run) for array, take in zip(arrays, takes, strict=True))
    return Cut(int(least * per_run), shapes, per_run, regroup or per_run == 1, frozenset(repeated))


def _as_given(arrays: list[_Rows]) -> Cut | None:
    runs = {a.runs if a.is_dynamic else Fraction(a.total, int(a.lead)) for a in arrays}
    count = max(runs)
    shapes = []
    for array in arrays:
        if not array.is_dynamic:
            rows, fits = int(array.lead), array.total == count * int(array.lead)
        elif array.runs == 1 and array.rows == count:  # one row for each run of the others
            rows, fits = 1, True
        else:
            rows, fits = array.rows, array.runs == count
        if not fits:
            return None
        shapes.append(array.shape(rows))
    return Cut(int(count), tuple(shapes)) if count == int(count) else None
