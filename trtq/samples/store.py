"""Validated samples, in an order that depends on their content alone.

Memory holds little for each sample: its hash, its name, and where its arrays lie on disk.
"""

from __future__ import annotations

import hashlib
from array import array as packed
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trtq.errors import InputError
from trtq.graph.interface import PixelFormula
from trtq.graph.signature import Array, Feed, Shape, TensorSpec
from trtq.graph.source import FrozenInput
from trtq.samples.columns import Piece
from trtq.samples.decoding import Decoder
from trtq.samples.feedback import Stream
from trtq.samples.limits import MAX_SAMPLES
from trtq.samples.matching import cast, checked_cast
from trtq.samples.provenance import ImagePlacement, Provenance
from trtq.samples.storage import Spool, Storage, bytes_of
from trtq.system.threads import in_order

_HASH_BYTES = 16
_ABSENT = -1  # the layout of a frozen input that a sample lacks


class _Form(NamedTuple):
    """What samples must share to share a run."""

    shapes: tuple[Shape, ...]  # of the model's inputs
    frozen_shapes: tuple[tuple[str, Shape], ...]  # of the frozen inputs that the sample has
    per_run: int
    regroup: bool


class Store:
    """Collects samples as a source gives them. `prepare` turns what is kept into input values."""

    def __init__(self, inputs: Sequence[TensorSpec], frozen: Sequence[FrozenInput] = ()) -> None:
        self.inputs, self.frozen = tuple(inputs), tuple(frozen)
        self.columns = (*inputs, *(each.spec for each in frozen))
        self.prepare: dict[str, Callable[[Array], Array]] = {}
        self.forms: dict[_Form, packed[int]] = {}  # the samples of each form
        self.count = 0
        self.provenances: list[Provenance] = []  # of each sample
        self._spool = Spool()
        self._hashes = bytearray()
        self._layouts: list[tuple[Storage, np.dtype[Any], Shape]] = []
        self._layout_numbers: dict[tuple[Storage, np.dtype[Any], Shape], int] = {}
        self._places = packed("q")  # for each sample and column: the layout's number, the offset

    def add(
        self, pieces: Sequence[Piece | None], per_run: int, regroup: bool, origin: Provenance
    ) -> Feed:
        """Validate and keep one sample, by column. Returns its arrays as the model gets them."""
        where = origin.name
        if self.count >= MAX_SAMPLES:
            raise too_many(where)
        content, values = hashlib.sha256(), {}
        for spec, piece in zip(self.columns, pieces, strict=True):
            if piece is None:
                self._places.extend((_ABSENT, 0))
                continue
            array, storage, offset = piece
            value = checked_cast(self._prepared(array, spec), spec, where)
            content.update(str(value.shape).encode())
            content.update(bytes_of(value))
            values[spec.name] = value
            if storage is None:
                storage, offset = self._spool, self._spool.append(array)
            layout = (storage, array.dtype, array.shape)
            if self._layout_numbers.setdefault(layout, len(self._layouts)) == len(self._layouts):
                self._layouts.append(layout)
            self._places.extend((self._layout_numbers[layout], offset))
        self._hashes += content.digest()[:_HASH_BYTES]
        shapes = {name: value.shape for name, value in values.items()}
        of_inputs = tuple(shapes.pop(spec.name) for spec in self.inputs)
        form = _Form(of_inputs, tuple(shapes.items()), per_run, regroup)
        self.forms.setdefault(form, packed("q")).append(self.count)
        self.provenances.append(origin)
        self.count += 1
        return values

    def hashes(self) -> Array:
        return np.frombuffer(bytes(self._hashes), f"S{_HASH_BYTES}")

    def has(self, sample: int, column: int) -> bool:
        return self._places[2 * (sample * len(self.columns) + column)] != _ABSENT

    def read(self, sample: int, column: int) -> Array:
        place = 2 * (sample * len(self.columns) + column)
        storage, dtype, shape = self._layouts[self._places[place]]
        array = storage.read(self._places[place + 1], dtype, shape)
        return cast(self._prepared(array, self.columns[column]), self.columns[column])

    def _prepared(self, array: Array, spec: TensorSpec) -> Array:
        return self.prepare[spec.name](array) if spec.name in self.prepare else array

    def close(self) -> None:
        self._spool.close()


def too_many(where: str) -> InputError:
    return InputError(
        f"{where}: there are over {MAX_SAMPLES:,} samples, which is the limit. A few hundred are "
        "enough to calibrate: pass --samples 500."
    )


@dataclass(frozen=True, kw_only=True)
class Account:
    """How samples were read. `preprocessing` holds no path and no sample, and is None for arrays.

    `total` is how many the source has, whatever --samples took, if that is known. `formula` is
    that of image files, and `decoder` the one that made its own `stream` of prompts.
    """

    total: int | None = None
    kind: str = "arrays"
    preprocessing: str | None = None
    formula: PixelFormula | None = None
    stream: Stream | None = None
    decoder: Decoder | None = None


