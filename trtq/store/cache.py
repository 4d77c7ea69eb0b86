"""One cache entry: the record of a run with data, as gzipped JSON. Runs on the same data in other
number formats are part of it.

It is one file that never changes, so runs that share a cache cannot mix their parts. The gzip
checksum shows damage, and its own shows an edit, after which its accuracy would be another plan's.
"""

from __future__ import annotations

import enum
import gzip
import json
import os
import re
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from trtq.accuracy.calibration.stats import CalibrationStats
from trtq.accuracy.evaluate.evaluator import Figure
from trtq.accuracy.evaluate.variant import Variant
from trtq.accuracy.recover.noise import THRESHOLDS
from trtq.errors import InputError
from trtq.graph.interface import PixelFormula
from trtq.graph.ir import Graph
from trtq.graph.signature import Profile
from trtq.graph.source import ModelSource
from trtq.plan.checksum import checksum, leaves
from trtq.plan.plan import Plan
from trtq.plan.settings import PlanSettings
from trtq.results import Accuracy
from trtq.store import codec, first_release, format1, format2, integrity, strict_json
from trtq.store.plan_file import PLAN_FORMAT, StoredPlan, from_stored, to_stored
from trtq.version import __version__

CACHE_FORMAT = 3
FOLDER = "calib_cache"
_LARGE_BYTES = 1 << 24  # mostly base64 of what is deflated already
_UNBOUNDED = ("peaks", "max_error", "curve", "noise", "weight_noise")


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The data behind an entry."""

    digest: str
    description: str
    samples: int
    names: str = ""  # a digest of what each sample is called
    preprocessing: str | None = None
    preprocessed: str = "images"  # what that made the inputs of: images, text or sound
    formula: PixelFormula | None = None  # that made the images, where that is known
    device: str = "cpu"
    feedback: dict[str, str] = field(default_factory=dict)  # the input that each output fed
    shapes: Profile = field(default_factory=dict)
    values: Profile = field(default_factory=dict)  # of the inputs that decide a shape
    warnings: tuple[str, ...] = ()  # from reading it


@dataclass(frozen=True, kw_only=True)
class Entry:
    trtq_version: str = __version__
    model_name: str = ""  # for people; a model is found by its digest
    origin: Origin
    settings: PlanSettings
    shape_options: dict[str, Any] = field(default_factory=dict)  # as JSON, by the option's name
    warnings: tuple[str, ...] = ()  # from calibrating and measuring
    plan: Plan
    stats: CalibrationStats
    figures: dict[str, Figure] = field(default_factory=dict)  # by key; the plan's own is first
    placements: tuple[format2.Placement, ...] = ()  # in their place, from earlier formats
    others: tuple[Entry, ...] = ()  # one for each other format, with no others of their own

    @property
    def accuracy(self) -> Accuracy:
        """Of its plan."""
        known = [each.accuracy for each in self.figures.values()]
        return (known or [each.accuracy for each in self.placements] or [Accuracy()])[0]

    @property
    def parts(self) -> list[Entry]:
        return [replace(self, others=()), *self.others]

    def for_model(self, digest: str) -> Entry:
        return joined([replace(part, plan=replace(part.plan, model=digest)) for part in self.parts])

    def for_format(self, format: str, block_size: int | None = None) -> Entry:
        """The same entry with that format's part in front, if it has one."""

        def differences(part: Entry) -> tuple[bool, bool]:
            name, size = part.settings.full_format
            return name != format, block_size not in (None, size)

        return joined(sorted(self.parts, key=differences))


def joined(parts: Sequence[Entry]) -> Entry:
    return replace(parts[0], others=tuple(parts[1:]))


@dataclass(frozen=True, kw_only=True)
class _StoredEntry:
    format: int = CACHE_FORMAT
    trtq_version: str
    model_name: str = ""
    origin: Origin
    settings: PlanSettings
    shape_options: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    plan: StoredPlan
    stats: CalibrationStats
    figures: dict[str, Figure] = field(default_factory=dict)
    placements: tuple[format2.Placement, ...] = ()
    checksum: str = ""  # of the four above
    others: tuple[_StoredEntry, ...] = ()


class Cached(NamedTuple):
    entry: Entry
    path: Path
    source: ModelSource

    def __str__(self) -> str:
        return f"the cache entry {self.path}"

    def for_graph(self, graph: Graph) -> tuple[Plan, CalibrationStats]:
        """Its plan and statistics, with the names that the simplified float `graph` has."""
        plan, stats = self.entry.plan, self.entry.stats
        if self.entry.trtq_version == "0.1.0":
            return first_release.migrated_calibration(self.source, graph, plan, stats, str(self))
        return plan, stats

    def figures(self, own: Variant) -> dict[str, Figure]:
        """`own` has the entry's plan."""
        return self.entry.figures or format2.figures_by_key(self.entry.placements, own)


class EntryFault(enum.Enum):
    DAMAGED = "damaged"
    UNREADABLE = "unreadable"  # the system refused, so it may be whole
    NEWER = "from a newer trtq"


class UnusableEntry(InputError):
    def __init__(self, path: Path, fault: EntryFault, detail: object) -> None:
        super().__init__(f"the cache entry {path} is {fault.value} ({detail})")
        self.fault = fault


def cache_folders(chosen: Path | None, model: Path | None) -> list[Path]:
    """Where to look: in --cache-dir, or else here and beside the model. Entries go to the first."""
    if chosen is not None:
        return [chosen]
    here, beside = Path(FOLDER), (model.parent if model else Path()) / FOLDER
    return [here] if os.path.realpath(here) == os.path.realpath(beside) else [here, beside]


