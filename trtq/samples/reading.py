"""What a reader is given, and what it tells of the samples that it added."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from trtq.errors import InputError
from trtq.graph.signature import Feed, Shape, TensorSpec
from trtq.graph.source import ModelSource
from trtq.options import DataOptions
from trtq.samples import profile
from trtq.samples.batching import check_size
from trtq.samples.columns import Piece
from trtq.samples.limits import MAX_SAMPLES
from trtq.samples.provenance import Provenance
from trtq.samples.spreading import spread
from trtq.samples.store import Store, too_many

RunModel = Callable[[Feed], Feed]


@dataclass(frozen=True)
class Reading:
    """`run_model` serves the readers that must run the float model, and `rows_interact` tells
    whether it mixes the rows of a feed. `warnings` name no file and quote no sample."""

    store: Store
    options: DataOptions
    label: str
    model: ModelSource | None = None
    run_model: RunModel | None = None
    rows_interact: Callable[[Sequence[Feed]], bool] | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.store.inputs

    @functools.cached_property
    def wanted_shapes(self) -> dict[str, Shape]:
        return profile.for_reading(self.options, self.inputs).wanted_shapes

    def batch_of(self, spec: TensorSpec) -> int:
        """The rows of one run: the input's own number, or the first profile's, or 1."""
        sizes = (*(spec.shape or ())[:1], *self.wanted_shapes.get(spec.name, ())[:1])
        return max(1, next((size for size in sizes if isinstance(size, int)), 1))

    def chosen(self, total: int) -> Sequence[int]:
        """The places that --samples takes. A stream needs its samples' neighbours."""
        limit = self.options.samples
        if min(total, limit or total) > MAX_SAMPLES:
            raise too_many(self.label)
        return range(total)[:limit] if self.options.feedback else spread(total, limit)

    def add(self, feed: Feed, per_run: int, origin: Provenance) -> Feed:
        """One sample, of which `per_run` make a run."""
        for spec in self.inputs:
            shape = feed[spec.name].shape
            check_size(spec, shape, per_run, spec.dtype.itemsize, origin.name)
            if not spec.accepts((shape[0] * per_run, *shape[1:]) if shape else ()):
                raise InputError(
                    f"{origin.name} gives input {spec.name!r} the shape {list(shape)}, and it is "
                    f"{spec}. Check that --preprocess, or the files beside the model, are its own."
                )
        pieces = [Piece(feed[each.name]) for each in self.inputs]
        return self.store.add([*pieces, *(None for _ in self.store.frozen)], per_run, True, origin)