class Samples:
    """A sequence of runs, each a complete feed for the model. Indexing is thread-safe.

    `count` is the number of samples that the source gave, before any batch was filled, and
    `distinct` the number that differ. `digest` identifies the content of all the runs.
    `warnings` name no file and quote no sample, so a cache entry can repeat them.
    Those of a `stream` are `in_file_order`.

    A run also feeds the user's unfrozen file: it has the samples' own value for each `frozen`
    input, or else the frozen one.
    """

    def __init__(
        self,
        store: Store,
        description: str,
        account: Account,
        warnings: Iterable[str] = (),
        *,
        is_synthetic: bool = False,
        in_file_order: bool = False,
    ) -> None:
        self.account, stream = account, account.stream
        in_file_order = in_file_order or stream is not None
        self.inputs, self.is_synthetic, self.stream = store.inputs, is_synthetic, stream
        self._store, self.frozen = store, store.frozen
        self.description = description
        self.preprocessing = account.preprocessing
        self.warnings = tuple(warnings)
        self.count = store.count
        self.rows_per_run = max(form.per_run for form in store.forms)
        self.shapes: dict[str, Counter[Shape]] = {spec.name: Counter() for spec in store.inputs}
        self.run_shapes: Counter[tuple[Shape, ...]] = Counter()  # of all inputs together

        hashes, keys = store.hashes(), bytearray()
        self.distinct = len(np.unique(hashes))
        self._members, self._starts = packed("q"), packed("q", [0])
        for form in sorted(store.forms):
            members = np.array(store.forms[form])
            if form.regroup and not in_file_order:
                members = members[np.argsort(hashes[members], kind="stable")]
            for start in range(0, len(members), form.per_run):
                # A short batch repeats its own samples, so that no sample lies in two runs.
                run = np.resize(members[start : start + form.per_run], form.per_run)
                content = hashes[run].tobytes()
                keys += content[:_HASH_BYTES] + hashlib.sha256(content).digest()[:_HASH_BYTES]
                self._members.extend(run.tolist())
                self._starts.append(len(self._members))
            fed = tuple((each[0] * form.per_run, *each[1:]) if each else () for each in form.shapes)
            runs = -(-len(members) // form.per_run)
            self.run_shapes[fed] += runs
            for spec, shape in zip(store.inputs, fed, strict=True):
                self.shapes[spec.name][shape] += runs
        unsorted = np.frombuffer(keys, f"S{2 * _HASH_BYTES}")
        self._order = np.argsort(unsorted, kind="stable")
        if in_file_order:
            self._order = np.argsort([self._members[start] for start in self._starts[:-1]])
        self._keys = unsorted[self._order]
        signature = str([(spec.name, spec.dtype.name) for spec in store.columns]).encode()
        signature += str(sorted(stream.pairs.items())).encode() if stream else b""
        self.digest = hashlib.sha256(signature + self._keys.tobytes()).hexdigest()

    def __len__(self) -> int:
        return len(self._order)

    def provenances_in(self, index: int) -> list[Provenance | None]:
        """Of each sample in a run. One that is only there again to fill the batch is None."""
        members = list(self._members_of(index))
        return [
            self._store.provenances[sample] if members.index(sample) == row else None
            for row, sample in enumerate(members)
        ]

    def names_in(self, index: int) -> list[str | None]:
        return [each.name if each else None for each in self.provenances_in(index)]

    def files_in(self, index: int) -> list[Path | None]:
        return [each.file if each else None for each in self.provenances_in(index)]

    def indices_in(self, index: int) -> list[int | None]:
        """Each sample's place in the order that the source gave, counting what --samples skips."""
        return [each.place if each else None for each in self.provenances_in(index)]

    def placements_in(self, index: int) -> list[ImagePlacement | None]:
        return [each.placement if each else None for each in self.provenances_in(index)]

    def names_digest(self) -> str:
        """Tells the same samples apart when they come in another order or from other files."""
        names = "\n".join(each.name for each in self._store.provenances).encode(errors="replace")
        return hashlib.sha256(names + self._store.hashes().tobytes()).hexdigest()[:16]

    def _members_of(self, index: int) -> Sequence[int]:
        run = int(self._order[index])
        return self._members[self._starts[run] : self._starts[run + 1]]

    def __getitem__(self, index: int) -> Feed:
        members = self._members_of(index)
        feed = {}
        for column, spec in enumerate(self._store.columns):
            if self._store.has(members[0], column):
                parts = [self._store.read(sample, column) for sample in members]
                feed[spec.name] = parts[0] if len(parts) == 1 else np.concatenate(parts)
        for each in self.frozen:
            if each.spec.name not in feed:
                feed[each.spec.name] = each.value_for(feed)
        return feed

    def first_of(self, index: int) -> int:
        """The first run whose content equals run `index`'s."""
        return int(np.searchsorted(self._keys, self._keys[[index]])[0])

    def feeds(self, indices: Iterable[int]) -> Iterator[Feed]:
        """The runs at `indices`, each read while the caller works on the one before."""
        return in_order(self.__getitem__, indices, workers=1)

    def __iter__(self) -> Iterator[Feed]:
        return self.feeds(range(len(self)))

    def close(self) -> None:
        self._store.close()

    def __enter__(self) -> Samples:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