def encode_entry(entry: Entry) -> bytes:
    """Equal entries give equal bytes."""
    try:
        text = json.dumps(codec.to_data(_to_stored(entry))).encode()
        content = gzip.compress(text, 6 if len(text) < _LARGE_BYTES else 1, mtime=0)
        strict_json.check_limits(len(text), strict_json.count_values(text), len(content))
    except codec.Malformed as error:
        raise InputError(f"the cache entry cannot be written: {error}.") from None
    return content


def _to_stored(entry: Entry) -> _StoredEntry:
    changed = {"plan": to_stored(entry.plan), "others": tuple(map(_to_stored, entry.others))}
    values: dict[str, Any] = vars(entry) | changed
    stored = _StoredEntry(**values)
    return replace(stored, checksum=_checksum(stored))


def read_entry(path: Path, digests: Collection[str] = ()) -> Entry:
    """Raises UnusableEntry, also if `digests` are given and none of them is its model's."""
    data = None
    try:
        with gzip.open(path) as stream:
            data = strict_json.read_json(stream, path.stat().st_size)  # type: ignore[arg-type]
        parts = _decode(data)
        if digests and any(part.plan.model not in digests for part in parts):
            raise codec.Malformed("it is another model's")
    except (ValueError, gzip.BadGzipFile, EOFError, RecursionError, zlib.error) as error:
        if _is_from_a_newer_release(data):
            raise UnusableEntry(path, EntryFault.NEWER, error) from None
        raise UnusableEntry(path, EntryFault.DAMAGED, error) from None
    except OSError as error:
        raise UnusableEntry(path, EntryFault.UNREADABLE, error.strerror) from None
    return joined([_from_stored(part) for part in parts])


def _from_stored(stored: _StoredEntry) -> Entry:
    values = {each.name: getattr(stored, each.name) for each in fields(Entry)}
    values.update(plan=from_stored(stored.plan), others=())
    return Entry(**values)


def is_newer(version: str) -> bool:
    def numbers(text: str) -> list[int]:
        return [int(part) for part in re.findall(r"[0-9]{1,9}", text)[:3]]

    return numbers(version) > numbers(__version__)


def _is_from_a_newer_release(data: Any) -> bool:
    """A later release may raise a format's number, or store a value that this one does not know."""
    if not isinstance(data, dict):
        return False
    for part, newest in (data, CACHE_FORMAT), (data.get("plan"), PLAN_FORMAT):
        if isinstance(part, dict) and type(part.get("format")) is int and part["format"] > newest:
            return True
    return isinstance(data.get("trtq_version"), str) and is_newer(data["trtq_version"])


def _decode(data: Any) -> list[_StoredEntry]:
    arrays = None
    format = codec.format_of(data, CACHE_FORMAT)
    if format == 1:
        data, arrays = format1.migrate_entry(data)
    elif isinstance(data.get("plan"), dict):
        codec.format_of(data["plan"], PLAN_FORMAT)
    if format <= 2:
        data = format2.migrate_entry(data)
    stored = codec.from_data(_StoredEntry, data, arrays)
    parts = [replace(part, others=()) for part in (stored, *stored.others)]
    for part in parts:
        _check_part(part)
    return parts


def _check_part(stored: _StoredEntry) -> None:
    if stored.checksum == _checksum(stored):  # what a run measured stands, even if not finite
        unmeasured = replace(stored, figures={}, placements=(), stats=CalibrationStats())
        integrity.check_numbers(unmeasured, unbounded=_UNBOUNDED)
        return
    integrity.check_numbers(stored, unbounded=_UNBOUNDED)
    _check_stats(stored.stats)
    if stored.checksum and not is_newer(stored.trtq_version):  # that may cover keys unknown here
        raise codec.Malformed("it was edited; to change a plan, use --save-plan and --plan")


def _checksum(stored: _StoredEntry) -> str:
    if stored.format <= 2:
        return checksum(format2.checked_leaves(stored.placements, stored.plan, stored.stats))
    return checksum(leaves([stored.figures, stored.placements, stored.plan, stored.stats]))


def _check_stats(stats: CalibrationStats) -> None:
    """Without a checksum to vouch for them, their parts must at least fit one another."""
    for name, histogram in stats.histograms.items():
        counts = histogram.counts
        if counts.dtype.kind != "i" or counts.min() < 0 or not 0 <= histogram.largest < 2.0**128:
            raise codec.Malformed(f"the histogram of {name!r} is not one of magnitudes")
        if stats.sensitivity and name not in stats.sensitivity:
            raise codec.Malformed(f"{name!r} has a histogram and no sensitivity")
    for name, each in stats.sensitivity.items():
        if each.curve.shape != THRESHOLDS.shape or not 0 <= each.unit < 2.0**128:
            raise codec.Malformed(f"the sensitivity of {name!r} has the wrong shape or unit")
    known = stats.histograms.keys() & stats.sensitivity.keys()
    for name, shares in stats.shares.items():
        if not shares.keys() <= known:
            raise codec.Malformed(f"the noise of {name!r} is that of an unknown tensor")
    sizes = [size for shape in stats.input_shapes.values() for size in shape]
    whole = [*stats.suspects, *stats.macs.values(), *stats.counts.values(), *sizes]
    noises = [share for shares in stats.shares.values() for share in shares.values()]
    noises += stats.weight_noise.values()
    if min(whole, default=0) < 0 or min(noises, default=0) < 0:
        raise codec.Malformed("a count or a noise in its `stats` is negative")
